"""How far an estimator's policy gradient is from the true one, measured on rollouts."""

from __future__ import annotations

import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.analysis.group_gradients import Groups, check_scores, find_groups, sum_gradients
from tbgae_jax._src.inputs.arrays import ArrayLike, as_numbers, float_type
from tbgae_jax._src.inputs.masks import nan_where
from tbgae_jax._src.inputs.scalars import POSITIVE
from tbgae_jax._src.layout.explicit import keep_sharding
from tbgae_jax._src.layout.layout import Layout, as_layout, check_tokens

_MIN_GROUP_COUNT = 30  # With fewer, a sample variance is too imprecise to test with.


class GradientError(NamedTuple):
    """What `gradient_error` finds for each candidate, against the true gradient m.

    Attributes:
        signal: The share of m that the candidate keeps.
        signal_error: Its standard error.
        noise: The variance of one episode's gradient, relative to ‖m‖². With `group_ids` it
            includes the covariance with the rest of the episode's group.
        error: Squared bias plus `noise / batch_size`, relative to ‖m‖².
        error_uncertainty: Its standard error. Much of it is common to all candidates.
        too_few_episodes: m cannot be told from 0, so do not rely on the other fields.
    """

    signal: Array
    signal_error: Array
    noise: Array
    error: Array
    error_uncertainty: Array
    too_few_episodes: Array


def gradient_error(
    advantages: Annotated[ArrayLike, "... B T"],
    action_mask: Annotated[ArrayLike, "B T"] | Layout,
    *,
    reference: Annotated[ArrayLike, "B T"],
    scores: Annotated[ArrayLike, "B T"] | Annotated[ArrayLike, "K B T"],
    batch_size: ArrayLike,
    group_ids: Annotated[ArrayLike, "B S"] | None = None,
) -> GradientError:
    """The error of each candidate's policy gradient in one update, on your rollouts and critic.

    An episode's gradient is g = Σ advantage × score over its generated tokens, and m is the
    reference's mean g. The bias is the mean of the paired differences with the reference. Each
    squared mean has its sampling variance taken out.

    Noise averages out over updates and bias does not, so the lowest `error` may train badly. To
    choose a setting, use `recommend_settings`.

    Args:
        advantages: The candidates, on any leading axes, not whitened.
        action_mask: A `Layout`, or the mask of one episode per row.
        reference: Unbiased advantages: `gae` at λ = 1, and at the γ of the true objective.
        scores: The derivative of each token's log-probability along one or K directions in
            parameter space, from `sample_scores`.
        batch_size: Episodes per update.
        group_ids: Per episode. Episodes with one id, such as the samples of one prompt, are not
            independent, so standard errors are over groups.

    Example:
        >>> import tbgae_jax as tb
        >>> coins = [[1.0], [-1.0]] * 50
        >>> halved = [[0.5], [-0.5]] * 50
        >>> result = tb.gradient_error(
        ...     halved, [[1]] * 100, reference=coins, scores=coins, batch_size=8
        ... )
        >>> print(result.signal, result.error, result.too_few_episodes)
        0.5 0.25 False
    """
    layout = as_layout(action_mask)
    shape = layout.action_mask.shape
    reference = check_tokens(layout, "reference", as_numbers("reference", reference))
    advantages, scores = as_numbers("advantages", advantages), check_scores(layout, scores)
    if advantages.shape[-len(shape) :] != shape:
        raise ValueError(
            f"advantages has shape {advantages.shape}; expected the mask's, {shape}, or "
            f"[..., {', '.join(map(str, shape))}]."
        )
    batch_size = POSITIVE.check("batch_size", batch_size)
    return _measure(advantages, reference, scores, find_groups(layout, group_ids), batch_size)


