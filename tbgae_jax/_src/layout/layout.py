"""`Layout`: where a batch's episodes lie."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from tbgae_jax._src.inputs.arrays import (
    MAX_LENGTH,
    ArrayLike,
    as_integers,
    as_numbers,
    check_per_episode,
    check_rows,
    check_same_shape,
)
from tbgae_jax._src.layout.explicit import keep_sharding
from tbgae_jax._src.layout.placement import Axes, Order, Placement, validate_placement
from tbgae_jax._src.scan.axis import scatter, take

PER_TOKEN = ("action_mask", "turn_ends", "segment_ids", "positions", "valid")
PARTS = ("episode_ids", "part_index", "part_count")
LINKS = ("next_segment", *PARTS)
PER_EPISODE = ("truncated", *LINKS)
FIELDS = PER_TOKEN + PER_EPISODE
_STATIC = ("num_segments", *Placement._fields)
_INTEGERS = ("segment_ids", "positions", *LINKS)

NEEDS_TURN_ENDS = (
    "An episode in several parts needs turn_ends, since a turn may go on in the next part. If none "
    "does, pass turn_ends=tb.find_turn_ends(action_mask), with segment_ids if rows are packed."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Where the episodes of a batch lie: packed, in parts, truncated and sharded, in any mix.

    Pass it in place of `action_mask`. Results are then those of the same episodes laid out whole,
    one per row, in the order and sharding of the input. It is a frozen dataclass and a pytree, and
    the last five fields are static.

    Args:
        action_mask: 1 on generated tokens.
        turn_ends: 1 on each turn's last generated token.
        segment_ids: For packed rows. A segment is an episode, or one part of an episode. Each is
            one contiguous run with an id from 1, and 0 is padding.
        positions: Each token's position, as given to the model. It must rise within a segment,
            which shows whether the data is in the stated `order`.
        truncated: 1 if the episode was cut off. Its bootstrap value is read from `values`: at its
            last position that is not padding, or under the all-token clock right after its last
            generated token.
        episode_ids: For episodes in parts, a number that all the parts of an episode share.
        part_index: Each segment's index among those parts, from 0.
        part_count: Their number. These three link the parts in any order of the rows.
        next_segment: Links made by hand: the flat index `b * S + s - 1` of the segment that
            continues this one, or −1. Without `segment_ids` it is `[B]` and names a row. If
            the three part fields are given too, it must agree with them.
        valid: 0 on padding, and on history that a part repeats. A bootstrap position is valid.
        num_segments: S, the highest segment id. It defaults to the size of any per-episode array
            in the layout or the call. Without one, results are the same and may be slower.
        mesh: A mesh with Auto or Explicit axes.
        batch_axis: The mesh axis, or tuple of them, that splits the first array axis.
        time_axis: The mesh axis, or tuple of them, that splits time.
        order: `"zigzag"` is the order of `to_zigzag`. `"positions"` is any order within a row,
            recovered from `segment_ids` and `positions`, and moves tokens between devices.

    Example:
        >>> import tbgae_jax as tb
        >>> layout = tb.Layout([[1, 0], [0, 1]], turn_ends=[[1, 0], [0, 1]], next_segment=[1, -1])
        >>> print(tb.turn_index(layout))
        [[ 0 -1]
         [-1  1]]
    """

    action_mask: Annotated[Any, "... T"]
    _: dataclasses.KW_ONLY
    turn_ends: Annotated[Any, "... T"] = None
    segment_ids: Annotated[Any, "... T"] = None
    positions: Annotated[Any, "... T"] = None
    truncated: Annotated[Any, "... S"] = None
    episode_ids: Annotated[Any, "B S"] = None
    part_index: Annotated[Any, "B S"] = None
    part_count: Annotated[Any, "B S"] = None
    next_segment: Annotated[Any, "B S"] = None
    valid: Annotated[Any, "... T"] = None
    num_segments: int | None = None
    mesh: Mesh | AbstractMesh | None = None
    batch_axis: Axes = None
    time_axis: Axes = None
    order: Order = "contiguous"

    def __post_init__(self) -> None:
        mask = check_rows("action_mask", as_numbers("action_mask", self.action_mask))
        fields = validate_placement(self.placement, mask.shape)._asdict() | {"action_mask": mask}
        for name in FIELDS[1:]:
            if (x := getattr(self, name)) is not None:
                fields[name] = x = (as_integers if name in _INTEGERS else as_numbers)(name, x)
                if name in PER_TOKEN:
                    check_same_shape(name, x, "action_mask", mask.shape)
        if 0 < len(given := [name for name in PARTS if name in fields]) < len(PARTS):
            raise ValueError(f"Got only {' and '.join(given)}; expected {', '.join(PARTS)}.")
        if self.num_segments is not None:
            fields["num_segments"] = _validate_num_segments(self.num_segments)
        vars(self).update(fields)
        _validate_fields_agree(self)

    @classmethod
    def from_batch(
        cls,
        batch: Mapping[str, Any],
        *,
        mesh: Mesh | AbstractMesh | None = None,
        batch_axis: Axes = None,
        time_axis: Axes = None,
        order: Order = "contiguous",
    ) -> Layout:
        """The layout of a batch from `collate`, or of any dict with keys named as the fields.

        `num_segments` is the number of columns of the per-episode fields, or of `episode_index`.
        """
        if "action_mask" not in batch:
            raise ValueError(f"batch has the keys {list(batch)}; expected action_mask among them.")
        fields = {name: batch[name] for name in FIELDS if name in batch}
        layout = cls(**fields, mesh=mesh, batch_axis=batch_axis, time_axis=time_axis, order=order)
        if all(
            batch.get(x) is not None for x in ("next_segment_as_collated", "truncated", "valid")
        ):
            layout = replace_unchecked(layout, valid=_mark_bootstraps(layout))
        rows = layout.action_mask.shape[:-1]
        for name in () if layout.segment_ids is None else (*PER_EPISODE, "episode_index"):
            if (shape := np.shape(batch.get(name, 0))) and shape[:-1] == rows and shape[-1]:
                return replace_unchecked(layout, num_segments=shape[-1])
        return layout

    @property
    def placement(self) -> Placement:
        """:meta private:"""
        return Placement(self.mesh, self.batch_axis, self.time_axis, self.order)

    @property
    def has_links(self) -> bool:
        """:meta private:"""
        return self.next_segment is not None or self.part_count is not None


