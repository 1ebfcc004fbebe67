"""Numbers about a batch, to log at each step."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.analysis.credit import compute_first_credit
from tbgae_jax._src.analysis.fit import Fit
from tbgae_jax._src.estimators.arguments import prepare_estimate
from tbgae_jax._src.estimators.gae import add_gae_keywords
from tbgae_jax._src.estimators.recursion import compute_estimate
from tbgae_jax._src.estimators.terminal import EpisodeArguments, read_bootstrap
from tbgae_jax._src.inputs.arrays import ArrayLike, float_type
from tbgae_jax._src.inputs.masks import nan_where
from tbgae_jax._src.inputs.scalars import check_rate
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.errors import ValidationError
from tbgae_jax._src.layout.layout import Layout
from tbgae_jax._src.layout.program import Output
from tbgae_jax._src.layout.validation import Violations, reduce_any
from tbgae_jax._src.scan import axis
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.segments.reduce import take_final

type Flags = dict[str, list[BitMask | Array]]


@add_gae_keywords("stop_gradient")
def summarize(
    values: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    **keywords: Any,
) -> dict[str, Array]:
    """Scalars that describe the `gae` call with these arguments. Invalid data does not raise.

    The keys are always the same:

    - `episodes`: those with a generated token. The means below are over them.
    - `turns_per_episode`: near 1 when a chat template has marked everything as generated.
    - `observation_share`: of the positions from first to last generated token.
    - `empty_rows`: rows with nothing generated, as an all-zero template mask gives.
    - `explained_variance_of_returns`: of the realised returns by the values, over the clock's
      nodes. Judge the critic by this one.
    - `explained_variance`: the same for the targets. Below λ = 1 they hold the critic's own
      values, so a useless critic can score well.
    - `first_turn_weight`, `first_turn_log_weight`: the mean terminal weight at the first
      generated token, and the mean of its natural logarithm.
    - `faults/<kind>`: rows with that validation error, which are NaN under `jit`.
    - `nonfinite/<argument>`: rows where `gae` reads a NaN or an infinity from it.

    Example:
        >>> import tbgae_jax as tb
        >>> summary = tb.summarize(
        ...     [0.0] * 3, [1, 0, 1], clock="turn", gamma=1.0, lambda_=0.5, rewards=[0, 1, 0]
        ... )
        >>> print(summary["turns_per_episode"], summary["faults/reward_off_mask"])
        2.0 1
    """
    program, batch = prepare_estimate(values, action_mask, **keywords)
    return program._replace(function=_compute_summary, options=()).run(batch)


def _compute_summary(episodes: EpisodeMasks, batch: Batch) -> Output:
    batch = lax.stop_gradient(batch)
    values, _, settings = batch.per_token
    result, violations, *_ = compute_estimate(episodes, batch, stop_gradient=False)
    masks = settings.clock.get_masks(episodes)
    has_invalid_scalar = settings.has_invalid_scalar()
    fit = Fit(episodes, values, result.targets, masks.nodes)
    fit_to_returns = Fit(episodes, values, _compute_returns(episodes, batch), masks.nodes)
    errors = _group_by_error(violations, has_invalid_scalar)
    errors |= _find_nonfinite(episodes, batch, masks.nodes, fit.is_finite)
    flags: Any = errors | {"generated": [episodes.generated], "all": [jnp.ones((), bool)]}
    first, is_first = compute_first_credit(episodes, masks, settings)
    amounts = {
        "turns": episodes.turn_starts.count(),
        "span": episodes.span.count(),
        "tokens": episodes.generated.count(),
        "weight": jnp.where(is_first, first.weight(), 0),
        "log_weight": jnp.where(is_first, first.log_weight(), 0),
    }
    amounts = {name: x.astype(jnp.float32) for name, x in amounts.items()}
    rows, totals, count = episodes.sum_batch(
        (_flag_rows(episodes, flags), amounts, episodes.first_tokens.count())
    )
    means = {name: x / jnp.maximum(count, 1).astype(x.dtype) for name, x in totals.items()}
    summary = {
        "episodes": count,
        "turns_per_episode": means["turns"],
        "observation_share": (totals["span"] - totals["tokens"]) / jnp.maximum(totals["span"], 1),
        "empty_rows": rows["all"] - rows["generated"],
        "explained_variance": fit.explained_variance(),
        "explained_variance_of_returns": fit_to_returns.explained_variance(),
        "first_turn_weight": nan_where(has_invalid_scalar, means["weight"]),
        "first_turn_log_weight": nan_where(has_invalid_scalar, means["log_weight"]),
    }
    return Output(totals=summary | {name: rows[name] for name in errors})


def _compute_returns(episodes: EpisodeMasks, batch: Batch) -> Array:
    """The targets at λ = 1."""
    settings = dataclasses.replace(batch.per_token.settings, lambda_=check_rate("lambda_", 1.0))
    per_token = batch.per_token._replace(settings=jax.tree.map(jnp.asarray, settings))
    batch = Batch(batch.layout, per_token, batch.per_episode._replace(next_advantage=None))
    return compute_estimate(episodes, batch, stop_gradient=False).per_token.targets


def _flag_rows(episodes: EpisodeMasks, flags: Flags) -> dict[str, Array]:
    """For each name, a 1 in the first chunk of each row that has one of its flags."""
    chunks = episodes.segments.chunks
    gathered = chunks.gather(jnp.concatenate([reduce_any(episodes, x) for x in flags.values()], -1))
    once = chunks.select_local(gathered.any(-1, keepdims=True) & (axis.get_indices(gathered) == 0))
    return dict(zip(flags, jnp.unstack(once.astype(jnp.int32), axis=-1), strict=True))


def _group_by_error(violations: Violations, has_invalid_scalar: Array) -> Flags:
    result: dict[ValidationError, Any] = {error: [] for error in ValidationError}
    result[ValidationError.RATE_OUT_OF_RANGE].append(has_invalid_scalar)
    for check, flags in violations.items():
        result[check.error].append(flags)
    return {f"faults/{error.name.lower()}": x for error, x in result.items()}


def _find_nonfinite(
    episodes: EpisodeMasks, batch: Batch, nodes: BitMask, results_are_finite: Array
) -> Flags:
    """Where the estimate reads a number that is not finite, for each argument."""
    (values, rewards, settings), segments = batch.per_token, episodes.segments

    def flag_chunks(x: Array, is_read: BitMask) -> Array:
        # Any such number reaches the results, so finite results save a pass over the tokens.
        return lax.cond(
            results_are_finite,
            lambda: jnp.zeros_like(x[..., :1], bool),
            lambda: (is_read & ~BitMask.pack(jnp.isfinite(x))).any(),
        )

    result: Flags = {name: [] for name in ("values", "rewards", *EpisodeArguments._fields)}
    result["values"].append(flag_chunks(values, nodes))
    if rewards is not None:
        result["rewards"].append(flag_chunks(rewards, episodes.generated))
    values = values.astype(float_type(values))
    terminal = read_bootstrap(episodes, settings.clock, values, batch.per_episode)
    is_read = segments.ends_chain & take_final(segments, episodes.has_earlier | episodes.generated)
    for name, x in terminal._asdict().items():
        if x is not None:
            from_values = name == "next_value" and episodes.layout.truncated is not None
            result["values" if from_values else name].append(is_read & ~jnp.isfinite(x))
    return {f"nonfinite/{name}": x for name, x in result.items()}
