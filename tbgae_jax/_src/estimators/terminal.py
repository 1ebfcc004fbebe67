"""The terminal return: an episode's outcome, plus its successor's share if it was truncated.

It enters the scan after the episode's final position. No position between there and the last
generated token is a node, so it reaches that token unchanged.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.estimators.clocks import ClockMasks, ClockRule
from tbgae_jax._src.estimators.transitions import Transition
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.segments.reduce import take_final
from tbgae_jax._src.segments.scan import forward_fill_values


class EpisodeArguments(NamedTuple):
    """The per-episode arguments: what follows an episode's last generated token."""

    outcome: Any
    next_value: Any
    next_advantage: Any


def read_bootstrap(
    episodes: EpisodeMasks, clock: ClockRule, values: Array, terminal: EpisodeArguments
) -> EpisodeArguments:
    """`terminal` in the dtype of `values`, with `next_value` read from them where `truncated`."""
    terminal, segments = jax.tree.map(lambda x: x.astype(values.dtype), terminal), episodes.segments
    if episodes.layout.truncated is None:
        return terminal
    value = take_final(segments, values)
    if clock.reads_observations:  # The next node is the first trailing observation.
        follows = episodes.after_generated
        earlier = forward_fill_values(
            segments, values, follows & ~episodes.generated & episodes.valid
        )
        value = jnp.where(take_final(segments, follows), value, take_final(segments, earlier))
    return terminal._replace(next_value=jnp.where(episodes.layout.truncated.astype(bool), value, 0))


def compute_terminal_return(
    episodes: EpisodeMasks, masks: ClockMasks, rates: Transition, terminal: EpisodeArguments
) -> Array | None:
    """outcome + G·(V + L·A) for each episode, with the V and A of its successor."""
    if terminal.next_value is None:
        return terminal.outcome
    decayed = undecayed = terminal.next_value
    if terminal.next_advantage is not None:
        decayed += _scale_finite(rates.lambda_.value, terminal.next_advantage)
        undecayed += terminal.next_advantage
    successor = _scale_finite(rates.gamma.value, decayed)
    if masks.turn_unfinished is not None:
        is_unfinished = take_final(episodes.segments, masks.turn_unfinished)
        successor = jnp.where(is_unfinished, undecayed, successor)
    return successor if terminal.outcome is None else terminal.outcome + successor


def _scale_finite(rate: Array, x: Array) -> Array:
    """`rate * x`, where a NaN in an unused entry of `x` cannot reach the gradient of `rate`."""
    is_finite = jnp.isfinite(x)
    return jnp.where(is_finite, rate * jnp.where(is_finite, x, 0), x)
