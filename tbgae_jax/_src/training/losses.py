"""PPO's losses, per token."""

from __future__ import annotations

import math
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    float_type,
    same_shaped,
)
from tbgae_jax._src.inputs.host import debug_only_results
from tbgae_jax._src.inputs.masks import check_mask, nan_where, on_mask
from tbgae_jax._src.inputs.scalars import (
    ABOVE_ONE,
    NON_NEGATIVE,
    Scalar,
)
from tbgae_jax._src.layout.layout import Layout, get_mask
from tbgae_jax._src.training.bounds import bound_log_ratio, saturate


@debug_only_results
def policy_loss(
    log_probs: Annotated[ArrayLike, "... T"],
    *,
    old_log_probs: Annotated[ArrayLike, "... T"],
    advantages: Annotated[ArrayLike, "... T"],
    mask: Annotated[ArrayLike, "... T"] | Layout,
    clip_low: Scalar = 0.2,
    clip_high: Scalar = 0.2,
    dual_clip: Scalar | None = None,
) -> Annotated[Array, "... T"]:
    """−min(ρ·A, clip(ρ, 1 − clip_low, 1 + clip_high)·A) on the mask, and 0 off it.

    ρ = exp(log_probs − old_log_probs), with the exponent held within ±20. With `dual_clip` = c,
    which must be above 1, the loss for A < 0 is at most −c·A. Only `log_probs` takes a gradient.

    Example:
        >>> import tbgae_jax as tb
        >>> losses = tb.policy_loss(
        ...     [0.0, 0.0], old_log_probs=[-9.0, 0.0], advantages=[1, 1], mask=[1, 0], clip_high=1.0
        ... )
        >>> print(losses.round(3))
        [-2.  0.]
    """
    *numbers, mask = same_shaped(
        log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages, mask=get_mask(mask)
    )
    return _policy_loss(
        numbers,
        check_mask("mask", mask),
        low=NON_NEGATIVE.check("clip_low", clip_low),
        high=NON_NEGATIVE.check("clip_high", clip_high),
        dual=ABOVE_ONE.check("dual_clip", math.inf if dual_clip is None else dual_clip),
    )


@jax.jit
def _policy_loss(numbers: list[Array], mask: Array, low: Array, high: Array, dual: Array) -> Array:
    new, old, advantages = _masked(numbers, mask)
    bad_setting = (
        NON_NEGATIVE.excludes(low) | NON_NEGATIVE.excludes(high) | ABOVE_ONE.excludes(dual)
    )
    low, high, dual = (x.astype(new.dtype) for x in (low, high, dual))
    lowest = jnp.where(advantages < 0, jnp.log1p(-jnp.minimum(low, 1)), -jnp.inf)
    highest = jnp.where(advantages < 0, jnp.log(dual), jnp.log1p(high))
    log_ratio = bound_log_ratio(new - old)
    # Not `jnp.clip`, which halves the gradient at a ratio of exactly 1 when a clip is 0.
    log_ratio = jnp.where(log_ratio > highest, highest, log_ratio)
    log_ratio = jnp.where(log_ratio < lowest, lowest, log_ratio)
    losses = -saturate(advantages, power=0.7) * jnp.exp(log_ratio)
    return jnp.where(mask.astype(bool), nan_where(bad_setting, losses), 0)


@debug_only_results
def value_loss(
    values: Annotated[ArrayLike, "... T"],
    *,
    old_values: Annotated[ArrayLike, "... T"] | None = None,
    targets: Annotated[ArrayLike, "... T"],
    mask: Annotated[ArrayLike, "... T"] | Layout,
    clip: Scalar | None = 0.2,
) -> Annotated[Array, "... T"]:
    """½·max((V − U)², (V′ − U)²) on the mask, and 0 off it.

    V′ is V held within `clip` of `old_values`. `clip=None` turns that off, and needs no
    `old_values`. Only `values` takes a gradient. A `Layout` stands for its action mask, so under
    the all-token clock give it the `critic_mask`.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.value_loss([3.0], old_values=[0.0], targets=[3.0], mask=[1], clip=1.0))
        [2.]
    """
    if old_values is None and clip is not None:
        raise TypeError("Got no old_values, which the clip needs. Pass them, or clip=None.")
    old_values, limit = (values, math.inf) if clip is None else (old_values, clip)
    *numbers, mask = same_shaped(
        values=values, old_values=old_values, targets=targets, mask=get_mask(mask)
    )
    return _value_loss(numbers, check_mask("mask", mask), NON_NEGATIVE.check("clip", limit))


@jax.jit
def _value_loss(numbers: list[Array], mask: Array, clip: Array) -> Array:
    new, old, targets = (saturate(x, power=0.45) for x in _masked(numbers, mask))
    clip = clip.astype(new.dtype)
    free, held = (new - targets) ** 2, (jnp.clip(new, old - clip, old + clip) - targets) ** 2
    losses = jnp.where(free >= held, free, held) / 2
    return jnp.where(mask.astype(bool), nan_where(NON_NEGATIVE.excludes(clip), losses), 0)


def _masked(numbers: list[Array], mask: Array) -> list[Array]:
    """Zero off the mask before any arithmetic. Only the first array keeps its gradient."""
    dtype = float_type(*numbers)
    first, *rest = (on_mask(x.astype(dtype), mask) for x in numbers)
    return [first, *lax.stop_gradient(rest)]
