"""Advantages, targets and weights for the whole batch, before Tunix splits it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

import tbgae_jax as tb
from tbgae_jax.tunix._config import KL_ESTIMATORS, AgenticPPOConfig

type Arrays = dict[str, Array]


def estimate(
    rows: Arrays,
    values: Array,
    log_probs: Array,
    reference_log_probs: Array | None = None,
    *,
    config: AgenticPPOConfig,
    is_warmup: bool,
) -> tuple[Arrays, Arrays]:
    """The per-token fields of a `TrainExample`, and metrics. `rows` is from `to_rows`."""
    layout, mask = tb.Layout.from_batch(rows), rows["action_mask"]
    log_probs, rewards, metrics = _widen(log_probs), rows["rewards"], {}
    per_token = tb.loss_weights(mask, mean="token")

    if reference_log_probs is not None:
        minus_kl = tb.kl_rewards(
            log_probs,
            reference_log_probs=_widen(reference_log_probs),
            action_mask=mask,
            beta=1.0,
            estimator=KL_ESTIMATORS[config.kl_method],
        )
        rewards += config.beta * minus_kl
        metrics["kl"] = -(per_token * minus_kl).sum()

    lambda_: Any = config.gae_lambda
    if config.gae_lambda_between is not None:
        lambda_ = jnp.where(rows["turn_ends"], config.gae_lambda_between, lambda_)
    rates = {"clock": config.clock, "gamma": config.gamma, "lambda_": lambda_}
    arguments: dict = rates | {"rewards": rewards, "outcome": rows["outcome"]}
    advantages, targets = tb.gae(values, layout, **arguments)
    if config.critic_lambda is not None:
        for_critic: dict = arguments | {"lambda_": config.critic_lambda}
        _, targets = tb.gae(values, layout, **for_critic)
    if is_warmup and config.warmup_advantages:
        returns = rows["outcome"] + rewards.sum(1, keepdims=True)
        advantages = tb.group_advantages(
            returns, layout, group_ids=rows["group_ids"], method=config.warmup_advantages
        )
    elif config.turn_ppo:
        advantages = tb.pool(advantages, layout, over="turn", how="first")
    metrics |= tb.summarize(values, layout, **arguments)
    nodes = tb.critic_mask(layout, clock=config.clock)
    fields = {
        "advantages": tb.whiten(advantages, mask) if config.whiten_advantages else advantages,
        "rewards": rewards,
        "returns": targets,
        "old_values": values,
        "critic_mask": nodes,
        "old_per_token_logps": log_probs,
        "policy_weights": tb.loss_weights(mask, mean=config.loss_mean),
        "value_weights": tb.loss_weights(nodes, mean=config.loss_mean),
    }

    if config.use_rollout_logps:
        sampled = rows["sampler_log_probs"]
        sampled = jnp.where(mask & ~jnp.isnan(sampled), sampled, log_probs)
        metrics["sampler_log_prob_gap"] = (per_token * jnp.abs(log_probs - sampled)).sum()
        if config.sampler_is:
            fields["sampler_is_weights"] = tb.importance_weights(
                log_probs,
                sampler_log_probs=sampled,
                action_mask=mask,
                cap=config.sampler_is_threshold,
            )
        else:
            fields["old_per_token_logps"] = sampled
    return {name: x[:, :-1] for name, x in fields.items()}, metrics


def _widen(x: Array) -> Array:
    """Adds the last position, which has a value and no token."""
    return jnp.pad(x, ((0, 0), (0, 1)))
