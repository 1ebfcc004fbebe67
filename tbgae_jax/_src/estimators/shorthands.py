"""`gae` with the fields of a layout as keywords."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Annotated, Any

from jax.sharding import AbstractMesh, Mesh

from tbgae_jax._src.estimators.arguments import prepare_estimate
from tbgae_jax._src.estimators.clocks import check_clock
from tbgae_jax._src.estimators.gae import add_gae_keywords, gae
from tbgae_jax._src.estimators.recursion import Estimate
from tbgae_jax._src.inputs.arrays import ArrayLike, as_integers, check_choice
from tbgae_jax._src.layout.errors import rename_argument
from tbgae_jax._src.layout.layout import NEEDS_TURN_ENDS, Layout, as_layout, replace_unchecked
from tbgae_jax._src.layout.placement import Axes, Order, Placement


@add_gae_keywords()
def sharded_gae(
    values: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    mesh: Mesh | AbstractMesh,
    batch_axis: Axes = None,
    time_axis: Axes = None,
    order: Order = "contiguous",
    **keywords: Any,
) -> Estimate:
    """`gae` on global arrays over a mesh. Shards of a row exchange a few numbers, not tokens.

    It is shorthand for `gae` with a `Layout` that has this `mesh`, `batch_axis`, `time_axis` and
    `order`. Results are sharded in the same way. The mesh must divide the rows and the positions.
    """
    placement = Placement(mesh, batch_axis, time_axis, order)._asdict()
    return gae(values, _merge_layout(action_mask, keywords, **placement), **keywords)


@add_gae_keywords()
def gae_on_shard(
    values: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    axis_name: Hashable,
    order: Order = "contiguous",
    **keywords: Any,
) -> Estimate:
    """`gae` inside `shard_map` or `pmap`, with time split over `axis_name`.

    Per-token arguments are this shard's part of each row, and per-episode arguments are the
    same on every shard. With `order="zigzag"` the part is two chunks, as `to_zigzag` lays them
    out. Invalid data makes its row NaN on every shard.
    """
    check_choice("order", order, ("contiguous", "zigzag"))
    program, batch = prepare_estimate(values, action_mask, **keywords)
    if batch.layout.mesh is not None:
        raise ValueError("Got a Layout with a mesh; expected one of this shard alone. Use tb.gae.")
    if order == "zigzag" and (length := batch.layout.action_mask.shape[-1]) % 2:
        raise ValueError(
            f"values has {length} positions on a shard; order='zigzag' needs two chunks of one "
            "length. Pad the rows to a multiple of twice the shards."
        )
    order = order if order == "zigzag" else batch.layout.order
    layout = replace_unchecked(batch.layout, time_axis=axis_name, order=order)
    return program.run(batch._replace(layout=layout))


@add_gae_keywords("segment_ids")
def chained_gae(
    values: Annotated[ArrayLike, "B T"],
    action_mask: Annotated[ArrayLike, "B T"] | Layout,
    *,
    next_row: Annotated[ArrayLike, "B"],
    valid: Annotated[ArrayLike, "B T"] | None = None,
    **keywords: Any,
) -> Estimate:
    """`gae` for episodes that span the rows of a `[B, T]` batch, in any order.

    It is shorthand for `gae` with a `Layout` whose `next_segment` is `next_row`. Per-episode
    arguments are read at each episode's last row, and the turn clock requires `turn_ends`.

    Args:
        next_row: The row that continues each row, or −1 at an episode's last row.
        valid: 0 on padding and on history that a row repeats, where `action_mask` must be 0 too.
            The all-token clock requires it.

    Example:
        >>> import tbgae_jax as tb
        >>> result = tb.chained_gae(
        ...     [[0.0, 0.0], [0.0, 0.0]], [[0, 1], [1, 1]], next_row=[-1, 0],
        ...     clock="skip_observation", gamma=0.5, lambda_=1.0, outcome=[1.0, 0.0])
        >>> print(result.advantages)
        [[0.   1.  ]
         [0.25 0.5 ]]
    """
    with rename_argument("next_segment", "next_row"):
        layout = _merge_layout(
            action_mask, keywords, next_segment=as_integers("next_row", next_row), valid=valid
        )
        if check_clock(keywords["clock"]).reads_turns and layout.turn_ends is None:
            raise ValueError(NEEDS_TURN_ENDS)
        return gae(values, layout, **keywords)


def _merge_layout(action_mask: Any, keywords: dict[str, Any], **fields: Any) -> Layout:
    """The call's layout with `fields` added. It removes the layout's fields from `keywords`."""
    arrays = {name: keywords.pop(name, None) for name in ("turn_ends", "segment_ids")}
    layout = as_layout(action_mask, **arrays)
    changes = {name: x for name, x in fields.items() if not _is_default(name, x)}
    for name, x in changes.items():
        existing = getattr(layout, name)
        if not _is_default(name, existing) and (name not in Placement._fields or existing != x):
            raise ValueError(f"Got {name} beside a Layout that has another; expected it once.")
    return dataclasses.replace(layout, **changes)


def _is_default(name: str, x: Any) -> bool:
    return x is None or (name == "order" and x == "contiguous")
