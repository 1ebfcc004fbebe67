"""Puts a collated batch on a mesh."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array
from jax.sharding import Mesh

from tbgae_jax._src.data.zigzag import compiled_reorder, reorder
from tbgae_jax._src.estimators.terminal import EpisodeArguments
from tbgae_jax._src.inputs.arrays import (
    as_exact,
    is_traced,
)
from tbgae_jax._src.layout.layout import (
    PER_EPISODE,
    PER_TOKEN,
    Layout,
)
from tbgae_jax._src.layout.placement import Axes, Order, Placement

_ALWAYS_PER_TOKEN = (*PER_TOKEN, "token_ids", "labels", "token_weights")
_ALWAYS_PER_EPISODE = (*PER_EPISODE, "episode_index", "rollout_index", "group_ids")


def shard_batch(
    batch: Mapping[str, Any],
    *,
    mesh: Mesh,
    batch_axis: Axes = None,
    time_axis: Axes = None,
    order: Order = "contiguous",
) -> tuple[dict[str, Array], Layout]:
    """Puts every array of a batch on a mesh, and returns them with the matching `Layout`.

    With several processes, each passes the same whole batch and copies only its own devices' share.

    Args:
        batch: As from `collate`. Arrays `[B, T, ...]` are per token, and others with B rows are
            split by rows only.
        mesh: A mesh with Auto or Explicit axes.
        batch_axis: The mesh axis, or tuple of them, that splits rows.
        time_axis: The mesh axis, or tuple of them, that splits time.
        order: `"zigzag"` reorders the per-token arrays from time order. With `"positions"` they
            stay in the order that you gave them.

    Example:
        >>> import jax
        >>> import tbgae_jax as tb
        >>> mesh = jax.make_mesh((1,), ("context",), (jax.sharding.AxisType.Auto,))
        >>> batch = tb.collate([[("prompt", [5]), ("generated", [6, 7])]], length=4)
        >>> batch, layout = tb.shard_batch(batch, mesh=mesh, time_axis="context", order="zigzag")
        >>> print(tb.turn_index(layout))
        [[-1  0  0 -1]]
    """
    if mesh is None:
        raise TypeError("mesh is None; expected a mesh. Without one, use tb.Layout.from_batch.")
    options = Placement(mesh, batch_axis, time_axis, order)._asdict()
    layout = Layout.from_batch(batch, **options)
    placement, shape = layout.placement, layout.action_mask.shape
    tables = [name for name in _ALWAYS_PER_EPISODE if batch.get(name) is not None]
    tables = tables or [name for name in EpisodeArguments._fields if batch.get(name) is not None]
    columns = {np.shape(batch[name])[len(shape) - 1 :] for name in tables}

    def place(name: str, x: Any) -> Array:
        x = as_exact(f"batch[{name!r}]", x)
        per_token = _is_per_token(name, x.shape, shape, columns, order)
        if per_token and order == "zigzag":
            shards, axis = placement.count_shards(time_axis), len(shape) - 1
            move = reorder if isinstance(x, np.ndarray) else compiled_reorder
            x = move(x, shards=shards, axis=axis, back=False)
        spec = placement.get_spec(len(shape) if per_token else x.ndim, per_token=per_token)
        return placement.put(x, spec, traced=is_traced(x))

    placed = {name: None if x is None else place(name, x) for name, x in batch.items()}
    return placed, Layout.from_batch(placed, **options)  # type: ignore[return-value]


def _is_per_token(
    name: str, shape: tuple[int, ...], tokens: tuple[int, ...], columns: set[Any], order: Order
) -> bool:
    *rows, length = tokens
    if shape and list(shape[: len(rows)]) != rows:
        raise ValueError(
            f"batch[{name!r}] has shape {shape} but action_mask has shape {tokens}; expected "
            "[B, T, ...] per token, [B, ...] per row, or a scalar."
        )
    width = shape[len(rows) : len(tokens)]
    if width in columns:  # Its name must decide if S = T.
        if name in (*_ALWAYS_PER_EPISODE, *EpisodeArguments._fields):
            return False
        unclear = width == (length,) and name not in _ALWAYS_PER_TOKEN
    else:
        unclear = width in ((length - 1,), (length + 1,))
    others = shape[len(tokens) :]
    has_other_time = length in others or (
        width != (length,) and {length - 1, length + 1} & {*others}
    )
    if order == "zigzag" and has_other_time:
        raise ValueError(
            f"batch[{name!r}] has shape {shape}, where a later axis may be time, T = {length}. "
            "Zigzag order moves only the axis after the rows, so put time there: [B, T, 3], not "
            "[B, 3, T]. Build an attention mask from the reordered positions and segment_ids, or "
            "place this array yourself with tb.to_zigzag."
        )
    if unclear and order == "zigzag":
        raise ValueError(
            f"batch[{name!r}] has shape {shape}, which does not show whether it is per token and "
            f"must be reordered. Give per-token arrays exactly T = {length} entries, and choose "
            "a length other than the number of segments per row."
        )
    return width == (length,)