def replace_unchecked(layout: Layout | None, **changes: Any) -> Layout:
    """`dataclasses.replace` without the validation, which would reject JAX's placeholders."""
    copy = object.__new__(Layout)
    vars(copy).update({} if layout is None else vars(layout), **changes)
    return copy


@jax.jit
@keep_sharding
def _mark_bootstraps(layout: Layout) -> Array:
    """`valid` for a batch that version 0.3 saved, which has 0 at each bootstrap position."""
    columns, positions = layout.segment_ids - 1, layout.positions
    ends = scatter(jnp.zeros_like(layout.truncated, positions.dtype), columns, positions, "max")
    is_marked = layout.truncated.astype(bool)
    if layout.part_count is not None:
        is_marked &= layout.part_index == layout.part_count - 1
    is_end = take(jnp.where(is_marked, ends, -1), columns) == positions
    return layout.valid.astype(bool) | (is_end & (columns >= 0))


def _flatten(layout: Layout) -> tuple[list[Any], tuple[Any, ...]]:
    arrays = [(jax.tree_util.GetAttrKey(name), getattr(layout, name)) for name in FIELDS]
    return arrays, tuple(getattr(layout, name) for name in _STATIC)


def _unflatten(static: tuple[Any, ...], arrays: Iterable[Any]) -> Layout:
    return replace_unchecked(None, **dict(zip(FIELDS + _STATIC, (*arrays, *static), strict=True)))


jax.tree_util.register_pytree_with_keys(Layout, _flatten, _unflatten)


