"""Bias and variance of the first turn's advantages, in closed form, on a model process."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from tbgae_jax._src.analysis.hop_counts import HopCounts, count_hops
from tbgae_jax._src.estimators.clocks import Clock, check_clock
from tbgae_jax._src.inputs.arrays import ArrayLike
from tbgae_jax._src.inputs.scalars import FINITE, check_scalar_rate
from tbgae_jax._src.layout.layout import Layout, as_layout


class BiasVariance(NamedTuple):
    """Means over each episode's first turn and then over episodes, with an entry for each λ."""

    bias: np.ndarray
    variance: np.ndarray


def bias_variance(
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    clock: Clock,
    gamma: float,
    lambdas: Sequence[float],
    critic_share: float = 0.5,
    critic_noise: float = 0.2,
    turn_ends: Annotated[ArrayLike, "... T"] | None = None,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> BiasVariance:
    """The bias and variance of first-turn advantages, for episodes shaped like this batch's.

    The model: each of an episode's N generated tokens is a fair coin that adds a[j] = ±1/√N to
    the outcome. So the true advantage is a[j], and the true value V[j] is the sum of those before
    it. The critic gives `critic_share`·V, plus independent noise with the standard deviation
    `critic_noise`. Every episode terminates at its last generated token.

    The estimate is then A[j] = (1 − bias)·a[j] + noise with that variance. The bias is the share
    of the undiscounted advantage that goes missing, so γ < 1 adds to it. It runs on the host.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.bias_variance([1, 0, 1], clock="turn", gamma=1.0, lambdas=[0, 0.5, 1]).bias)
        [0.5  0.25 0.  ]
    """
    check_clock(clock)
    layout = as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids)
    episodes = count_hops(layout, (clock,))
    return from_hops(episodes, clock, gamma, lambdas, critic_share, critic_noise)


def from_hops(
    episodes: list[HopCounts],
    clock: Clock,
    gamma: float,
    lambdas: Sequence[float],
    share: float,
    noise: float,
) -> BiasVariance:
    """`bias_variance`, for hops that are already counted."""
    gamma = float(check_scalar_rate("gamma", gamma).value)
    share = float(check_scalar_rate("critic_share", share).value)
    if np.ndim(lambdas) != 1 or not len(lambdas):
        raise ValueError(f"lambdas is {lambdas!r:.60}; expected a list of numbers in [0, 1].")
    lambdas = [float(check_scalar_rate("lambdas", x).value) for x in lambdas]
    noise = FINITE.check("critic_noise", noise)
    each = [
        [_first_turn(x.after[clock], x.turn_lengths[0], gamma, y, share, noise) for y in lambdas]
        for x in episodes
    ]
    return BiasVariance(*np.mean(each, 0).T)


def _first_turn(
    hops: np.ndarray, tokens: int, gamma: float, lambda_: float, share: float, noise: float
) -> tuple[float, float]:
    """One episode's bias and variance.

    With q = γλ and n[j] hops that decay after token j, A[j] gives the outcome the weight q^n[j],
    the critic after the m-th of those hops the weight γ(1 − λ)·q^(m − 1), and its own value −1.
    So it holds a[i] with the coefficient

        c[j] = q^n[j] + share·γ(1 − λ)·(1 + q + … + q^(n[j] − 1))    for i = j,
        c[j] − share                                                  for i < j,
        q^(n[j] − n[i])·c[i]                                          for i > j.
    """
    log_q, bootstrap = math.log(max(gamma * lambda_, 1e-30)), gamma * (1 - lambda_)
    log_weights = hops * log_q
    c = np.exp(log_weights) + share * bootstrap * _geometric_sum(log_q, hops)
    earlier = np.arange(tokens) @ (c[:tokens] - share) ** 2
    # Entry i is the logarithm of the sum of q^(2·n[j]) over the first turn's tokens j ≤ i.
    running = np.logaddexp.accumulate(2 * log_weights[:tokens])
    before = running[np.minimum(np.arange(len(hops) - 1), tokens - 1)]
    later = np.exp(before - 2 * log_weights[1:]) @ c[1:] ** 2
    critic = noise**2 * (1 + bootstrap**2 * _geometric_sum(2 * log_q, hops[:tokens]).mean())
    return 1 - c[:tokens].mean(), (earlier + later) / (len(hops) * tokens) + critic


def _geometric_sum(log_ratio: float, terms: np.ndarray) -> np.ndarray:
    return np.expm1(terms * log_ratio) / math.expm1(log_ratio) if log_ratio else terms
