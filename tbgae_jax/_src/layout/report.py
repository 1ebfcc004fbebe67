"""Turns a violation in concrete data into a message with its cause, its location and the fix."""

import jax
import numpy as np
from jax import Array

from tbgae_jax._src.inputs.host import to_host
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.errors import Check, ValidationError
from tbgae_jax._src.layout.explicit import keep_sharding
from tbgae_jax._src.layout.layout import Layout
from tbgae_jax._src.segments.chunks import get_time_order


def find_first_violation(violations: dict[Check, Array]) -> tuple[Check, list[int]]:
    """The check to report, and the index of its first flag. At least one must have a flag."""
    check = next(x for x in sorted(violations) if to_host(violations[x].any()))
    flags = to_host(violations[check])
    return check, [int(i) for i in np.unravel_index(flags.argmax(), flags.shape)]


def describe_violation(
    per_token: dict[Check, Array], per_segment: dict[Check, Array], batch: Batch
) -> str:
    """The message for the first violation. `per_segment` has S flags for each chunk of a row."""
    layout, counts = batch.layout, batch.get_column_counts()
    check, (*row, index) = find_first_violation(per_token | per_segment)
    location = [f"row {row[0] if len(row) == 1 else tuple(row)}"] if row else []
    if check.error is ValidationError.SEGMENT_ID_RESUMES:
        location.append(f"position {_find_first_resumed(layout, row)}")
    elif check in per_token:
        location.append(f"position {index}")
    elif counts:
        location.append(f"segment {index % min(counts.values()) + 1}")
    return check.error.value.format(
        at=f"at {', '.join(location)}",
        argument=check.argument,
        narrowest=min(counts, key=counts.__getitem__, default=""),
        segment="row" if layout.segment_ids is None else "segment",
        order=repr(layout.order),
    )


def _find_first_resumed(layout: Layout, row: list[int]) -> int:
    """The first index at which an id starts a second run."""
    ids = to_host(_take_row(layout.segment_ids, np.array(row, np.int32)))
    shard_count = layout.placement.count_shards(layout.time_axis)
    order = get_time_order(ids.size, shard_count, zigzag=layout.order == "zigzag")
    ids = ids[order]
    starts = np.flatnonzero((ids != np.pad(ids[:-1], (1, 0))) & (ids > 0))
    return order[np.delete(starts, np.unique(ids[starts], return_index=True)[1])].min()


@jax.jit
@keep_sharding
def _take_row(x: Array, row: Array) -> Array:
    return x[tuple(row)]
