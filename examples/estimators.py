"""The advantage estimators that the PPO example can train with: the clocks, and two variants."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import tbgae_jax as tb


class Estimator(NamedTuple):
    """A clock, and how it is used.

    Attributes:
        pools_turns: Every token of a turn gets the advantage of the turn's first token.
        two_rates: λ is a pair: one rate inside turns, and one between them.
    """

    clock: tb.Clock
    pools_turns: bool = False
    two_rates: bool = False

    def rates(self, mask: Array, gamma: ArrayLike, lambda_: Any) -> dict[str, Any]:
        """The clock and its rates, as keywords for `tb.gae` and `tb.summarize`."""
        if self.two_rates:
            inside, between = lambda_
            lambda_ = jnp.where(tb.find_turn_ends(mask), between, inside)
        return {"clock": self.clock, "gamma": gamma, "lambda_": lambda_}

    def estimate(
        self, values: Array, mask: Array, outcome: Array, gamma: ArrayLike, lambda_: Any
    ) -> tuple[Array, Array]:
        """Advantages and value targets."""
        rates = self.rates(mask, gamma, lambda_)
        advantages, targets = tb.gae(values, mask, outcome=outcome, **rates)
        if self.pools_turns:
            advantages = tb.pool(advantages, mask, over="turn", how="first")
        return advantages, targets


ESTIMATORS: dict[str, Estimator] = {clock: Estimator(clock) for clock in tb.CLOCKS}
ESTIMATORS["turn_ppo"] = Estimator("turn", pools_turns=True)
ESTIMATORS["two_rates"] = Estimator("skip_observation", two_rates=True)
