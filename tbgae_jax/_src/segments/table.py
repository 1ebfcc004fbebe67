"""`SegmentTable`: the one form that every packed, sharded or linked layout is normalized to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.scan import axis
from tbgae_jax._src.scan.affine import Affine, AffineRow
from tbgae_jax._src.scan.backends import Implementation
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.scan.reference import scan_reference
from tbgae_jax._src.segments.chunks import Chunks
from tbgae_jax._src.segments.links import Links


class SegmentTable(NamedTuple):
    """Where the segments lie in this device's chunks. Arrays `[..., C, S]` have a column for each.

    The share of a segment that lies in one chunk is a piece. An unpacked row is one segment.

    Attributes:
        implementation: The backend of `segment_scan`.
        starts: The first position of each segment or run of padding, except the chunk's first.
        first: `[..., C, S]`. Each piece's first index, or −1 if the segment is not in the chunk.
        last: `[..., C, S]`. Its last index, or −1.
        end: `[..., C, S]`. The index of the segment's final position, or −1 if it is elsewhere.
        continues: `[..., 1, n]`. Whether each chunk opens inside the previous chunk's last segment.
        ids: In packed rows, each position's column + 1. One out of range is in no segment.
        id_resumes: `[..., 1, 1]`. The packed rows in which an id has two runs, which is invalid.
        position_falls: Where `positions` does not rise within a segment, which is invalid.
    """

    chunks: Chunks
    implementation: Implementation
    starts: BitMask
    first: Array
    last: Array
    end: Array
    continues: Array
    ids: Array | None = None
    links: Links | None = None
    id_resumes: Array | None = None
    position_falls: BitMask | None = None

    @property
    def has_carries(self) -> bool:
        """False if every chain lies whole in one chunk."""
        return self.chunks.order.size > 1 or self.links is not None

    @property
    def ends_chain(self) -> Array:
        """`[..., C, S]`. Whether each piece holds its chain's final position."""
        is_last_part = True if self.links is None else self.links.is_last[..., None, :]
        return (self.end >= 0) & is_last_part

    def get_boundaries(self, reverse: bool) -> BitMask:
        """The positions at which a scan passes from one segment to another."""
        return self.starts.shift(reverse=True) if reverse else self.starts

    def get_entries(self, reverse: bool) -> Array:
        """The index at which a scan enters each piece. It leaves at `get_entries(not reverse)`."""
        return self.last if reverse else self.first

    def count_in_pieces(self, flags: BitMask) -> Array:
        """`[..., C, S]`. The number of `flags` in each piece."""
        if self.ids is None:
            return flags.count()
        if is_dense(self.last.shape[-1], flags.length):
            ones = flags.unpack().astype(jnp.int32)
            return axis.scatter(jnp.zeros_like(self.last), self.ids - 1, ones, "add")
        bounds = jnp.concatenate([self.first, self.last + 1], -1)
        before, through = jnp.split(flags.count_before(bounds), 2, -1)
        return jnp.where(self.last >= 0, through - before, 0)

    def select_previous_chunk(self, gathered: Array) -> Array:
        """For each local chunk, the entry of the chunk that it continues, or 0."""
        previous = jnp.where(self.continues, axis.shift(gathered), jnp.zeros_like(gathered))
        return self.chunks.select_local(previous)

    def compute_carries(self, summaries: Affine, reverse: bool) -> Array:
        """The carries that enter the local chunks, from the gathered maps of all chunks.

        Without links, only the segment at a chunk's edge passes a carry on, so a summary is one
        map per chunk. With links every piece does, so summaries and carries have S columns.
        """
        if self.links is not None:
            scan = scan_reference(AffineRow.from_maps(summaries, reverse))
            totals = jax.tree.map(lambda x: x[..., 0], scan.get_total())
            initial = self.links.compute_carries(totals, reverse)
            return self.chunks.select_local(scan.solve(initial[..., None]))
        is_entered = axis.shift(self.continues, reverse=True) if reverse else self.continues
        scan = scan_reference(AffineRow.from_maps(summaries.add_reset(~is_entered), reverse))
        return self.chunks.select_local(jnp.where(is_entered, scan.solve(None), 0))


def is_dense(num_segments: int, length: int) -> bool:
    """Whether a scatter per position costs less than a search for each segment."""
    return 8 * num_segments > length
