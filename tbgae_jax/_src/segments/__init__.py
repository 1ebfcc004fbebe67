"""Segments and operations on them, across shards and linked parts. This layer knows no RL."""
