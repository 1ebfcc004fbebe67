"""The load-balanced order of context parallelism."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax import Array

from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    as_exact,
)
from tbgae_jax._src.layout.explicit import keep_sharding
from tbgae_jax._src.segments.chunks import get_chunk_order


def to_zigzag(x: ArrayLike, shards: int, *, axis: int = -1) -> Array:
    """Reorders time so that shard r of n holds chunks r and 2n − 1 − r of 2n, as MaxText does.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.to_zigzag([0, 1, 2, 3, 4, 5, 6, 7], 2))
        [0 1 6 7 2 3 4 5]
    """
    return compiled_reorder(as_exact("x", x), shards=shards, axis=axis, back=False)


def from_zigzag(x: ArrayLike, shards: int, *, axis: int = -1) -> Array:
    """Undoes `to_zigzag`."""
    return compiled_reorder(as_exact("x", x), shards=shards, axis=axis, back=True)


def reorder(x: Any, *, shards: int, axis: int, back: bool) -> Any:
    """To or from zigzag order, for a NumPy or a JAX array."""
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    length = x.shape[axis]
    if shards < 1 or length % (2 * shards):
        raise ValueError(
            f"x has {length} positions along axis {axis} and shards is {shards}; zigzag order "
            "needs at least one shard and a multiple of 2 * shards positions. Pad the rows."
        )
    order = get_chunk_order(shards, zigzag=True).ravel()
    order = order.argsort() if back else order
    chunks = x.reshape(*x.shape[:axis], order.size, length // order.size, *x.shape[axis + 1 :])
    return chunks.take(order, axis, mode="clip").reshape(x.shape)


compiled_reorder = jax.jit(keep_sharding(reorder), static_argnames=("shards", "axis", "back"))
