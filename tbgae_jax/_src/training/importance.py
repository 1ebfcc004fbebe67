"""Importance weights for rollouts from a stale or different sampler."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, NamedTuple, get_args

import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    as_numbers,
    check_choice,
    float_type,
    is_traced,
)
from tbgae_jax._src.inputs.masks import nan_where
from tbgae_jax._src.inputs.scalars import (
    NON_NEGATIVE,
    POSITIVE,
    Scalar,
)
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.layout import Layout, as_layout, check_tokens
from tbgae_jax._src.layout.program import run_per_token
from tbgae_jax._src.training.bounds import bound_log_ratio, saturate
from tbgae_jax._src.training.pool import pool_tokens

Over = Literal["token", "turn", "episode"]


class _Inputs(NamedTuple):
    log_probs: Array
    sampler_log_probs: Array
    cap: Array
    keep: tuple[Array, Array] | None


def importance_weights(
    log_probs: Annotated[ArrayLike, "... T"],
    *,
    sampler_log_probs: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    over: Over = "token",
    cap: Scalar | None = 2.0,
    keep: tuple[Scalar, Scalar] | None = None,
    turn_ends: Annotated[ArrayLike, "... T"] | None = None,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> Annotated[Array, "... T"]:
    """min(w, `cap`) on generated tokens, where w = π / π_sampler, and 0 elsewhere.

    The weights are always finite and take no gradient. Multiply per-token losses by them.

    Args:
        log_probs: The learner's log-probabilities of the sampled tokens.
        sampler_log_probs: The sampler's.
        action_mask: 1 on generated tokens, or a `Layout`.
        over: The log-ratio is summed over each `"token"`, `"turn"` or `"episode"`, then held
            within ±20. Where the sum is NaN the weight is 0.
        cap: The largest weight. None or `math.inf` turns the cap off.
        keep: `(low, high)`. The weight is 0 where w is outside this open interval.
        turn_ends: As for `gae`.
        segment_ids: As for `gae`.

    Example:
        >>> import tbgae_jax as tb
        >>> own, sampler = [-1.0, -1.0, -1.0], [-1.0, -9.0, -1.0]
        >>> print(tb.importance_weights(own, sampler_log_probs=sampler, action_mask=[1, 1, 0]))
        [1. 2. 0.]
    """
    check_choice("over", over, get_args(Over))
    layout = as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids)
    inputs = _Inputs(
        check_tokens(layout, "log_probs", as_numbers("log_probs", log_probs)),
        check_tokens(
            layout, "sampler_log_probs", as_numbers("sampler_log_probs", sampler_log_probs)
        ),
        cap=POSITIVE.check("cap", math.inf if cap is None else cap),
        keep=None if keep is None else _check_interval(keep),
    )
    return run_per_token(_compute_weights, layout, inputs, reads_turns=over == "turn", over=over)


def _check_interval(keep: Any) -> tuple[Array, Array]:
    if not hasattr(keep, "__len__") or getattr(keep, "ndim", 1) != 1 or len(keep) != 2:
        raise ValueError(f"keep is {keep!r}; expected a pair of ratios, (low, high).")
    low, high = (NON_NEGATIVE.check("An end of keep", x) for x in keep)
    if not is_traced((low, high)) and low >= high:
        raise ValueError(f"keep is {keep!r}; expected (low, high) with low below high.")
    return low, high


def _compute_weights(episodes: EpisodeMasks, inputs: _Inputs, *, over: Over) -> Array:
    own, sampler, cap, keep = lax.stop_gradient(inputs)
    dtype = float_type(own, sampler)
    log_ratio = saturate(own.astype(dtype), power=0.7) - saturate(sampler.astype(dtype), power=0.7)
    if over != "token":
        log_ratio = pool_tokens(episodes, log_ratio, over, "sum")
    ratio, bad_setting = jnp.exp(bound_log_ratio(log_ratio)), POSITIVE.excludes(cap)
    kept = ~jnp.isnan(ratio)
    if keep is not None:
        low, high = (x.astype(dtype) for x in keep)
        kept, bad_setting = (
            (low < ratio) & (ratio < high),
            bad_setting | ~((low >= 0) & (low < high)),
        )
    weights = nan_where(bad_setting, jnp.where(kept, jnp.minimum(ratio, cap.astype(dtype)), 0))
    return jnp.where(episodes.action_mask, weights, 0)
