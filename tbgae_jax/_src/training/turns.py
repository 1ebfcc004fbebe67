"""Turns, as `turn_ends` and as indices."""

from __future__ import annotations

from typing import Annotated

import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.inputs.arrays import ArrayLike, as_integers, widen
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.layout import Layout, as_layout, check_tokens
from tbgae_jax._src.layout.program import run_per_token
from tbgae_jax._src.segments.scan import forward_fill_values, segment_cumsum


def find_turn_ends(
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> Annotated[Array, "... T"]:
    """The default `turn_ends`: True at the end of each run of generated tokens in an episode.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.find_turn_ends([0, 1, 1, 0, 1]).astype(int))
        [0 0 1 0 1]
    """
    layout = as_layout(action_mask, segment_ids=segment_ids)
    return run_per_token(_find_run_ends, layout, reads_turns=False)


def _find_run_ends(episodes: EpisodeMasks, _: None) -> Array:
    return episodes.run_ends.unpack()


def turn_ends_from_ids(
    turn_ids: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> Annotated[Array, "... T"]:
    """`turn_ends`, from an integer that is the same for all the generated tokens of a turn.

    Ids off the mask are not read, so a turn may have gaps.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.turn_ends_from_ids([0, 0, 1, -1, 1], [1, 1, 1, 0, 1]).astype(int))
        [0 1 0 0 1]
    """
    layout = as_layout(action_mask, segment_ids=segment_ids)
    turn_ids = check_tokens(layout, "turn_ids", as_integers("turn_ids", turn_ids))
    return run_per_token(_find_id_changes, layout, turn_ids, reads_turns=False)


def _find_id_changes(episodes: EpisodeMasks, turn_ids: Array) -> Array:
    ids = widen(turn_ids)
    next_ids = forward_fill_values(episodes.segments, ids, episodes.generated, reverse=True)
    return episodes.last_tokens.unpack() | (episodes.action_mask & (ids != next_ids))


def turn_index(
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    turn_ends: Annotated[ArrayLike, "... T"] | None = None,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> Annotated[Array, "... T"]:
    """Each generated token's turn in its episode, counted from 0, and −1 elsewhere.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.turn_index([0, 1, 1, 0, 1]))
        [-1  0  0 -1  1]
    """
    layout = as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids)
    return run_per_token(_number_turns, layout, reads_turns=True)


def _number_turns(episodes: EpisodeMasks, _: None) -> Array:
    turn_count = segment_cumsum(episodes.segments, episodes.turn_starts, inclusive=True)
    return jnp.where(episodes.action_mask, turn_count - 1, -1)
