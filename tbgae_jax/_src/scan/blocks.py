"""A row of maps in blocks, and the unrolled code that works within each block."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tbgae_jax._src.scan.affine import Affine, AffineRow, compose
from tbgae_jax._src.scan.axis import pad, shift, split_blocks, take
from tbgae_jax._src.scan.bitmask import BitMask, map_inputs
from tbgae_jax._src.scan.xla import fusion_barrier, materialize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocks:
    """`row` in blocks of `size`. Each pass evaluates the maps again, so that none is stored."""

    row: AffineRow
    size: int = jax.tree.static()

    def store(self, inputs: Any) -> Blocks:
        """These blocks with `inputs`: arrays padded to whole blocks, and masks as a byte each."""
        length, axis = self.row.length, self.row.axis

        def store_mask(mask: BitMask) -> BitMask:
            as_bytes = lax.collapse(lax.bitcast_convert_type(materialize(mask.words), "uint8"), -2)
            return BitMask(materialize(as_bytes[..., : -(-length // self.size)]), length)

        def store_array(x: Array) -> Array:
            return materialize(pad(x, self.size, axis)) if self._is_per_position(x) else x

        return self._replace_inputs(map_inputs(store_mask, store_array, inputs))

    def take(self, indices: Array) -> Blocks:
        """The blocks at `indices`, `[..., K]`, as a row of their own."""

        def take_array(x: Array) -> Array:
            blocks = take(split_blocks(x, self.size), indices[..., None], -2)
            return lax.collapse(blocks, -2)

        inputs = map_inputs(
            lambda x: BitMask(take(x.words, indices), x.length),
            lambda x: take_array(x) if self._is_per_position(x) else x,
            self.row.inputs,
        )
        return materialize(self._replace_inputs(inputs, length=indices.shape[-1] * self.size))

    def get_inputs(self, distance: int = 0) -> Any:
        """The inputs as `[..., blocks, size]`, moved `distance` steps along the scan."""
        reverse, axis = self.row.reverse, self.row.axis

        def get_flags(mask: BitMask) -> Array:
            bits = lax.broadcasted_iota(jnp.uint32, (*mask.words.shape, 8), mask.words.ndim)
            words = mask.words.astype(jnp.uint32)[..., None]
            return (words >> distance if reverse else words << distance) >> bits & 1 != 0

        def get_array(x: Array) -> Array:
            if not self._is_per_position(x):
                return lax.expand_dims(x, [axis]) if x.ndim else x
            blocks = split_blocks(x, self.size, axis)
            return shift(blocks, reverse=reverse, axis=axis, distance=distance)

        return map_inputs(get_flags, get_array, self.row.inputs)

    def compose_maps(self, last: Array | None = None) -> Affine:
        """One map per block. With `last`, `[..., blocks]`, it ends at that index of the block."""
        maps = [_evaluate_step(self.row.step, x) for x in self._get_columns()]
        if last is not None:
            step_count = self.size - 1 - last if self.row.reverse else last
            maps = [x.keep_where(index <= step_count) for index, x in enumerate(maps)]
        while len(maps) > 1 and self.size > 8:  # Pairs round less, but are slower on tokens.
            maps = list(map(compose, maps[::2], maps[1::2], strict=True))
        return functools.reduce(compose, maps).broadcast()

    def expand_carries(self, carries: Array) -> Array:
        """The carry into each position, `[..., blocks, size]`, from the carry into each block."""
        # With inputs of its own, this pass shares no work with the first, so XLA stores none.
        blocks, carries = fusion_barrier(materialize((self, carries)))
        return lax.platform_dependent(
            blocks, carries, cpu=Blocks._expand_by_column, default=Blocks._expand_by_shifting
        )

    def _expand_by_shifting(self, carries: Array) -> Array:
        """Each position applies the maps at distances `size` − 1 to 1. This is one GPU kernel."""
        step, axis = self.row.step, self.row.axis
        carries = lax.expand_dims(carries, [axis])
        step_counts = np.arange(self.size)[:: -1 if self.row.reverse else 1]
        step_counts = step_counts.reshape([1] * (carries.ndim + axis) + [-1] + [1] * ~axis)
        for distance in range(self.size - 1, 0, -1):
            applied = _apply_step(step, self.get_inputs(distance), carries)
            carries = jnp.where(step_counts >= distance, applied, carries)
        return carries

    def _expand_by_column(self, carries: Array) -> Array:
        """Each position applies the columns before it. A CPU does this with a block per vector.

        Each step depends on the previous one, so the two halves of a vector run side by side.
        """
        step, axis, columns = self.row.step, self.row.axis, self._get_columns()
        half = self.size // 2 if axis == -1 else self.size
        middle = functools.reduce(lambda x, y: _apply_step(step, y, x), columns[:-half], carries)
        shape = np.insert(carries.shape, carries.ndim + 1 + axis, self.size).tolist()
        indices = lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis)
        step_counts = self.size - 1 - indices if self.row.reverse else indices
        is_first_half, step_counts = step_counts < half, step_counts & (half - 1)

        def select_half(first: Array, second: Array) -> Array:
            if first is second:
                return lax.expand_dims(first, [axis]) if first.ndim else first
            first, second = (lax.expand_dims(x, [axis]) for x in (first, second))
            return jnp.where(is_first_half, first, second)

        carries = select_half(carries, materialize(middle))
        for index in range(half - 1):
            inputs = jax.tree.map(select_half, columns[index], columns[index - half])
            carries = jnp.where(step_counts > index, _apply_step(step, inputs, carries), carries)
        return carries

    def _get_columns(self) -> list[Any]:
        """The inputs at each index of a block, `[..., blocks]`, in the order of the scan."""

        def unstack(x: Any) -> Any:
            if isinstance(x, BitMask):  # A CPU selects integers faster than booleans.
                words = x.words.astype(jnp.uint32)
                return [BitMask(lax.bitwise_and(words, np.uint32(1 << i)), 1) for i in range(8)]
            if self._is_per_position(x):
                return jnp.unstack(split_blocks(x, self.size, self.row.axis), axis=self.row.axis)
            return [x] * self.size

        leaves, structure = jax.tree.flatten(self.row.inputs, lambda x: isinstance(x, BitMask))
        columns = [
            jax.tree.unflatten(structure, x) for x in zip(*map(unstack, leaves), strict=True)
        ]
        return columns[::-1] if self.row.reverse else columns

    def _is_per_position(self, x: Array) -> bool:
        return x.ndim > 0 and x.shape[self.row.axis] >= self.row.length

    def _replace_inputs(self, inputs: Any, **changes: Any) -> Blocks:
        return Blocks(dataclasses.replace(self.row, inputs=inputs, **changes), self.size)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate_step(step: Callable[..., Affine], inputs: Any) -> Affine:
    return step(*map_inputs(lambda x: x.words != 0, lambda x: x, inputs))


@functools.partial(jax.jit, static_argnums=0)
def _apply_step(step: Callable[..., Affine], inputs: Any, x: Array) -> Array:
    return _evaluate_step(step, inputs)(x)
