"""An advantage estimator for Tunix's single-turn PPO learner."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import tbgae_jax as tb
from tbgae_jax._src.estimators.clocks import check_clock


def register(*, clock: tb.Clock) -> str:
    """Registers an estimator with Tunix, and returns its name for `PPOConfig`.

    Call it before building the config. As Tunix's own estimator does, it returns whitened
    advantages and plain targets. Turns are the runs of `completion_mask`.
    """
    if check_clock(clock).reads_observations:
        raise ValueError(
            f"clock is {clock!r}, which reads the critic on observations, and Tunix sets those "
            "values to 0 before it calls an estimator. Use 'skip_observation' or 'turn'."
        )
    from tbgae_jax.tunix._imports import function_registry

    name = f"tbgae_{clock}"
    function_registry.register_advantage_estimator(name)(functools.partial(_estimate, clock=clock))
    return name


def _estimate(
    rewards: Array,
    values: Array,
    completion_mask: Array,
    gamma: float,
    gae_lambda: float,
    *,
    clock: tb.Clock,
) -> tuple[Array, Array]:
    rewards, outcome = _recover_score(rewards, completion_mask)
    advantages, targets = tb.gae(
        values,
        completion_mask,
        clock=clock,
        gamma=gamma,
        lambda_=gae_lambda,
        rewards=rewards,
        outcome=outcome,
    )
    return tb.whiten(advantages, completion_mask), targets


@jax.jit
def _recover_score(rewards: Array, mask: Array) -> tuple[Array, Array]:
    """Takes a score that the stock learner put off the mask, to give it as the outcome.

    The learner writes it at index count(mask) − 1. That is off the mask in an empty row, and
    may be when the policy has sampled a pad token in mid-completion.
    """
    mask = mask.astype(bool)
    index = jnp.maximum(mask.sum(-1, jnp.int32, keepdims=True) - 1, 0)
    lost = ~mask & (jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 1) == index)
    return jnp.where(lost, 0, rewards), jnp.where(lost & jnp.isfinite(rewards), rewards, 0).sum(-1)
