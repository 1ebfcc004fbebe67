"""Affine maps and their scan along one row. This layer knows nothing of segments or RL."""