def as_layout(action_mask: Layout | ArrayLike, **fields: Any) -> Layout:
    """The layout that a call describes, by a `Layout` or by array keywords."""
    given = {name: x for name, x in fields.items() if x is not None}
    if not isinstance(action_mask, Layout):
        return Layout(action_mask, **given)
    if given:
        raise ValueError(
            f"Got {' and '.join(given)} beside a Layout; expected each field in one place. Put "
            "it in the layout, and leave out the keyword."
        )
    return action_mask


def resolve_layout(
    name: str, x: Array, layout: Layout | None, segment_ids: Any, *, everywhere: bool = False
) -> Layout:
    """The layout for a function that takes `layout=` beside its own per-token array `x`.

    Without one, `x` serves as the mask, or with `everywhere`, all that is not padding does.
    """
    if layout is not None:
        if not isinstance(layout, Layout):
            raise TypeError(f"layout is a {type(layout).__name__}; expected a tb.Layout.")
        check_tokens(layout, name, x)
        return as_layout(layout, segment_ids=segment_ids)
    check_rows(name, x)
    if segment_ids is not None:
        segment_ids = as_integers("segment_ids", segment_ids)
        check_same_shape("segment_ids", segment_ids, name, x.shape)
    if everywhere:
        x = jnp.ones_like(x, bool) if segment_ids is None else segment_ids > 0
    return Layout(x, segment_ids=segment_ids)


def get_mask(mask: Any) -> Any:
    """For a function that reads each token alone, a `Layout` stands for its action mask."""
    return mask.action_mask if isinstance(mask, Layout) else mask


def check_tokens(layout: Layout, name: str, x: Array) -> Array:
    """Raises unless `x` has the shape of the layout's mask."""
    return check_same_shape(name, x, "action_mask", layout.action_mask.shape)


def check_episodes(layout: Layout, name: str, x: Array) -> Array:
    """Raises unless `x` has an entry for each of the layout's segments."""
    packed = layout.segment_ids is not None
    check_per_episode(name, x, layout.action_mask.shape[:-1], packed=packed)
    if packed and not x.shape[-1] and layout.action_mask.size:
        raise ValueError(
            f"{name} has shape {x.shape}; expected a column for each episode of a row."
        )
    for other in ("next_segment", "part_count") if packed else ():
        if (links := getattr(layout, other)) is not None and x.shape != links.shape:
            raise ValueError(
                f"{name} has shape {x.shape} but {other} has shape {links.shape}; expected the "
                "same [B, S] for both, since the index of a linked segment depends on S."
            )
    return x


def validate_turns(layout: Layout) -> None:
    """Raises if the layout's turns cannot be derived from its mask."""
    if layout.has_links and layout.turn_ends is None and layout.valid is None:
        raise ValueError(NEEDS_TURN_ENDS)


def _validate_num_segments(count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer):
        raise TypeError(f"num_segments is {count!r}; expected an integer, static under jit.")
    if not 1 <= count <= MAX_LENGTH:
        raise ValueError(f"num_segments is {count:,}; expected 1 to {MAX_LENGTH:,}.")
    return int(count)


def _validate_fields_agree(layout: Layout) -> None:
    shape, packed = layout.action_mask.shape, layout.segment_ids is not None
    if layout.order == "positions" and layout.positions is None:
        raise ValueError("order is 'positions' but positions is None; pass the model's positions.")
    if layout.truncated is not None and not packed:
        raise ValueError(
            "Got truncated without segment_ids, which say where each episode's last position "
            "is. Pass 1 on an episode's tokens and 0 on padding."
        )
    for name in reversed(PER_EPISODE):
        if (x := getattr(layout, name)) is None:
            continue
        if name != "truncated" and (len(shape) != 2 or x.shape[:1] != shape[:1]):
            raise ValueError(
                f"action_mask has shape {shape} and {name} {x.shape}; expected [B, T] and [B], or "
                "[B, S] with segment_ids."
            )
        check_episodes(layout, name, x)
        if packed and layout.has_links and (layout.num_segments or x.shape[-1]) < x.shape[-1]:
            raise ValueError(
                f"num_segments is {layout.num_segments} but {name} has shape {x.shape}; expected "
                "its S, since the index of a linked segment depends on S."
            )
