"""Finds evidence that tokens are not in time order: an id that resumes, or a falling position.

Each check has a summary per chunk, which `build_segment_table` gathers, and a function of those.
"""

import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.scan import axis
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.scan.xla import run_if_any
from tbgae_jax._src.segments.table import SegmentTable


def find_resumed_ids(table: SegmentTable, ids: Array, gathered: dict[str, Array]) -> Array:
    """`[..., 1, 1]`. The rows that have more runs of positive ids than distinct ones."""
    first_ids, last_ids = gathered["first_id"], gathered["last_id"]
    if "present_ids" in gathered:
        is_continued = (table.continues & (first_ids > 0)).astype(jnp.int32)
        run_count = (gathered["run_count"] - is_continued).sum(-1, jnp.int32, keepdims=True)
        present_ids = jnp.bitwise_or.reduce(gathered["present_ids"], axis=-1)[..., None, :]
        return run_count > lax.population_count(present_ids).sum(-1, jnp.int32, keepdims=True)

    def sort_run_ids(ids: Array) -> Array:
        ids = lax.collapse(table.chunks.gather(ids).mT, -2)[..., None, :]
        run_ids = jnp.sort(jnp.where(ids != axis.shift(ids), ids, 0), stable=False)
        return BitMask.pack((run_ids == axis.shift(run_ids)) & (run_ids > 0)).any()

    # Unbounded ids have no table to mark them in, so they are sorted. Ids that fall only once,
    # into the padding or off the end of the row, cannot repeat.
    falls_at_edge = (axis.shift(first_ids, reverse=True) < last_ids).astype(jnp.int32)
    may_repeat = (gathered["descent_count"] + falls_at_edge).sum(-1, keepdims=True) > 1
    return run_if_any(may_repeat, sort_run_ids, may_repeat, ids)


def find_position_falls(
    table: SegmentTable, ids: Array | None, positions: Array, last_positions: Array
) -> BitMask:
    """Where `positions` does not rise from the previous position of the segment."""
    falls_at_edge = positions[..., :1] <= table.select_previous_chunk(last_positions)
    falls_at_edge &= table.chunks.select_local(table.continues)
    falls = positions <= axis.shift(positions)
    falls = jnp.where(axis.get_indices(positions) > 0, falls, falls_at_edge)
    return BitMask.pack(falls if ids is None else falls & (ids > 0)) & ~table.starts
