"""The actor's and the critic's losses on a micro-batch."""

import jax.numpy as jnp
from jax import Array
from tunix.sft.utils import LossOutput, WeightedMetric

import tbgae_jax as tb
from tbgae_jax.tunix._config import AgenticPPOConfig
from tbgae_jax.tunix._models import TrainExample


def actor_loss(
    outputs: tuple[Array, Array], example: TrainExample, config: AgenticPPOConfig
) -> LossOutput:
    """PPO's loss or SAO's, less the entropy bonus. `outputs` are log-probabilities and entropy."""
    log_probs, entropy = outputs
    old, mask, advantages = example.old_per_token_logps, example.completion_mask, example.advantages
    if config.ratio_mask is None:
        given = {"old_log_probs": old, "advantages": advantages, "mask": mask}
        high = config.epsilon if config.epsilon_high is None else config.epsilon_high
        losses = tb.policy_loss(
            log_probs, **given, clip_low=config.epsilon, clip_high=high, dual_clip=config.epsilon_c
        )
        clipped = losses != tb.policy_loss(log_probs, **given, clip_low=1.0, clip_high=jnp.inf)
    else:
        ratio = tb.importance_weights(
            log_probs, sampler_log_probs=old, action_mask=mask, cap=None, keep=config.ratio_mask
        )
        losses, clipped = -ratio * advantages * jnp.where(ratio > 0, log_probs, 0), ratio == 0
    if example.sampler_is_weights is not None:
        losses *= example.sampler_is_weights
    if config.entropy_coef:
        losses -= config.entropy_coef * entropy
    kl = -tb.kl_rewards(
        old, reference_log_probs=log_probs, action_mask=mask, beta=1, estimator="k3"
    )
    metrics = {"entropy": entropy, "clip_fraction": clipped, "approx_kl": kl}
    means = {
        name: WeightedMetric(jnp.where(mask, x, 0.0).sum(), mask.sum(dtype=float))
        for name, x in metrics.items()
    }
    return LossOutput(_mean(losses * example.policy_weights, example), means)


def critic_loss(values: Array, example: TrainExample, config: AgenticPPOConfig) -> LossOutput:
    """The clipped squared error of pre-token values."""
    losses = tb.value_loss(
        values,
        old_values=example.old_values,
        targets=example.returns,
        mask=example.critic_mask,
        clip=config.clip_range_value,
    )
    return LossOutput(_mean(losses * example.value_weights, example), {})


def _mean(weighted: Array, example: TrainExample) -> WeightedMetric:
    """Tunix adds up both parts over a mini-batch's micro-batches, and then divides."""
    return WeightedMetric(weighted.sum(), jnp.sum(example.batch_share))
