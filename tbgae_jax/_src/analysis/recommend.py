"""`recommend_settings`: the clock and λ whose gradient points closest to the true one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tbgae_jax._src.analysis.alignment import compute_standard_error, estimate_misalignment
from tbgae_jax._src.analysis.gradient import is_gradient_resolved
from tbgae_jax._src.analysis.group_gradients import check_scores, find_groups, sum_gradients
from tbgae_jax._src.analysis.recommendation import Recommendation, Setting, Status
from tbgae_jax._src.estimators.clocks import CLOCKS, Clock, check_clock
from tbgae_jax._src.estimators.gae import add_gae_keywords, gae
from tbgae_jax._src.inputs.arrays import ArrayLike, as_numbers, is_traced
from tbgae_jax._src.inputs.host import to_host
from tbgae_jax._src.inputs.masks import check_weights
from tbgae_jax._src.inputs.scalars import POSITIVE, check_scalar_rate
from tbgae_jax._src.layout.layout import Layout, as_layout, check_tokens

DEFAULT_CLOCK, DEFAULT_LAMBDA = "turn", 0.95
LAMBDAS = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999, 1.0)

# In training on the toy tasks, some picks from 8 directions collapsed, and none from 16. With
# thousands of groups, picks from a gradient that is 3 deviations from 0 beat the default.
MIN_DIRECTION_COUNT, LARGE_GROUP_COUNT = 16, 4096


@add_gae_keywords("clock", "gamma", "lambda_", "stop_gradient", "implementation")
def recommend_settings(
    values: Annotated[ArrayLike, "B T"],
    action_mask: Annotated[ArrayLike, "B T"] | Layout,
    *,
    scores: Annotated[ArrayLike, "K B T"],
    batch_size: float,
    gamma: float,
    lambdas: Sequence[float] = LAMBDAS,
    clocks: Sequence[Clock] = CLOCKS,
    update_count: float = 100,
    group_ids: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    **keywords: Any,
) -> Recommendation:
    """The actor's clock and λ, measured on your own rollouts and critic. It runs on the host.

    It ranks settings by 1 − cos² between the true gradient and a setting's mean gradient over
    `batch_size × update_count` episodes. The true gradient is that at λ = 1. It picks the
    all-token clock or λ = 0 only if no other setting is tied. With too few episodes or directions
    it abstains, and gives the turn clock at 0.95.

    Args:
        values: The critic's estimates, as for `gae`. Where they are NaN on observations, the
            all-token clock is excluded.
        action_mask: A `Layout`, or the mask of one episode per row.
        scores: From `sample_scores`, at the policy that sampled these episodes.
        batch_size: Episodes per update in training.
        gamma: γ for every clock. The true objective is discounted by it per turn, or, if `clocks`
            lacks the turn clock, per step of the clock that decays least often.
        lambdas: The λ to try under each clock.
        clocks: The clocks to try.
        update_count: The number of updates over which noise averages out. More favour a higher λ.
        group_ids: Per episode. Episodes with one id, such as the samples of a prompt or the paths
            of a tree, are not independent, so standard errors are over groups.
        token_weights: Each token's weight in the loss, as from `collate_rollouts`.
        **keywords: The rewards and truncation, as for `gae`.

    Raises:
        ValueError: For NaN or infinity in what a generated token reads, and for scores that are
            all 0.
    """
    if is_traced((values, action_mask, scores, keywords)):
        raise TypeError("recommend_settings runs on the host; call it outside jit.")
    lambdas, clocks = _validate_grid(lambdas, clocks)
    sample_count = POSITIVE.check("batch_size", batch_size)
    sample_count *= POSITIVE.check("update_count", update_count)
    fields = {name: keywords.pop(name, None) for name in ("turn_ends", "segment_ids")}
    layout = as_layout(action_mask, **fields)
    estimate = functools.partial(gae, values, layout, gamma=gamma, **keywords)
    _validate_finite(estimate, layout, values, keywords)
    groups, score_parts = find_groups(layout, group_ids), _put_scores(layout, scores)
    weights = _read_weights(layout, token_weights)
    all_sizes = to_host(groups.sizes)
    sizes = all_sizes[: np.count_nonzero(all_sizes)].astype(float)
    if not len(sizes):
        raise ValueError("action_mask has no generated token; expected episodes to measure on.")

    def compute_gradients(clock: Clock, lambda_: float) -> np.ndarray:
        advantages = _scale(estimate(clock=clock, lambda_=lambda_).advantages, weights)
        parts = [to_host(sum_gradients(groups, advantages, x)) for x in score_parts]
        return np.concatenate(parts, dtype=float)[:, : len(sizes)]

    excluded = {
        clock: "it reads values on observations, and some are NaN or infinite"
        for clock in clocks
        if not _is_finite(estimate(clock=clock, lambda_=1.0).advantages, layout.action_mask)
    }
    if not (clocks := [clock for clock in clocks if clock not in excluded]):
        raise ValueError("clocks has only clocks that read values on observations, which are NaN.")
    reference = compute_gradients(clocks[0], 1.0)
    _validate_scores(score_parts, layout, reference)
    measurements = {
        (clock, x): estimate_misalignment(
            compute_gradients(clock, x), reference, sizes, sample_count
        )
        for clock in clocks
        for x in lambdas
    }
    status, cause = _find_status(reference, sizes)
    return _build_recommendation(measurements, status, cause, excluded)


def _validate_grid(lambdas: Any, clocks: Any) -> tuple[list[float], list[Clock]]:
    """Both without duplicates, and with the least decay first, which wins an exact tie."""
    for name, x in {"lambdas": lambdas, "clocks": clocks}.items():
        if np.ndim(x) != 1 or not len(x):
            raise ValueError(f"{name} is {x!r:.60}; expected a list with at least one entry.")
    for clock in clocks:
        check_clock(clock, "clocks")
    lambdas = {float(check_scalar_rate("lambdas", x).value) for x in lambdas}
    return sorted(lambdas, reverse=True), [x for x in reversed(CLOCKS) if x in clocks]


def _validate_finite(estimate: Callable, layout: Layout, values: Any, keywords: Any) -> None:
    """Raises, naming the argument, if a generated token's advantage is not finite."""
    mask = layout.action_mask
    if _is_finite(estimate(clock="skip_observation", lambda_=1.0).advantages, mask):
        return
    for name, x in {"values": values, "rewards": keywords.get("rewards")}.items():
        if x is not None and not _is_finite(as_numbers(name, x), mask):
            raise ValueError(f"{name} is NaN or infinite on a generated token; expected numbers.")
    if (outcome := keywords.get("outcome")) is not None:
        rates: dict[str, Any] = {"clock": "skip_observation", "gamma": 1.0, "lambda_": 1.0}
        returns = gae(np.zeros(mask.shape, np.float32), layout, outcome=outcome, **rates).targets
        if not _is_finite(returns, mask):
            raise ValueError("outcome is NaN or infinite for an episode. Leave that episode out.")
    raise ValueError(
        "A truncated episode's bootstrap value is NaN or infinite; expected the critic's value in "
        "next_value, or with truncated, in values at the episode's last position."
    )


