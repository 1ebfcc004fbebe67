"""Per-token rewards: a KL penalty, and rewards that arrived on observations."""

from __future__ import annotations

import functools
import math
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    as_numbers,
    check_choice,
    float_type,
    same_shaped,
)
from tbgae_jax._src.inputs.host import debug_only_results
from tbgae_jax._src.inputs.masks import check_mask, nan_where, on_mask
from tbgae_jax._src.inputs.scalars import (
    FINITE,
    NON_NEGATIVE,
    Scalar,
)
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.layout import Layout, as_layout, check_tokens, get_mask
from tbgae_jax._src.layout.program import run_per_token
from tbgae_jax._src.scan.affine import Affine
from tbgae_jax._src.segments.scan import Recurrence, segment_scan
from tbgae_jax._src.training.bounds import bound_log_ratio, saturate


def move_rewards(
    rewards: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> Annotated[Array, "... T"]:
    """Adds each reward on an observation to the last generated token before it in its episode.

    Off the mask it drops NaN, infinity, and rewards in padding or repeated history. A reward in a
    prompt has no token to go to and stays, for `gae` to refuse.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.move_rewards([0.0, 0.5, 1.0, 2.0, 0.0], [1, 1, 0, 0, 1]))
        [0.  3.5 0.  0.  0. ]
    """
    layout = as_layout(action_mask, segment_ids=segment_ids)
    rewards = check_tokens(layout, "rewards", as_numbers("rewards", rewards))
    return run_per_token(_move_rewards, layout, rewards, reads_turns=False)


def _move_rewards(episodes: EpisodeMasks, rewards: Array) -> Array:
    rewards, generated = rewards.astype(float_type(rewards)), episodes.generated
    is_kept = episodes.action_mask | (episodes.is_real & jnp.isfinite(rewards))
    rewards = jnp.where(is_kept, rewards, 0)
    recurrence = Recurrence(_build_identity, (rewards,), generated, added=rewards, reverse=True)
    moved = segment_scan(episodes.segments, recurrence, mask=generated)
    return jnp.where((generated | episodes.has_earlier).unpack(), moved, rewards)


def _build_identity(like: Array) -> Affine:
    return Affine(jnp.zeros_like(like))


def _k1(log_ratio: Array) -> Array:
    return log_ratio


def _k2(log_ratio: Array) -> Array:
    return log_ratio**2 / 2


def _k3(log_ratio: Array) -> Array:
    log_ratio = bound_log_ratio(log_ratio)
    return jnp.expm1(-log_ratio) + log_ratio


_ESTIMATORS = {"k1": _k1, "k2": _k2, "k3": _k3}


@debug_only_results
def kl_rewards(
    log_probs: Annotated[ArrayLike, "... T"],
    *,
    reference_log_probs: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    beta: Scalar,
    estimator: Literal["k1", "k2", "k3"] = "k1",
    cap: Scalar | Literal["auto"] | None = "auto",
) -> Annotated[Array, "... T"]:
    """A KL penalty as `rewards`: −β·k on generated tokens, and 0 elsewhere.

    With d = log π − log π_ref at the sampled token, k1 = d, k2 = d²/2 and k3 = exp(−d) − 1 + d.
    For k3, d is held within ±20. k is held within ±`cap`, which by default is 10 for k3, as in
    verl, and None for the others. At β = 0 every reward is 0, whatever the log-probabilities.

    Example:
        >>> import tbgae_jax as tb
        >>> own, other = [-1.0, -1.0], [-2.0, -9.0]
        >>> print(tb.kl_rewards(own, reference_log_probs=other, action_mask=[1, 0], beta=0.5))
        [-0.5  0. ]
    """
    check_choice("estimator", estimator, _ESTIMATORS)
    own, reference, mask = same_shaped(
        log_probs=log_probs,
        reference_log_probs=reference_log_probs,
        action_mask=get_mask(action_mask),
    )
    if isinstance(cap, str):
        check_choice("cap", cap, ["auto"])
        cap = 10.0 if estimator == "k3" else None
    beta, cap = (
        FINITE.check("beta", beta),
        NON_NEGATIVE.check("cap", math.inf if cap is None else cap),
    )
    return _penalty(own, reference, check_mask("action_mask", mask), beta, cap, estimator)


@functools.partial(jax.jit, static_argnums=5)
def _penalty(
    own: Array, reference: Array, mask: Array, beta: Array, cap: Array, estimator: str
) -> Array:
    dtype, bad_setting = (
        float_type(own, reference),
        FINITE.excludes(beta) | NON_NEGATIVE.excludes(cap),
    )
    log_ratio = saturate(own.astype(dtype), power=0.35) - saturate(
        reference.astype(dtype), power=0.35
    )
    log_ratio = jnp.where((beta == 0) & ~jnp.isfinite(log_ratio), 0, log_ratio)
    cap = cap.astype(dtype)
    penalty = jnp.clip(_ESTIMATORS[estimator](on_mask(log_ratio, mask)), -cap, cap)
    return jnp.where(mask.astype(bool), nan_where(bad_setting, -beta.astype(dtype) * penalty), 0)
