"""Checks on the shapes, dtypes and scalars that callers pass."""
