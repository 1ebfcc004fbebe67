"""`forward_fill`: a boolean state along each chain, computed on packed bits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.scan.affine import Affine
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.segments.table import SegmentTable


class Fill(NamedTuple):
    """A state that `on` sets, and that `off` clears where `on` does not set it.

    `off=False` never clears it. `off=True` clears it everywhere, which only shifts `on`.
    """

    on: BitMask
    off: BitMask | bool = False
    reverse: bool = False

    @property
    def events(self) -> BitMask:
        """The positions that set or clear the state."""
        return self.on | self.off if isinstance(self.off, BitMask) else self.on.set_rows(self.off)


def forward_fill(table: SegmentTable, fill: Fill) -> BitMask:
    """The state that enters each position. It is clear at the start of each chain."""
    return apply_fill(table, fill, table.chunks.gather(summarize_fill(table, fill)))


def summarize_fill(table: SegmentTable, fill: Fill) -> Affine | None:
    """What each chunk, or with links each piece, does to the state: its last event decides."""
    if not table.has_carries:
        return None
    if table.links is None:
        events = fill.events | table.get_boundaries(fill.reverse)
        index = events.find_edge(last=not fill.reverse)
        is_set, has_event = fill.on.take(index), (index >= 0) & (index < events.length)
    else:
        leaving = fill.on | (_fill_pieces(table, fill, fill.on) & ~fill.events)
        is_set = leaving.take(table.get_entries(not fill.reverse))
        has_event = table.count_in_pieces(fill.events) > 0
    return Affine((is_set & has_event).astype(jnp.int32), reset=has_event)


def apply_fill(table: SegmentTable, fill: Fill, summaries: Affine | None) -> BitMask:
    """`forward_fill`, from the gathered results of `summarize_fill`."""
    if summaries is None:
        return _fill_pieces(table, fill, fill.on)
    carries = table.compute_carries(summaries, fill.reverse) != 0
    entries: Array = table.get_entries(fill.reverse)
    if table.links is None:
        entries = jnp.full_like(carries, fill.on.length - 1 if fill.reverse else 0, jnp.int32)
    seeds = fill.on.scatter(entries, carries)
    return _fill_pieces(table, fill, fill.on | (seeds & ~fill.events)) | seeds


def _fill_pieces(table: SegmentTable, fill: Fill, on: BitMask) -> BitMask:
    """The state that `on` sets within each piece."""
    boundaries = table.get_boundaries(fill.reverse)
    if fill.off is True:
        return on.shift(reverse=fill.reverse) & ~boundaries
    return on.fill(fill.events | boundaries, reverse=fill.reverse) & ~boundaries
