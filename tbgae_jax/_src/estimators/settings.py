"""The settings of one call: the clock, γ and λ."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tbgae_jax._src.estimators.clocks import Clock, ClockMasks, ClockRule, check_clock
from tbgae_jax._src.inputs.scalars import POSITIVE, Rate, Scalar, check_rate
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.errors import Check, ValidationError
from tbgae_jax._src.layout.validation import Violations
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.segments.reduce import broadcast_segments, segment_sum


class LengthAdaptive(NamedTuple):
    """A `lambda_` that follows each episode's length: λ = max(0, 1 − 1/(α·n)).

    n is the episode's number of turns under the turn clock, where a cut turn counts, and its
    number of nodes under the others. At γ = 1 the terminal residual then reaches the first token
    with a weight near exp(−1/α), however long the episode is.

    Attributes:
        alpha: α, a positive number.
    """

    alpha: Scalar = 1.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """Checked settings. A rate is a scalar, or has an entry per position."""

    gamma: Rate
    lambda_: Rate | LengthAdaptive
    clock: ClockRule = jax.tree.static()

    @property
    def rates(self) -> dict[str, Rate]:
        """γ and a λ that is not adaptive, by their argument names."""
        rates = {"gamma": self.gamma, "lambda_": self.lambda_}
        return {name: x for name, x in rates.items() if isinstance(x, Rate)}

    @property
    def is_per_position(self) -> bool:
        """Whether either rate has an entry per position."""
        return any(rate.value.ndim for rate in self.rates.values())

    def has_invalid_scalar(self) -> Array:
        """Whether a scalar setting is out of range. Only a traced one can be, by now."""
        flags = [x.out_of_range() for x in self.rates.values() if not x.value.ndim]
        if isinstance(self.lambda_, LengthAdaptive):
            flags.append(POSITIVE.excludes(self.lambda_.alpha))
        return jax.tree.reduce(jnp.logical_or, flags, jnp.zeros((), bool))

    def find_violations(self, masks: ClockMasks) -> Violations:
        """Where a rate per position is read and is out of range."""
        error, is_read = ValidationError.RATE_OUT_OF_RANGE, masks.decays_out_of
        rates = {name: x for name, x in self.rates.items() if x.value.ndim}
        return {Check(error, n): is_read & BitMask.pack(x.out_of_range()) for n, x in rates.items()}

    def get_lambda(self, episodes: EpisodeMasks, masks: ClockMasks, dtype: DTypeLike) -> Rate:
        """λ, which `LengthAdaptive` makes a number per episode. It broadcasts to the tokens."""
        if isinstance(self.lambda_, Rate):
            return self.lambda_.astype(dtype)
        rate = self.adapt_lambda(segment_sum(episodes.segments, masks.decays_into), dtype)
        complement = broadcast_segments(episodes.segments, rate.complement)
        return Rate(1 - complement, complement)

    def adapt_lambda(self, step_counts: Array, dtype: DTypeLike) -> Rate:
        """λ for episodes with these numbers of nodes or turns."""
        if isinstance(self.lambda_, Rate):
            return self.lambda_.astype(dtype)
        scaled = jnp.asarray(self.lambda_.alpha, dtype) * jnp.maximum(step_counts, 1).astype(dtype)
        complement = 1 / jnp.maximum(scaled, 1)
        return Rate(1 - complement, complement)


def check_settings(clock: Clock, gamma: Any, lambda_: Any, shape: tuple[int, ...]) -> Settings:
    """`Settings` for per-token arrays of `shape`, from unchecked arguments."""
    rule = check_clock(clock)
    settings = Settings(check_fixed_rate("gamma", gamma), check_lambda("lambda_", lambda_), rule)
    check_rate_shapes(settings.rates, shape)
    return settings


def check_fixed_rate(name: str, x: Any) -> Rate:
    """A rate that may not be `LengthAdaptive`."""
    if isinstance(x, LengthAdaptive):
        raise TypeError(f"{name} is {x}; expected a number. Only lambda_ of tb.gae can adapt.")
    return check_rate(name, x)


def check_lambda(name: str, x: Any) -> Rate | LengthAdaptive:
    """A rate, or a `LengthAdaptive` with a usable α."""
    if isinstance(x, LengthAdaptive):
        return LengthAdaptive(POSITIVE.check("LengthAdaptive's alpha", x.alpha))
    return check_rate(name, x)


def check_rate_shapes(rates: dict[str, Rate], shape: tuple[int, ...]) -> None:
    """Raises for a rate that is neither a scalar nor one number per position."""
    for name, rate in rates.items():
        if rate.value.shape not in ((), shape):
            raise ValueError(
                f"{name} has shape {rate.value.shape}; expected a scalar, or one rate per "
                f"position, {shape}. Broadcast it to that shape, or for a grid use tb.sweep."
            )
