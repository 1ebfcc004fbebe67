"""Builds a `SegmentTable`. Chunks exchange all that this needs in one collective."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.scan import axis
from tbgae_jax._src.scan.backends import Implementation
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.scan.xla import fusion_barrier
from tbgae_jax._src.segments.checks import find_position_falls, find_resumed_ids
from tbgae_jax._src.segments.chunks import Chunks
from tbgae_jax._src.segments.fill import Fill, apply_fill, summarize_fill
from tbgae_jax._src.segments.links import build_links
from tbgae_jax._src.segments.table import SegmentTable, is_dense


def build_segment_table(
    fills: Sequence[Fill],
    *,
    segment_ids: Array | None,
    num_segments: int | None,
    positions: Array | None,
    valid: BitMask | None,
    link_fields: dict[str, Array],
    chunks: Chunks,
    row_axis: Hashable | None,
    implementation: Implementation,
) -> tuple[SegmentTable, list[BitMask]]:
    """The table, and the `forward_fill` of one or more `fills`, which share its collective.

    With `valid`, a segment's final position is its last valid one.
    """
    table = _build_unpacked_table(fills[0].on, chunks, implementation)
    summary: dict[str, Any] = {}
    if segment_ids is not None:
        table, summary = _locate_segments(table, segment_ids, num_segments)
    if link_fields:
        is_present = chunks.gather(table.last >= 0).any(-1)
        table = table._replace(links=build_links(link_fields, is_present, row_axis))

    summary["fills"] = [summarize_fill(table, fill) for fill in fills]
    summary["last_position"] = None if positions is None else positions[..., -1:]
    summary["tail"] = None if valid is None else _summarize_tail(table, valid)
    gathered = chunks.gather(summary)

    if segment_ids is not None:
        has_same_id = gathered["first_id"] == axis.shift(gathered["last_id"])
        table = table._replace(continues=table.continues & has_same_id)
        table = table._replace(id_resumes=find_resumed_ids(table, segment_ids, gathered))
    if positions is not None:
        falls = find_position_falls(table, segment_ids, positions, gathered["last_position"])
        table = table._replace(position_falls=falls)
    table = table._replace(end=_find_ends(table, gathered["tail"]))
    return table, [apply_fill(table, *x) for x in zip(fills, gathered["fills"], strict=True)]


def _build_unpacked_table(
    like: BitMask, chunks: Chunks, implementation: Implementation
) -> SegmentTable:
    """Each row as one segment."""
    first = jnp.zeros_like(like.words[..., :1], jnp.int32)
    starts, last = BitMask(jnp.zeros_like(like.words), like.length), first + like.length - 1
    continues = axis.shift(jnp.ones((*first.shape[:-2], 1, chunks.order.size), bool))
    return SegmentTable(chunks, implementation, starts, first, last, last, continues)


def _locate_segments(
    table: SegmentTable, segment_ids: Array, num_segments: int | None
) -> tuple[SegmentTable, dict[str, Any]]:
    """The table of packed chunks, and what each chunk tells the others about its ids."""
    # An id above `num_segments` is a validation error. Here it counts as padding.
    ids = jnp.where(segment_ids <= (num_segments or segment_ids), jnp.maximum(segment_ids, 0), 0)
    starts = BitMask.pack((ids != axis.shift(ids)) & (axis.get_indices(ids) > 0))
    summary = {"first_id": ids[..., :1], "last_id": ids[..., -1:]}
    if num_segments is None:  # Ids are unbounded, so number the runs. There are at most L.
        segment_ids = starts.shift(reverse=True).count_before() + 1
        summary["descent_count"] = BitMask.pack(ids < axis.shift(ids)).count()
    first, last, run_count = _locate_pieces(segment_ids, starts, num_segments or starts.length)
    if num_segments is not None:
        summary |= {"run_count": run_count, "present_ids": BitMask.pack(last >= 0).words}
    return table._replace(ids=segment_ids, starts=starts, first=first, last=last), summary


@functools.partial(jax.jit, static_argnums=2)
def _locate_pieces(ids: Array, starts: BitMask, num_segments: int) -> tuple[Array, Array, Array]:
    """The table's `first` and `last`, and each chunk's number of runs of an id with a column."""
    if is_dense(num_segments, starts.length):
        run_ids, is_run = ids, ids != axis.shift(ids)
        run_first = run_last = axis.get_indices(ids)
    else:
        # Even with padding around each segment, this many runs must repeat an id.
        next_first = starts.nonzero(2 * num_segments + 2)
        run_first, run_last = axis.shift(next_first), next_first - 1
        is_run = run_first < starts.length
        run_ids = fusion_barrier(jnp.where(is_run, axis.take(ids, run_first), 0))
    absent = jnp.full_like(ids, -1, shape=(*ids.shape[:-1], num_segments))
    last = axis.scatter(absent, run_ids - 1, run_last, "max")
    first = axis.scatter(last, run_ids - 1, run_first, "min")
    is_run &= (run_ids > 0) & (run_ids <= num_segments)
    return first, last, is_run.sum(-1, jnp.int32, keepdims=True)


def _summarize_tail(table: SegmentTable, valid: BitMask) -> tuple[Array, Array]:
    """Each piece's last valid index and last index in the whole row, or −1."""
    boundaries = table.get_boundaries(reverse=True)
    size = table.count_in_pieces(valid | (valid.fill(boundaries, reverse=True) & ~boundaries))
    offsets = _get_chunk_offsets(table)
    last_valid = jnp.where(size > 0, offsets + table.first + size - 1, -1)
    return last_valid, jnp.where(table.last >= 0, offsets + table.last, -1)


def _find_ends(table: SegmentTable, tail: tuple[Array, Array] | None) -> Array:
    """The table's `end`."""
    length = table.starts.length
    if tail is None:
        is_continued = table.chunks.select_local(axis.shift(table.continues, reverse=True))
        return jnp.where(is_continued & (table.last == length - 1), -1, table.last)
    last_valid, last = (x.max(-1)[..., None, :] for x in tail)
    # A part with no valid position is all repeated history, and the outcome still enters it.
    end = jnp.where(last_valid < 0, last, last_valid) - _get_chunk_offsets(table)
    return jnp.where((end >= 0) & (end < length), end, -1)


def _get_chunk_offsets(table: SegmentTable) -> Array:
    """`[..., C, 1]`. The index of each local chunk's first position in the whole row."""
    return table.chunks.select_local(axis.get_indices(table.continues)) * table.starts.length
