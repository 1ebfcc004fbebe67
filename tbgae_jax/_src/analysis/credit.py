"""How much of the terminal residual reaches each token."""

from __future__ import annotations

from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.estimators.clocks import Clock, ClockMasks
from tbgae_jax._src.estimators.settings import (
    LengthAdaptive,
    Settings,
    check_settings,
)
from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
)
from tbgae_jax._src.inputs.masks import nan_where
from tbgae_jax._src.inputs.scalars import (
    Rate,
    Scalar,
)
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.layout import Layout, as_layout
from tbgae_jax._src.layout.program import Output, Program, mark_violations
from tbgae_jax._src.layout.validation import find_layout_violations
from tbgae_jax._src.scan.affine import Affine
from tbgae_jax._src.segments.reduce import segment_sum, select_chain_ends
from tbgae_jax._src.segments.scan import Recurrence, segment_cumsum, segment_scan


class Credit(NamedTuple):
    """A product of factors γλ, with the factors that are exactly 0 kept apart.

    Their logarithm would make the gradient NaN, where it is finite.

    Attributes:
        log: The sum of the other factors' logarithms.
        zeros: How many factors are 0.
        zero_factor: Where there is just one, that factor: 0, but with its gradient.
    """

    log: Array
    zeros: Array
    zero_factor: Array

    def weight(self) -> Array:
        """The product."""
        rest = jnp.where(self.zeros == 0, 1, jnp.where(self.zeros == 1, self.zero_factor, 0))
        return jnp.exp(self.log) * rest

    def log_weight(self) -> Array:
        """Its logarithm, which does not underflow."""
        return jnp.where(self.zeros > 0, -jnp.inf, self.log)


def terminal_weights(
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    clock: Clock,
    gamma: Scalar | Annotated[ArrayLike, "... T"],
    lambda_: Scalar | Annotated[ArrayLike, "... T"] | LengthAdaptive,
    turn_ends: Annotated[ArrayLike, "... T"] | None = None,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
    log: bool = False,
) -> Annotated[Array, "... T"]:
    """The weight of the terminal residual in each generated token's advantage, and 0 elsewhere.

    It is (γλ)ⁿ, where n is the number of transitions that decay between the token and its
    episode's last. The arguments are those of `gae`. `log=True` gives the natural logarithm, −∞
    off the mask, which does not underflow on long episodes as the weight does.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.terminal_weights([1, 1, 0, 1], clock="turn", gamma=1.0, lambda_=0.5))
        [0.5 0.5 0.  1. ]
    """
    layout = as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids)
    settings = check_settings(clock, gamma, lambda_, layout.action_mask.shape)
    settings.clock.check_transitions(layout)
    return Program(_compute_weights, (("log", bool(log)),)).run(Batch(layout, settings))


def _compute_weights(episodes: EpisodeMasks, batch: Batch, *, log: bool) -> Output:
    settings = batch.per_token
    masks = settings.clock.get_masks(episodes)
    credit = compute_credit(episodes, masks, settings)
    weights = credit.log_weight() if log else credit.weight()
    weights = nan_where(settings.has_invalid_scalar(), weights)
    weights = jnp.where(episodes.action_mask, weights, -jnp.inf if log else 0)
    violations = find_layout_violations(episodes, reads_turns=settings.clock.reads_turns)
    return mark_violations(episodes, weights, violations | settings.find_violations(masks))


def compute_credit(episodes: EpisodeMasks, masks: ClockMasks, settings: Settings) -> Credit:
    """The terminal weight at each node."""
    dtype, segments = jnp.result_type(float), episodes.segments
    rates = settings.gamma.astype(dtype), settings.get_lambda(episodes, masks, dtype)
    if not settings.is_per_position:
        return compute_power(*rates, segment_cumsum(segments, masks.decays_into, reverse=True))
    decays = (masks.decays_out_of & ~episodes.last_tokens).unpack()
    gamma, lambda_ = (
        Rate(jnp.where(decays, x.value, 1), jnp.where(decays, x.complement, 0)) for x in rates
    )
    return Credit._make(
        segment_scan(segments, Recurrence(Affine, (x,), reverse=True, inclusive=True))
        for x in compute_power(gamma, lambda_, decays.astype(jnp.int32))
    )


def compute_first_credit(
    episodes: EpisodeMasks, masks: ClockMasks, settings: Settings
) -> tuple[Credit, Array]:
    """The terminal weight at each episode's first node, and flags for the entries that hold one."""
    if settings.is_per_position:
        return compute_credit(episodes, masks, settings), episodes.first_tokens.unpack()
    dtype, step_counts = jnp.result_type(float), segment_sum(episodes.segments, masks.decays_into)
    rates = settings.gamma.astype(dtype), settings.adapt_lambda(step_counts, dtype)
    credit = compute_power(*rates, jnp.maximum(step_counts - 1, 0))
    return credit, select_chain_ends(episodes.segments, step_counts) > 0


def compute_power(gamma: Rate, lambda_: Rate, exponent: Array) -> Credit:
    """γλ to the power `exponent`."""
    is_zero = (gamma.value == 0) | (lambda_.value == 0)
    return Credit(
        log=exponent.astype(gamma.value.dtype) * jnp.where(is_zero, 0, _log(gamma) + _log(lambda_)),
        zeros=jnp.where(is_zero, exponent, 0),
        zero_factor=jnp.where(is_zero, gamma.value * lambda_.value, 0),
    )


def _log(rate: Rate) -> Array:
    """log(rate), from whichever of its two numbers holds more digits, and 0 for a rate of 0."""
    small = rate.value < 0.5
    direct = jnp.log(jnp.where(small & (rate.value > 0), rate.value, 1))
    return direct + jnp.log1p(-jnp.where(small, 0, rate.complement))
