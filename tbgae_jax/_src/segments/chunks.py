"""Rows that are split between devices, and the collectives that join them.

A chunk is the run of consecutive positions that one device holds of a row. Inside a program,
per-token arrays are `[..., C, L]`: C chunks of length L. C is 2 in zigzag order, and otherwise 1.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def get_chunk_order(shard_count: int, *, zigzag: bool) -> np.ndarray:
    """The index in time of each shard's chunks, `[shards, C]`. Zigzag pairs r with 2n − 1 − r."""
    shards = np.arange(shard_count)
    return np.stack([shards, 2 * shard_count - 1 - shards] if zigzag else [shards], -1)


def get_time_order(length: int, shard_count: int, *, zigzag: bool) -> np.ndarray:
    """A row's indices, from the earliest token's to the latest's."""
    order = get_chunk_order(shard_count, zigzag=zigzag).argsort(None)
    return np.arange(length).reshape(order.size, length // order.size)[order].ravel()


class Chunks(NamedTuple):
    """Where this device's chunks lie among the n chunks of a row."""

    axis_name: Hashable | None = None
    zigzag: bool = False

    @property
    def order(self) -> np.ndarray:
        """`get_chunk_order` for this mesh axis. Its size is n."""
        shard_count = 1 if self.axis_name is None else lax.axis_size(self.axis_name)
        return get_chunk_order(shard_count, zigzag=self.zigzag)

    def split(self, x: Array) -> Array:
        """This device's share of each row, as chunks."""
        count = self.order.shape[1]
        return x.reshape(*x.shape[:-1], count, x.shape[-1] // count)

    def gather[Tree](self, summaries: Tree) -> Tree:
        """From `[..., C, K]` for the local chunks to `[..., K, n]` for all, in time order."""
        if self.axis_name is None:
            return jax.tree.map(jnp.matrix_transpose, summaries)

        def sort_chunks(x: Array) -> Array:
            return lax.collapse(jnp.moveaxis(x.mT, 0, -2), -2)[..., self.order.argsort(None)]

        return jax.tree.map(sort_chunks, all_gather_tree(summaries, self.axis_name))

    def select_local(self, x: Array) -> Array:
        """Inverts `gather`."""
        if self.axis_name is None:
            return x.mT
        indices = jnp.asarray(self.order)[lax.axis_index(self.axis_name)]
        return jnp.take(x, indices, -1, mode="clip").mT


def gather_segments[Tree](arrays: Tree, row_axis: Hashable | None) -> Tree:
    """From `[B, S]` for the local rows to a flat array for all the rows along `row_axis`."""
    gathered = arrays if row_axis is None else all_gather_tree(arrays, row_axis)
    return jax.tree.map(jnp.ravel, gathered)


def select_local_segments[Tree](
    arrays: Tree, shape: tuple[int, ...], row_axis: Hashable | None
) -> Tree:
    """Inverts `gather_segments`. `shape` is the local one."""
    shard = 0 if row_axis is None else lax.axis_index(row_axis)
    return jax.tree.map(lambda x: x.reshape(-1, *shape)[shard], arrays)


def maybe_psum[Tree](arrays: Tree, axis_name: Hashable | None) -> Tree:
    """`arrays` summed over the devices of `axis_name`, if there is one."""
    return arrays if axis_name is None else lax.psum(arrays, axis_name)


def all_gather_tree[Tree](arrays: Tree, axis_name: Hashable) -> Tree:
    """`all_gather` of each array along a new first axis, exactly and in one collective."""
    leaves, structure = jax.tree.flatten(arrays)
    if not leaves:
        return arrays
    # Only booleans are ever sent with floats, so the conversions are exact.
    kind = "float" if any(jnp.issubdtype(x.dtype, jnp.floating) for x in leaves) else "int"
    dtype = f"{kind}{max(32, *(8 * x.dtype.itemsize for x in leaves))}"
    message = lax.all_gather(jnp.concatenate([x.astype(dtype).ravel() for x in leaves]), axis_name)
    gathered = zip(lax.split(message, [x.size for x in leaves], 1), leaves, strict=True)
    decoded = [x.astype(like.dtype).reshape(-1, *like.shape) for x, like in gathered]
    return jax.tree.unflatten(structure, decoded)
