"""Array operations along the time axis, which is counted from the end."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tbgae_jax._src.scan.xla import materialize


def pad(x: Array, multiple: int, axis: int = -1) -> Array:
    """Appends zeros, up to a length that `multiple` divides."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple, 0)
    return lax.pad(x, np.zeros((), x.dtype), widths) if widths[axis][1] else x


def split_blocks(x: Array, size: int, axis: int = -1) -> Array:
    """`[..., T]` as `[..., ceil(T / size), size]`, padded at the end."""
    x, axis = pad(x, size, axis), axis % x.ndim
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])


def merge_blocks(x: Array, length: int, axis: int = -1) -> Array:
    """Inverts `split_blocks`. It stores `x`: fused with the slice, it would not vectorize."""
    merged = lax.collapse(materialize(x), x.ndim + axis - 1, x.ndim + axis + 1)
    return lax.slice_in_dim(merged, 0, length, axis=axis)


def get_indices(x: Array, axis: int = -1) -> Array:
    """Each entry's index along `axis`."""
    return lax.broadcasted_iota(jnp.int32, x.shape, x.ndim + axis)


def shift(
    x: Array, fill: Array | None = None, *, reverse: bool = False, axis: int = -1, distance: int = 1
) -> Array:
    """Each position gets an earlier entry, or a later one if `reverse`, or else `fill` or 0."""
    if fill is None:
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = (-distance, distance, 0) if reverse else (distance, -distance, 0)
        return lax.pad(x, np.zeros((), x.dtype), widths)
    kept = lax.slice_in_dim(x, distance * reverse, None if reverse else -distance, axis=axis)
    return jnp.concatenate([kept, fill] if reverse else [fill, kept], axis)


def take(x: Array, indices: Array, axis: int = -1) -> Array:
    """Gathers in each row. An index out of range reads the nearest entry."""
    return jnp.take_along_axis(x, indices, axis, mode="clip", wrap_negative_indices=False)


def scatter(x: Array, indices: Array, updates: Array, operation: str) -> Array:
    """`x.at[indices].<operation>(updates)` in each row. An index out of range is dropped."""

    def scatter_row(x: Array, indices: Array, updates: Array) -> Array:
        return getattr(x.at[indices], operation)(updates, mode="drop", wrap_negative_indices=False)

    if x.ndim > 1 and x.shape[-2] == 1:  # XLA would store an index for this axis too.
        x, indices, updates = (y.squeeze(-2) for y in (x, indices, updates))
        return scatter(x, indices, updates, operation)[..., None, :]
    for _ in indices.shape[:-1]:
        scatter_row = jax.vmap(scatter_row)
    return scatter_row(x, indices, updates)
