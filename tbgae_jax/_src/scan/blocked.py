"""The blocked backend: two levels of unrolled blocks, under the reference scan of their maps.

One pass composes each block into a map. A second turns the carry into each block into the carry
into each position. No map per position is stored.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.scan.affine import Affine, AffineRow, compose
from tbgae_jax._src.scan.axis import merge_blocks, shift, split_blocks
from tbgae_jax._src.scan.blocks import Blocks
from tbgae_jax._src.scan.reference import ReferenceScan
from tbgae_jax._src.scan.xla import fusion_barrier, materialize, scan_stacked

BLOCK_SIZES = (8, 16)
"""Maps per block on each level. The first is one byte of a mask, and one AVX2 vector of floats."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockedScan:
    """A scanned row, with the methods of `ReferenceScan`. `upper` is the scan of its blocks."""

    blocks: Blocks
    upper: BlockedScan | ReferenceScan

    def get_total(self) -> Affine:
        return self.upper.get_total()

    def get_prefixes(self, indices: Array) -> Affine:
        row, size = self.blocks.row, self.blocks.size
        local = self.blocks.take(indices // size).compose_maps(last=indices % size)
        previous = indices // size + (1 if row.reverse else -1)
        has_previous = (previous >= 0) & (previous * size < row.length)
        return compose(self.upper.get_prefixes(previous).keep_where(has_previous), local)

    def solve(
        self, initial: Array | None, output: Callable[..., Array] = lambda x: x, *inputs: Any
    ) -> Array:
        row, inputs = self.blocks.row, self.blocks.store(inputs).get_inputs()
        return merge_blocks(output(_compute_carries(self, initial), *inputs), row.length, row.axis)


def scan_blocked(row: AffineRow, block_sizes: tuple[int, ...] = BLOCK_SIZES) -> BlockedScan:
    """Composes the maps of `row`."""
    size, *upper_sizes = block_sizes
    blocks = Blocks(row, size).store(row.inputs)
    maps = blocks.compose_maps()
    if upper_sizes and maps.offset.shape[row.axis] > size:
        upper = AffineRow.from_maps(maps, row.reverse, row.axis)
        if maps.reset is not None and maps.one_minus_slope is not None:
            signed = jnp.where(maps.reset, -maps.one_minus_slope - 1e-30, maps.one_minus_slope)
            upper = dataclasses.replace(upper, step=_decode_map, inputs=(maps.offset, signed))
        return BlockedScan(blocks, scan_blocked(fusion_barrier(upper), tuple(upper_sizes)))
    prefixes = scan_stacked(compose, fusion_barrier(materialize(maps)), row.reverse, row.axis)
    return BlockedScan(blocks, ReferenceScan(prefixes, row.reverse, row.axis))


def _decode_map(offset: Array, signed: Array) -> Affine:
    """A map whose reset is stored as the sign of `one_minus_slope`, which saves an array."""
    return Affine(offset, jnp.where(signed < 0, -signed, signed), signed < 0)


@jax.custom_jvp
def _compute_carries(scan: BlockedScan, initial: Array | None) -> Array:
    """The carry into each position, `[..., blocks, size]`."""
    return scan.blocks.expand_carries(scan.upper.solve(initial))


@_compute_carries.defjvp
def _differentiate_carries(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The carries solve a bidiagonal system, so their derivative is one more scan."""
    primals, tangents = ((scan.blocks, initial) for scan, initial in (primals, tangents))
    return jax.jvp(_solve_linear_system, primals, tangents)


def _solve_linear_system(blocks: Blocks, initial: Array | None) -> Array:
    """Solves `x[t] - slope[t - 1] * x[t - 1] = offset[t - 1]` with `lax.custom_linear_solve`."""
    row, maps = blocks.row, blocks.row.step(*blocks.get_inputs()).broadcast()
    maps = jax.tree.map(lambda x: merge_blocks(x, row.length, row.axis), maps)
    offsets = shift(maps.offset, initial, reverse=row.reverse, axis=row.axis)
    # In `shard_map`, all that the solver closes over must vary along the same mesh axes.
    _, *slopes = jax.tree.map(lambda x: x + jnp.zeros_like(offsets, x.dtype), maps)

    def apply_matrix(x: Array) -> Array:
        return x - shift(_build_linear_map(x, *slopes).offset, reverse=row.reverse, axis=row.axis)

    def solve(_: object, b: Array) -> Array:
        system = dataclasses.replace(row, step=_build_linear_map, inputs=(b, *slopes))
        return scan_blocked(system).solve(None, jnp.add, b)

    def solve_transposed(_: object, b: Array) -> Array:
        system = AffineRow.from_maps(maps := Affine(b, *slopes), not row.reverse, row.axis)
        return scan_blocked(system).solve(None, lambda x, maps: maps(x), maps)

    carries = lax.custom_linear_solve(apply_matrix, offsets, solve, solve_transposed)
    return split_blocks(carries, blocks.size, row.axis)


def _build_linear_map(b: Array, *slopes: Array | None) -> Affine:
    """The map `x -> slope * (x + b)`."""
    return Affine(jnp.zeros_like(b), *slopes).add_to_input(b)
