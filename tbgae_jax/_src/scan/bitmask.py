"""Booleans along the time axis, packed 32 to a word, so that mask logic moves little memory."""

from __future__ import annotations  # `jit` reads annotations before the class exists.

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.scan import axis
from tbgae_jax._src.scan.xla import cumsum, materialize, repeat

WORD_SIZE = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BitMask:
    """Booleans `[..., length]`. Earlier positions are lower bits, and unused bits are 0."""

    words: Array
    length: int = jax.tree.static()

    @staticmethod
    @jax.jit
    def pack(flags: Array) -> BitMask:
        """Packs `[..., T]`. Any entry other than 0 is a set bit."""
        length, words = flags.shape[-1], []
        # Padding only the last word saves a copy of the row.
        for part in jnp.split(flags.astype(bool), [length - length % WORD_SIZE], -1):
            if part.shape[-1] or not length:
                bits = axis.split_blocks(part, WORD_SIZE).astype(jnp.uint32)
                bits <<= axis.get_indices(bits).astype(jnp.uint32)
                words.append(materialize(bits.sum(-1, jnp.uint32)))
        return BitMask(jnp.concatenate(words, -1), length)

    def unpack(self) -> Array:
        """The booleans, `[..., length]`."""
        return axis.merge_blocks(self._shift_to_each_bit() & 1 != 0, self.length)

    def __and__(self, other: BitMask) -> BitMask:
        return BitMask(self.words & other.words, self.length)

    def __or__(self, other: BitMask) -> BitMask:
        return BitMask(self.words | other.words, self.length)

    def __invert__(self) -> BitMask:
        return self._replace_words(~self.words)

    def set_rows(self, flags: Array | bool) -> BitMask:
        """This mask, with every bit set in the rows where `flags`, `[..., 1]`, is."""
        return self._replace_words(jnp.where(flags, ~jnp.uint32(0), self.words))

    def scatter(self, indices: Array, flags: Array) -> BitMask:
        """A mask of this shape that has `flags` at the distinct `indices`, and 0 elsewhere."""
        bits = flags.astype(jnp.uint32) << (indices & 31).astype(jnp.uint32)
        words = axis.scatter(jnp.zeros_like(self.words), indices >> 5, bits, "add")
        return BitMask(words, self.length)

    def take(self, indices: Array) -> Array:
        """The booleans at `indices`, `[..., K]`."""
        return self._shift_to(indices) & 1 != 0

    def shift(self, *, reverse: bool = False) -> BitMask:
        """As `axis.shift`."""
        adjacent = axis.shift(self.words, reverse=reverse)
        if reverse:
            return BitMask(self.words >> 1 | adjacent << 31, self.length)
        return self._replace_words(self.words << 1 | adjacent >> 31)

    @functools.partial(jax.jit, static_argnames="reverse")
    def fill(self, off: BitMask, *, reverse: bool) -> BitMask:
        """The state that enters each position. This mask sets it, and otherwise `off` clears it."""
        on, events = self.words, (self | off).words
        # Within a word: each round doubles the distance that a state has moved.
        shift_bits = jnp.right_shift if reverse else jnp.left_shift
        state, decided = shift_bits(on, 1), shift_bits(events, 1)
        for distance in (1, 2, 4, 8, 16):
            state |= shift_bits(state, distance) & ~decided
            decided |= shift_bits(decided, distance)
        if on.shape[-1] > 1:  # Across words: the same fill, on each word's last event.
            ends_set = on & events & -events != 0 if reverse else on > events ^ on
            upper = BitMask.pack(jnp.stack([ends_set, events != 0]))
            upper_on, upper_events = (BitMask(x, upper.length) for x in jnp.unstack(upper.words))
            shifted = upper_on.fill(upper_events, reverse=reverse)._shift_to_each_bit()
            enters_set = lax.collapse(shifted, -2)[..., : upper.length] & 1 != 0
            state = jnp.where(enters_set, state | ~decided, state)
        return self._replace_words(state)

    def any(self) -> Array:
        """Whether each row has a set bit, `[..., 1]`."""
        return self.words.max(-1, keepdims=True) != 0

    def count(self) -> Array:
        """The number of set bits in each row, `[..., 1]`."""
        return _count_bits(self.words).sum(-1, jnp.int32, keepdims=True)

    @jax.jit
    def count_before(self, indices: Array | None = None) -> Array:
        """The number of set bits before each of `indices`, by default before each position."""
        totals = cumsum(_count_bits(self.words))
        if indices is not None:
            return axis.take(totals, indices >> 5) - _count_bits(self._shift_to(indices))
        counts = materialize(totals)[..., None] - _count_bits(self._shift_to_each_bit())
        return axis.merge_blocks(counts, self.length)

    def find_edge(self, *, last: bool) -> Array:
        """The index of each row's first or last set bit, `[..., 1]`. `length` or −1 if none."""
        words = self.words if last else self.words & -self.words
        indices = WORD_SIZE * axis.get_indices(words) + 31 - lax.clz(words).astype(jnp.int32)
        indices = jnp.where(words != 0, indices, -1 if last else self.length)
        return indices.max(-1, keepdims=True) if last else indices.min(-1, keepdims=True)

    def nonzero(self, size: int) -> Array:
        """The indices of each row's first `size` set bits, padded with `length`."""
        totals = cumsum(_count_bits(self.words))
        ranks = axis.get_indices(jnp.zeros((*totals.shape[:-1], size))) + 1

        def bisect(state: tuple[Array, Array]) -> tuple[Array, Array]:
            low, stride = state
            is_later = axis.take(totals, low + stride - 1) < ranks
            return jnp.where(is_later, low + stride, low), stride // 2

        # Find each bit's word, and then the bit by how many set ones remain in that word.
        round_count = totals.shape[-1].bit_length()
        start = jnp.zeros_like(totals, shape=ranks.shape), jnp.int32(1 << round_count - 1)
        sources, _ = repeat(bisect, start, round_count)
        remaining = axis.take(totals, sources) - ranks + 1
        shifted = BitMask(axis.take(self.words, sources), WORD_SIZE * size)._shift_to_each_bit()
        bits = (_count_bits(shifted) >= remaining[..., None]).sum(-1, jnp.int32) - 1
        return materialize(jnp.where(remaining > 0, WORD_SIZE * sources + bits, self.length))

    def _replace_words(self, words: Array) -> BitMask:
        """A mask of this length from `words`, with the unused bits cleared."""
        if used := self.length % WORD_SIZE:
            is_last = axis.get_indices(words) == words.shape[-1] - 1
            words = jnp.where(is_last, words & (2**used - 1), words)
        return BitMask(words, self.length)

    def _shift_to(self, indices: Array) -> Array:
        """The word that holds each of `indices`, shifted so that its bit is the lowest."""
        sources = jnp.minimum(indices >> 5, self.words.shape[-1] - 1)
        return axis.take(self.words, sources) >> (indices - WORD_SIZE * sources).astype(jnp.uint32)

    def _shift_to_each_bit(self) -> Array:
        """`_shift_to` at every position, `[..., words, 32]`."""
        shifts = lax.broadcasted_iota(jnp.uint32, (*self.words.shape, WORD_SIZE), self.words.ndim)
        return materialize(self.words)[..., None] >> shifts


def map_inputs(on_mask: Callable[..., Any], on_array: Callable[..., Any], inputs: Any) -> Any:
    """`jax.tree.map`, with one function for each `BitMask` and another for each array."""
    return jax.tree.map(
        lambda x: on_mask(x) if isinstance(x, BitMask) else on_array(x),
        inputs,
        is_leaf=lambda x: isinstance(x, BitMask),
    )


def unpack_masks(inputs: Any) -> Any:
    """A pytree with each `BitMask` replaced by its booleans."""
    return map_inputs(BitMask.unpack, lambda x: x, inputs)


def count_nonzero(flags: Array) -> Array:
    """The number of set flags in all rows, as float32. A CPU counts packed flags much faster."""
    if jax.typeof(flags).sharding.mesh.size > 1:  # Packing might move flags between devices.
        return flags.sum(dtype=jnp.float32)
    return BitMask.pack(flags[..., None, :]).count().sum(dtype=jnp.float32)


def _count_bits(words: Array) -> Array:
    return lax.population_count(words).astype(jnp.int32)