class _Sample(NamedTuple):
    """Statistics per episode, from `[K, groups]` sums over groups of these sizes."""

    sizes: Array

    @property
    def episode_count(self) -> Array:
        return self.sizes.sum()

    @property
    def group_count(self) -> Array:
        """The number of groups of equal size that hold as much information."""
        return self.episode_count / (jnp.square(self.sizes).sum() / self.episode_count)

    def centre(self, sums: Array) -> tuple[Array, Array]:
        """The mean per episode, and each group's residual."""
        mean = sums.sum(1, keepdims=True) / self.episode_count
        return mean, sums - self.sizes[None] * mean

    def to_mean_covariance(self, products: Array) -> Array:
        """From a sum of products of residuals to the covariance of the two means."""
        return products / (1 - 1 / self.group_count) / self.episode_count**2

    def compute_covariance(self, x: Array, y: Array) -> Array:
        """That of two means, summed over directions, from their residuals."""
        return self.to_mean_covariance((x * y).sum())

    def compute_standard_error(self, influence: Array) -> Array:
        """By the delta method, from each group's influence on a statistic."""
        _, residuals = self.centre(influence.sum(0, keepdims=True))
        return jnp.sqrt(self.compute_covariance(residuals, residuals))


@jax.jit
@keep_sharding
def is_gradient_resolved(gradients: Array, sizes: Array, deviation_count: int = 5) -> Array:
    """Whether the mean m of `sum_gradients` differs from 0 by more than sampling explains.

    The estimate of ‖m‖² must exceed `deviation_count` times its standard deviation at m = 0. Noise
    exceeds 5 of them at most about once in 200 times, and 3 at most about 4 times.
    """
    sample = _Sample(sizes.astype(gradients.dtype))
    m, r = sample.centre(gradients / _get_unit(gradients))
    deviation_at_zero = math.sqrt(2) * sample.to_mean_covariance(jnp.linalg.norm(r @ r.T))
    squared_norm = (m * m).sum() - sample.compute_covariance(r, r)
    has_groups = sample.group_count.round() >= _MIN_GROUP_COUNT
    return has_groups & (squared_norm > deviation_count * deviation_at_zero)


def _get_unit(gradients: Array) -> Array:
    """A scale that keeps fourth powers in range."""
    return jnp.abs(gradients).max(initial=jnp.finfo(gradients.dtype).tiny)


@jax.jit
@keep_sharding
def _measure(
    advantages: Array, reference: Array, scores: Array, groups: Groups, batch_size: Array
) -> GradientError:
    dtype = float_type(advantages, reference, scores)
    leading, reference = advantages.shape[: -reference.ndim], reference.astype(dtype)
    unbiased = nan_where(groups.is_invalid, sum_gradients(groups, reference, scores))
    unit, is_resolved = _get_unit(unbiased), is_gradient_resolved(unbiased, groups.sizes)
    batch_size = nan_where(POSITIVE.excludes(batch_size), batch_size.astype(dtype))
    sample = _Sample(groups.sizes.astype(dtype))

    def measure_candidate(candidate: Array) -> GradientError:
        differences = sum_gradients(groups, candidate.astype(dtype) - reference, scores)
        return _compare(differences / unit, unbiased / unit, sample, is_resolved, batch_size)

    candidates = advantages.reshape(math.prod(leading), *reference.shape)
    return jax.tree.map(lambda x: x.reshape(leading), lax.map(measure_candidate, candidates))


def _compare(
    differences: Array, unbiased: Array, sample: _Sample, is_resolved: Array, batch_size: Array
) -> GradientError:
    (m, r), (bias, d) = sample.centre(unbiased), sample.centre(differences)
    covariance = sample.compute_covariance
    # Where m is not resolved, subtracting the sampling variance could leave ‖m‖² below 0.
    squared_norm = (m * m).sum() - jnp.where(is_resolved, covariance(r, r), 0)
    lost = ((bias * m).sum() - jnp.where(is_resolved, covariance(d, r), 0)) / squared_norm
    noise = sample.episode_count * covariance(r + d, r + d) / squared_norm
    squared_bias = jnp.maximum((bias * bias).sum() - covariance(d, d), 0) / squared_norm
    error = squared_bias + noise / batch_size
    on_signal = d * m + r * (bias - 2 * lost * m)
    on_error = 2 * d * bias + (r + d) ** 2 / batch_size - 2 * error * r * m
    return GradientError(
        signal=1 + lost,
        signal_error=sample.compute_standard_error(on_signal / squared_norm),
        noise=noise,
        error=error,
        error_uncertainty=sample.compute_standard_error(on_error / squared_norm),
        too_few_episodes=~is_resolved,
    )