def _validate_scores(score_parts: list[Array], layout: Layout, reference: np.ndarray) -> None:
    if not np.isfinite(reference).all():
        raise ValueError("scores is NaN or infinite on a generated token; expected numbers.")
    if not reference.any() and not any(_has_nonzero(x, layout.action_mask) for x in score_parts):
        raise ValueError(
            "scores is 0 on every generated token. Check that compute_log_probs reads its params, "
            "with no stop_gradient."
        )


def _put_scores(layout: Layout, scores: Any) -> list[Array]:
    """`scores` on the layout's devices, in parts along K, so that every setting reads one copy."""
    placement, mask = layout.placement, layout.action_mask

    def put_part(part: Any) -> Array:
        x = check_scores(layout, part)
        if placement.mesh is None:
            return jnp.asarray(x).block_until_ready()
        spec = placement.get_spec(mask.ndim, per_token=True)
        return placement.put(x, jax.P(*[None] * (x.ndim - mask.ndim), *spec), traced=False)

    # Reading host data makes a temporary copy, so it is read one direction at a time.
    is_split = isinstance(scores, np.ndarray) and scores.shape[1:] == mask.shape and len(scores)
    return list(map(put_part, scores if is_split else [scores]))


def _read_weights(layout: Layout, weights: Any) -> Array | None:
    if weights is None:
        return None
    weights = check_tokens(layout, "token_weights", as_numbers("token_weights", weights))
    return check_weights(weights, layout.action_mask)


