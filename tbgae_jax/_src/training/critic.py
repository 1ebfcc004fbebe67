"""Where the critic is read: pre-token values and its mask."""

from __future__ import annotations

from typing import Annotated

import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.estimators.clocks import Clock, ClockRule, check_clock
from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    as_exact,
    widen,
)
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.layout import Layout, as_layout, resolve_layout
from tbgae_jax._src.layout.program import run_per_token
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.segments.fill import Fill, forward_fill
from tbgae_jax._src.segments.reduce import shift_segments
from tbgae_jax._src.segments.scan import forward_fill_values


def shift_values(
    outputs: Annotated[ArrayLike, "... T"],
    layout: Layout | None = None,
    *,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> Annotated[Array, "... T"]:
    """Pre-token values, from a value head whose output at a position has seen that token.

    Each position gets the output of the one before it, and never that of padding. An episode's
    first position has none and gets 0, so episodes should open with a prompt. A batch from
    `collate(labels=True)` needs no shift.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.shift_values([1.0, 2.0, 3.0, 4.0], segment_ids=[1, 1, 2, 2]))
        [0. 1. 0. 3.]
    """
    outputs = as_exact("outputs", outputs)
    if outputs.ndim > 1 and outputs.shape[-1] == 1 < outputs.shape[-2]:
        raise ValueError(
            f"outputs has shape {outputs.shape}, which would mean rows of one token; expected "
            "[..., T]. Drop the last axis that a value head leaves: outputs[..., 0]."
        )
    layout = resolve_layout("outputs", outputs, layout, segment_ids, everywhere=True)
    return run_per_token(_shift_outputs, layout, outputs, reads_turns=False)


def _shift_outputs(episodes: EpisodeMasks, outputs: Array) -> Array:
    segments, is_real, zero = episodes.segments, episodes.is_real, jnp.zeros((), outputs.dtype)
    previous = shift_segments(segments, outputs)
    if segments.links is None and episodes.layout.valid is None:
        return jnp.where(is_real, previous, zero)
    real, follows_real = BitMask.pack(is_real), shift_segments(segments, is_real)
    if segments.links is not None:  # A later part opens with history, up to a valid position.
        ids = episodes.layout.segment_ids
        has_previous = shift_segments(segments, jnp.ones_like(is_real) if ids is None else ids > 0)
        history = forward_fill(segments, Fill(real)) & ~BitMask.pack(has_previous) & ~real
        follows_real |= forward_fill(segments, Fill(history, off=real)).unpack() & has_previous
    # A real position that follows padding, or opens a part, reads the last real position.
    earlier = forward_fill_values(segments, widen(outputs), real).astype(outputs.dtype)
    return jnp.where(follows_real, previous, jnp.where(is_real, earlier, zero))


def critic_mask(
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    clock: Clock,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> Annotated[Array, "... T"]:
    """The clock's nodes: where `gae` reads the critic and gives it targets.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.critic_mask([0, 1, 0, 1, 0], clock="all_token").astype(int))
        [0 1 1 1 0]
    """
    rule, layout = check_clock(clock), as_layout(action_mask, segment_ids=segment_ids)
    rule.check_nodes(layout)
    return run_per_token(_find_nodes, layout, reads_turns=False, clock=rule)


def _find_nodes(episodes: EpisodeMasks, _: None, *, clock: ClockRule) -> Array:
    return clock.get_masks(episodes).nodes.unpack()
