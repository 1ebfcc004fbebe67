"""The reference backend: the map of every position goes through `jax.lax.associative_scan`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from tbgae_jax._src.scan.affine import Affine, AffineRow, compose
from tbgae_jax._src.scan.axis import shift, take
from tbgae_jax._src.scan.bitmask import unpack_masks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReferenceScan:
    """A scanned row. Each prefix is a position's map, composed with all the maps before it."""

    prefixes: Affine
    reverse: bool = jax.tree.static()
    axis: int = jax.tree.static()

    def get_total(self) -> Affine:
        """The whole row as one map, `[..., 1]`."""
        index = 0 if self.reverse else -1
        return jax.tree.map(lambda x: lax.index_in_dim(x, index, self.axis), self.prefixes)

    def get_prefixes(self, indices: Array) -> Affine:
        """The prefixes at `indices`, `[..., K]`."""
        return jax.tree.map(lambda x: take(x, indices), self.prefixes)

    def solve(
        self, initial: Array | None, output: Callable[..., Array] = lambda x: x, *inputs: Any
    ) -> Array:
        """The elementwise `output(carry, *inputs)`, with the carry that enters each position.

        `initial`, `[..., 1]`, enters the row, and None is 0. `inputs` are as in `AffineRow`.
        """
        leaving = self.prefixes.add_to_input(initial).offset
        entering = shift(leaving, initial, reverse=self.reverse, axis=self.axis)
        return output(entering, *unpack_masks(inputs))


@jax.jit
def scan_reference(row: AffineRow) -> ReferenceScan:
    """Composes the maps of `row`."""
    maps = row.step(*unpack_masks(row.inputs)).broadcast()
    prefixes = lax.associative_scan(compose, maps, row.reverse, row.axis % maps.offset.ndim)
    return ReferenceScan(prefixes, row.reverse, row.axis)
