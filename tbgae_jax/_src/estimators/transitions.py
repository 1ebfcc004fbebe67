"""γ and λ on each transition that decays."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tbgae_jax._src.estimators.clocks import ClockMasks
from tbgae_jax._src.estimators.settings import Settings
from tbgae_jax._src.inputs.scalars import Rate
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.segments.reduce import take_final
from tbgae_jax._src.segments.scan import forward_fill_values


class Transition(NamedTuple):
    """The two rates of a transition, as arrays that broadcast."""

    gamma: Rate
    lambda_: Rate

    @property
    def value_weight(self) -> Array:
        """γ·(1 − λ): the share of the next node's value that the transition passes back."""
        return self.gamma.value * self.lambda_.complement

    @property
    def one_minus_decay(self) -> Array:
        """1 − γλ, formed without a number near 1."""
        return self.gamma.complement + self.value_weight


def find_transitions(
    episodes: EpisodeMasks, masks: ClockMasks, settings: Settings, dtype: DTypeLike
) -> tuple[Transition, Transition]:
    """The rates of the transition into each node, and of the one out of each episode."""
    rates = Transition(settings.gamma.astype(dtype), settings.get_lambda(episodes, masks, dtype))
    into, out_of = rates._asdict(), rates._asdict()
    for name, rate in settings.rates.items():
        if rate.value.ndim:
            into[name], out_of[name] = _move_to_next_node(episodes, masks, rate, dtype)
    return Transition(**into), Transition(**out_of)


def _move_to_next_node(
    episodes: EpisodeMasks, masks: ClockMasks, rate: Rate, dtype: DTypeLike
) -> list[Rate]:
    """A rate per position is for the transition that leaves it. Only its more exact form moves."""
    segments, decays, has_complement = (
        episodes.segments,
        masks.decays_out_of,
        rate.complement is not None,
    )
    x = (rate.complement if has_complement else rate.value).astype(dtype)
    previous = forward_fill_values(segments, x, decays)
    ends_on_decay = take_final(segments, decays)
    last = jnp.where(ends_on_decay, take_final(segments, x), take_final(segments, previous))
    return [Rate(1 - y, y) if has_complement else Rate(y, 1 - y) for y in (previous, last)]
