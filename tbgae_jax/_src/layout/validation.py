"""Finds validation errors in the data, in compiled code."""

import functools
import operator
from collections.abc import Collection

import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.inputs.arrays import float_type
from tbgae_jax._src.inputs.masks import non_binary
from tbgae_jax._src.layout.episodes import EpisodeMasks, to_int32
from tbgae_jax._src.layout.errors import Check
from tbgae_jax._src.layout.errors import ValidationError as Error
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.segments.fill import Fill, forward_fill
from tbgae_jax._src.segments.reduce import take_final

type Violations = dict[Check, BitMask | Array]
"""Where each check fails."""


def find_layout_violations(episodes: EpisodeMasks, *, reads_turns: bool) -> Violations:
    """The violations of the layout itself. `turn_ends` is checked only if the call reads it."""
    layout, generated, segments = episodes.layout, episodes.generated, episodes.segments
    result: Violations = {}
    for name in ("action_mask", "valid", *["turn_ends"] * reads_turns):
        if (x := getattr(layout, name)) is not None and x.dtype != bool:
            result[Check(Error.MASK_NOT_BINARY, name)] = non_binary(x)
    if layout.valid is not None:
        result[Check(Error.GENERATED_NOT_VALID, "valid")] = generated & ~episodes.valid
    if reads_turns and layout.turn_ends is not None:
        result[Check(Error.TURN_END_OFF_MASK, "turn_ends")] = episodes.turn_ends & ~generated
    if segments.id_resumes is not None:
        ids, mask = to_int32(layout.segment_ids, -1), layout.action_mask.astype(bool)
        result[Check(Error.NEGATIVE_SEGMENT_ID, "segment_ids")] = mask & (ids < 0)
        result[Check(Error.GENERATED_IN_PADDING, "segment_ids")] = mask & (ids == 0)
        result[Check(Error.SEGMENT_ID_RESUMES, "segment_ids", False)] = segments.id_resumes
        if layout.num_segments is not None:
            result[Check(Error.SEGMENT_ID_WITHOUT_COLUMN, "segment_ids")] = (
                ids > layout.num_segments
            )
    if (falls := segments.position_falls) is not None:
        result[Check(Error.POSITIONS_NOT_RISING, "positions")] = _exclude_padding(episodes, falls)
    for name, x in segments.links.errors.items() if segments.links else ():
        result[Check(Error[name.upper()], "next_segment", False)] = x[..., None, :]
    if layout.truncated is not None:
        truncated = jnp.where(
            segments.ends_chain, layout.truncated, jnp.zeros_like(layout.truncated)
        )
        ends_generated = truncated.astype(bool) & take_final(segments, generated)
        result[Check(Error.MASK_NOT_BINARY, "truncated", False)] = non_binary(truncated)
        result[Check(Error.TRUNCATED_WITHOUT_BOOTSTRAP, "truncated", False)] = ends_generated
    return result


def find_reward_violations(
    episodes: EpisodeMasks, rewards: Array | None, outcome: Array | None
) -> Violations:
    """The rewards that an estimate would lose."""
    result: Violations = {}
    if rewards is not None:
        is_read = episodes.is_real & jnp.isfinite(rewards) & rewards.astype(bool)
        result[Check(Error.REWARD_OFF_MASK, "rewards")] = (
            is_read & ~episodes.layout.action_mask.astype(bool)
        )
    if (links := episodes.segments.links) is not None and outcome is not None and outcome.ndim:
        outcome = outcome[..., 0, :].astype(float_type(outcome))
        is_lost = (outcome != 0) & ~jnp.isnan(outcome) & (outcome != links.take_last_part(outcome))
        is_lost &= ~links.is_last & ~links.errors["next_segment_loops"]
        result[Check(Error.OUTCOME_ON_EARLIER_PART, "outcome", False)] = is_lost[..., None, :]
    return result


def reduce_any(episodes: EpisodeMasks, flags: Collection[BitMask | Array]) -> Array:
    """Whether each chunk has any of `flags`, `[..., C, 1]`. Those per token take one pass."""
    shape, result = (
        episodes.layout.action_mask.shape,
        jnp.zeros_like(episodes.segments.end[..., :1], bool),
    )
    masks = [x for x in flags if isinstance(x, BitMask)]
    arrays = [x for x in flags if not isinstance(x, BitMask)]
    if per_token := [x for x in arrays if x.shape == shape]:
        masks.append(BitMask.pack(functools.reduce(operator.or_, per_token)))
    if masks:
        result |= functools.reduce(operator.or_, masks).any()
    for x in (x for x in arrays if x.shape != shape):
        result |= x.any(-1, keepdims=True) if x.ndim else x
    return result


def _exclude_padding(episodes: EpisodeMasks, falls: BitMask) -> BitMask:
    """`falls`, where neither the position nor the previous one may be padding."""
    layout, valid = episodes.layout, episodes.valid
    if layout.segment_ids is not None or layout.order == "positions":
        return falls
    if layout.valid is None:  # Then only the span is known not to be padding.
        return falls & episodes.span & episodes.has_earlier
    return falls & valid & forward_fill(episodes.segments, Fill(valid, off=True))
