"""The permutation to time order and back, for `order="positions"`.

On a mesh each device gathers whole rows, and keeps a contiguous share of the permuted ones. Gathers
and scatters here have one index per token, so they use flat indices, which are twice as fast.
"""

import functools
import math
from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.scan import axis
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.scan.xla import cumsum, map_local_rows, materialize, run_if_any


def find_time_order(
    positions: Array, ids: Array | None, num_segments: int | None, axis_name: Hashable | None
) -> tuple[Array, Array]:
    """The indices for `permute` that give time order, and those that restore the input's order."""
    positions = _gather_rows(positions, axis_name)
    ids = jnp.ones_like(positions) if ids is None else jnp.maximum(_gather_rows(ids, axis_name), 0)
    argsort = functools.partial(_argsort, num_segments=num_segments or ids.shape[-1])
    return map_local_rows(argsort, ids, positions)


def permute(x: Array, indices: Array, axis_name: Hashable | None) -> Array:
    """This device's share of `x[indices]` in each row. `axis_name` splits time."""
    if axis_name is not None:
        start = lax.axis_index(axis_name) * x.shape[-1]
        indices = lax.dynamic_slice_in_dim(indices, start, x.shape[-1], -1)
    return materialize(map_local_rows(_take_flat, _gather_rows(x, axis_name), indices))


def _argsort(ids: Array, positions: Array, num_segments: int) -> tuple[Array, Array]:
    """The order by (id, position), and its inverse.

    A counting sort finds it if positions rise by one and ids are at most `num_segments`. In any
    other row its result is not a permutation, and a comparison sort replaces it.
    """
    table = jnp.zeros_like(ids, shape=(*ids.shape[:-1], num_segments + 1))
    sizes = _scatter_flat(table, ids, jnp.ones_like(ids), "add")
    lowest = _scatter_flat(table + (2**31 - 1), ids, positions, "min")
    offsets = materialize(cumsum(sizes) - sizes - lowest)
    ranks = jnp.where(ids <= num_segments, positions + axis.take(offsets, ids), -1)
    ranks = materialize(jnp.where(ids == 0, BitMask.pack(ids == 0).count_before(), ranks))
    order = _invert_permutation(ranks)

    def sort_rows(*keys: Array) -> tuple[Array, Array]:
        order = lax.sort([*keys, axis.get_indices(keys[0])], num_keys=2)[-1]
        return order, _invert_permutation(order)

    return run_if_any(BitMask.pack(order < 0).any(), sort_rows, (order, ranks), ids, positions)


def _invert_permutation(indices: Array) -> Array:
    """The inverse, with −1 at each index that does not occur."""
    return _scatter_flat(jnp.full_like(indices, -1), indices, axis.get_indices(indices), "set")


def _gather_rows(x: Array, axis_name: Hashable | None) -> Array:
    return x if axis_name is None else lax.all_gather(x, axis_name, axis=x.ndim - 1, tiled=True)


def _take_flat(x: Array, indices: Array) -> Array:
    return x.ravel().at[_flatten_indices(indices, x)].get(mode="clip", wrap_negative_indices=False)


def _scatter_flat(x: Array, indices: Array, updates: Array, operation: str) -> Array:
    indices = jnp.where((indices >= 0) & (indices < x.shape[-1]), _flatten_indices(indices, x), -1)
    return axis.scatter(x.ravel(), indices.ravel(), updates.ravel(), operation).reshape(x.shape)


def _flatten_indices(indices: Array, x: Array) -> Array:
    rows = jnp.arange(math.prod(x.shape[:-1]), dtype=jnp.int32).reshape(*x.shape[:-1], 1)
    return indices + x.shape[-1] * rows
