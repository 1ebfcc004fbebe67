"""Reductions over turns and episodes, given back per token."""

from __future__ import annotations

from typing import Annotated, Literal, get_args

import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    as_numbers,
    check_choice,
    float_type,
)
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.layout import Layout, as_layout, check_tokens
from tbgae_jax._src.layout.program import run_per_token
from tbgae_jax._src.segments.scan import (
    Recurrence,
    add_flag,
    add_masked,
    forward_fill_values,
    segment_scan,
)

Over = Literal["turn", "episode"]
How = Literal["sum", "mean", "first", "last"]


def pool(
    x: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    over: Over,
    how: How,
    turn_ends: Annotated[ArrayLike, "... T"] | None = None,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> Annotated[Array, "... T"]:
    """Reduces `x` over the generated tokens of each turn or episode, and gives each the result.

    Other positions get 0, and `x` is not read there. It is differentiable in `x`.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.pool([1.0, 3.0, 9.0, 5.0], [1, 1, 0, 1], over="turn", how="mean"))
        [2. 2. 0. 5.]
    """
    check_choice("over", over, get_args(Over))
    check_choice("how", how, get_args(How))
    layout = as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids)
    x = check_tokens(layout, "x", as_numbers("x", x))
    return run_per_token(pool_tokens, layout, x, reads_turns=over == "turn", over=over, how=how)


def pool_tokens(episodes: EpisodeMasks, x: Array, over: Over, how: How) -> Array:
    """`pool`, inside a program. The tokens of one turn or episode get identical results."""
    segments, generated, x = episodes.segments, episodes.generated, x.astype(float_type(x))
    firsts, lasts = episodes.first_tokens, episodes.last_tokens
    if over == "turn":
        firsts, lasts = episodes.turn_starts, episodes.turn_ends | lasts
    if how in ("sum", "mean"):
        x = segment_scan(segments, Recurrence(add_masked, (x, generated), firsts, inclusive=True))
    if how == "mean":
        counts = segment_scan(segments, Recurrence(add_flag, (generated,), firsts, inclusive=True))
        x /= jnp.maximum(counts, 1).astype(x.dtype)
    sources = firsts if how == "first" else lasts
    x = forward_fill_values(segments, x, sources, reverse=how != "first", inclusive=True)
    return jnp.where(episodes.action_mask, x, 0)
