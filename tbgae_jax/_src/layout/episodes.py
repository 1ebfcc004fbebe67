"""The masks of a layout's episodes and turns, inside a compiled program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.layout.layout import LINKS, Layout
from tbgae_jax._src.scan.backends import Implementation
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.segments.build import build_segment_table
from tbgae_jax._src.segments.chunks import Chunks, maybe_psum
from tbgae_jax._src.segments.fill import Fill, forward_fill
from tbgae_jax._src.segments.table import SegmentTable


class EpisodeMasks(NamedTuple):
    """A layout as this device holds it. Each mask is that of the whole episodes.

    The compiler drops the masks that a call does not read.

    Attributes:
        valid: The layout's `valid`, or all ones.
        has_earlier: The positions with a generated token of their episode before them.
        has_later: Those with one after them.
        in_turn: The positions before which a turn has started and not ended.
    """

    layout: Layout
    segments: SegmentTable
    generated: BitMask
    valid: BitMask
    has_earlier: BitMask
    has_later: BitMask
    in_turn: BitMask

    @property
    def action_mask(self) -> Array:
        """`generated`, as booleans. An accelerator unpacks them faster than it reads them."""
        mask = self.layout.action_mask.astype(bool)
        return lax.platform_dependent(cpu=lambda: mask, default=self.generated.unpack)

    @property
    def is_real(self) -> Array:
        """Whether each position is neither padding nor repeated history."""
        ids, valid = self.layout.segment_ids, self.layout.valid
        result = jnp.ones_like(self.layout.action_mask, bool) if ids is None else ids > 0
        return result if valid is None else result & valid.astype(bool)

    @property
    def first_tokens(self) -> BitMask:
        """Each episode's first generated token."""
        return self.generated & ~self.has_earlier

    @property
    def last_tokens(self) -> BitMask:
        """Each episode's last generated token."""
        return self.generated & ~self.has_later

    @property
    def span(self) -> BitMask:
        """Every valid position from an episode's first generated token to its last."""
        return self.generated | (self.has_earlier & self.has_later & self.valid)

    @property
    def after_generated(self) -> BitMask:
        """The positions whose previous valid position is generated."""
        return forward_fill(self.segments, _get_run_fill(self.layout, self.generated, self.valid))

    @property
    def run_ends(self) -> BitMask:
        """The last token of each run of generated tokens."""
        fill = _get_run_fill(self.layout, self.generated, self.valid)._replace(reverse=True)
        return self.generated & ~forward_fill(self.segments, fill)

    @property
    def turn_starts(self) -> BitMask:
        """The first token of each turn."""
        return self.generated & ~self.in_turn

    @property
    def turn_ends(self) -> BitMask:
        """The last token of each finished turn."""
        turn_ends = self.layout.turn_ends
        return self.run_ends if turn_ends is None else BitMask.pack(turn_ends)

    @property
    def turn_unfinished(self) -> BitMask:
        """The positions after which a turn has not ended."""
        if self.layout.turn_ends is None:
            return self.generated
        return (self.in_turn | self.generated) & ~self.turn_ends

    def sum_batch(self, arrays: Any) -> Any:
        """Each array summed over the whole batch, on all its devices."""
        totals = jax.tree.map(lambda x: x.sum(dtype=x.dtype), arrays)
        return maybe_psum(totals, self.layout.placement.axes or None)


def find_episodes(layout: Layout, chunks: Chunks, implementation: Implementation) -> EpisodeMasks:
    """Normalizes a layout whose arrays are in chunks."""
    generated = BitMask.pack(layout.action_mask)
    valid = generated.set_rows(True) if layout.valid is None else BitMask.pack(layout.valid)
    in_turn = _get_run_fill(layout, generated, valid)
    if layout.turn_ends is not None:
        turn_ends = BitMask.pack(layout.turn_ends)
        in_turn = Fill(generated & ~turn_ends, off=turn_ends)
    segments, filled = build_segment_table(
        [Fill(generated), Fill(generated, reverse=True), in_turn],
        segment_ids=to_int32(layout.segment_ids, -1),
        num_segments=layout.num_segments,
        positions=to_int32(layout.positions, -1),
        valid=None if layout.valid is None or layout.truncated is None else valid,
        link_fields=jax.tree.map(lambda x: x[..., 0, :], get_link_fields(layout)),
        chunks=chunks,
        row_axis=layout.batch_axis,
        implementation=implementation,
    )
    return EpisodeMasks(layout, segments, generated, valid, *filled)


def get_link_fields(layout: Layout) -> dict[str, Array]:
    """The fields that link a layout's parts. It is empty if there are none."""
    return {name: to_int32(x, -2) for name in LINKS if (x := getattr(layout, name)) is not None}


def to_int32(x: Any, overflow: int) -> Any:
    """Optional integers as int32, with `overflow` for a traced entry that does not fit."""
    if x is None or jnp.can_cast(x.dtype, jnp.int32):
        return x if x is None else x.astype(jnp.int32)
    narrow = x.astype(jnp.int32)
    return jnp.where((narrow.astype(x.dtype) == x) & ((narrow < 0) == (x < 0)), narrow, overflow)


def _get_run_fill(layout: Layout, generated: BitMask, valid: BitMask) -> Fill:
    """The state that is set after a generated token, until the next valid position."""
    return Fill(generated, off=True if layout.valid is None else valid)