@jax.jit
def _scale(advantages: Array, weights: Array | None) -> Array:
    return advantages if weights is None else advantages * weights.astype(advantages.dtype)


@jax.jit
def _is_finite(x: Array, mask: Array) -> Array:
    return (jnp.isfinite(x) | ~mask.astype(bool)).all()


@jax.jit
def _has_nonzero(scores: Array, mask: Array) -> Array:
    return (scores.astype(bool).reshape(-1, *mask.shape).any(0) & mask.astype(bool)).any()


def _find_status(reference: np.ndarray, sizes: np.ndarray) -> tuple[Status, str]:
    """Whether the measurement can be trusted, and if not, why."""
    # A direction that repeats another, or that changes no generated token, shows nothing new.
    direction_count = len({x.tobytes() for x in reference if x.any()}) or len(reference)
    if direction_count < MIN_DIRECTION_COUNT:
        return "too_few_directions", (
            f"Too few directions: scores has {direction_count}, and at least "
            f"{MIN_DIRECTION_COUNT} different ones are needed. Use tb.sample_scores."
        )
    sample = f"{sizes.sum():,.0f}" + f" in {len(sizes):,} groups" * bool(sizes.max() > 1)
    unit = np.abs(reference).max(initial=np.finfo(float).tiny)
    if not is_gradient_resolved(
        reference / unit, sizes, 3 if len(sizes) >= LARGE_GROUP_COUNT else 5
    ):
        return "too_few_episodes", (
            f"Too few episodes: with {sample}, the true gradient cannot be told from 0."
        )
    return "measured", ""


def _build_recommendation(
    measurements: dict[tuple[Clock, float], tuple[float, np.ndarray]],
    status: Status,
    cause: str,
    excluded: dict[Clock, str],
) -> Recommendation:
    # Settings that differ only by float32 rounding keep their order.
    ranked = sorted(measurements.items(), key=lambda x: round(x[1][0], 6))
    _, (best_error, best_replicates) = ranked[0]
    settings = tuple(
        Setting(
            *key,
            error=error,
            standard_error=compute_standard_error(replicates),
            is_tied=status != "measured"
            or error - best_error
            <= 2 * compute_standard_error(replicates - best_replicates) + 1e-6,
        )
        for key, (error, replicates) in ranked
    )
    tied = [x for x in settings if x.is_tied]
    # Values on observations and λ = 0 depend most on how the critic learns, which is not measured.
    pick = min(tied, key=lambda x: (check_clock(x.clock).reads_observations, x.lambda_ == 0))
    clock, lambda_ = pick[:2] if status == "measured" else (DEFAULT_CLOCK, DEFAULT_LAMBDA)
    choice = f'clock="{clock}", lambda_={lambda_:.7g}'
    if status != "measured":
        lines = [cause, f"Keep the default, {choice}."]
    elif len(tied) > 1:
        lines = [f"{len(tied)} settings are tied for the best. One of them is {choice}."]
    else:
        lines = [f"Use {choice}."]
    lines += [f'"{name}" is left out: {reason}.' for name, reason in excluded.items()]
    return Recommendation(clock, lambda_, status, settings, excluded, "\n".join(lines))
