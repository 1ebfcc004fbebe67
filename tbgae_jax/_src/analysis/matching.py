"""The λ under one clock that matches a setting under another."""

from __future__ import annotations

import math
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array

from tbgae_jax._src.analysis.credit import terminal_weights
from tbgae_jax._src.estimators.clocks import Clock, ClockRule, check_clock
from tbgae_jax._src.estimators.settings import (
    LengthAdaptive,
)
from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
)
from tbgae_jax._src.inputs.host import to_host
from tbgae_jax._src.inputs.scalars import (
    check_scalar_rate,
)
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.layout import Layout, as_layout
from tbgae_jax._src.layout.program import run_per_token
from tbgae_jax._src.segments.scan import segment_cumsum


def matching_lambda(
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    clock: Clock,
    gamma: float | Annotated[ArrayLike, "... T"],
    lambda_: float | Annotated[ArrayLike, "... T"] | LengthAdaptive,
    to_clock: Clock,
    to_gamma: float | None = None,
    turn_ends: Annotated[ArrayLike, "... T"] | None = None,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
) -> float:
    """The λ under `to_clock` that gives this batch's first turns the credit of another setting.

    Credit is the geometric mean, over episodes, of the terminal weight at the first generated
    token. `to_gamma` defaults to `gamma`. It runs on the host, so that a λ very near 1 keeps
    its digits, and raises `ValueError` if no λ in [0, 1] matches.

    Example:
        >>> import tbgae_jax as tb
        >>> lambda_ = tb.matching_lambda(
        ...     [1, 0, 1], clock="turn", gamma=1.0, lambda_=0.25, to_clock="all_token"
        ... )
        >>> round(lambda_, 6)
        0.5
    """
    rule = check_clock(to_clock, "to_clock")
    layout = as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids)
    logs = terminal_weights(layout, clock=clock, gamma=gamma, lambda_=lambda_, log=True)
    to_gamma = float(check_scalar_rate("to_gamma", gamma if to_gamma is None else to_gamma).value)
    hops = decaying_hops(layout, rule, only_first=True)
    first = hops >= 0
    if not hops[first].any():
        raise ValueError(
            f"No hop decays under to_clock={to_clock!r} in this batch, so λ makes no difference. "
            "Check that action_mask has episodes of several turns."
        )
    decay = math.exp(to_host(logs)[first].sum(dtype=float) / hops[first].sum(dtype=float))
    if decay - to_gamma > 1e-6 * (1 - to_gamma):
        raise ValueError(
            f"A match needs γλ = {decay:.9g} under to_clock={to_clock!r}, and γ = {to_gamma} "
            "alone decays faster than that. Pass a larger to_gamma, such as 1.0."
        )
    return min(decay / to_gamma, 1.0) if decay else 0.0


def decaying_hops(layout: Layout, clock: ClockRule, *, only_first: bool) -> np.ndarray:
    """How many hops decay after each node, or only after each episode's first. Elsewhere −1."""
    clock.check_transitions(layout)
    counts = run_per_token(
        _count_transitions,
        layout,
        reads_turns=clock.reads_turns,
        clock=clock,
        only_first=only_first,
    )
    return to_host(counts)


def _count_transitions(
    episodes: EpisodeMasks, _: None, *, clock: ClockRule, only_first: bool
) -> Array:
    masks = clock.get_masks(episodes)
    counts = segment_cumsum(episodes.segments, masks.decays_into, reverse=True)
    return jnp.where((episodes.first_tokens if only_first else masks.nodes).unpack(), counts, -1)
