"""Advantages from the other rollouts of the same prompt, with no critic."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    as_integers,
    as_numbers,
    check_choice,
    float_type,
)
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.layout import Layout, as_layout, check_episodes
from tbgae_jax._src.layout.program import Output, Program, mark_violations
from tbgae_jax._src.layout.validation import find_layout_violations, find_reward_violations
from tbgae_jax._src.scan.axis import shift
from tbgae_jax._src.segments.chunks import gather_segments, select_local_segments
from tbgae_jax._src.segments.reduce import broadcast_segments, segment_sum

Method = Literal["grpo", "dr_grpo", "rloo"]


class _Arguments(NamedTuple):
    outcome: Any
    group_ids: Any
    rollout_ids: Any


def group_advantages(
    outcome: Annotated[ArrayLike, "... S"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    group_ids: Annotated[ArrayLike, "... S"],
    method: Method,
    rollout_ids: Annotated[ArrayLike, "... S"] | None = None,
) -> Annotated[Array, "... T"]:
    """Each episode's outcome relative to its group, on its generated tokens, and 0 elsewhere.

    An episode counts once however many parts it has, and not at all if it has no generated token.
    A group of one rollout gives 0. Pass the whole batch. The result takes no gradient.

    Args:
        outcome: Per episode, as for `gae`.
        action_mask: A `Layout`, or the mask of one episode per row.
        group_ids: Per episode. An integer that the episodes of one group share.
        method: Static. `"dr_grpo"` subtracts the group's mean. `"grpo"` also divides by its
            standard deviation + 1e-6, with `ddof=1`. `"rloo"` subtracts the mean of the group's
            other rollouts.
        rollout_ids: Per episode. The episodes of a group that share this integer count as one
            rollout, by their mean. By default each episode is a rollout.

    Example:
        >>> import tbgae_jax as tb
        >>> mask = [[1, 0], [1, 1], [1, 0]]
        >>> print(tb.group_advantages([1, 0, 5], mask, group_ids=[7, 7, 8], method="dr_grpo"))
        [[ 0.5  0. ]
         [-0.5 -0.5]
         [ 0.   0. ]]
    """
    check_choice("method", method, get_args(Method))
    layout = as_layout(action_mask)
    arguments = _Arguments(
        as_numbers("outcome", outcome),
        as_integers("group_ids", group_ids),
        None if rollout_ids is None else as_integers("rollout_ids", rollout_ids),
    )
    for name, x in arguments._asdict().items():
        if x is not None:
            check_episodes(layout, name, x)
    return Program(_compute_advantages, (("method", method),)).run(Batch(layout, None, arguments))


def _compute_advantages(episodes: EpisodeMasks, batch: Batch, *, method: Method) -> Output:
    segments, arguments = episodes.segments, lax.stop_gradient(batch.per_episode)
    links, row_axis = segments.links, episodes.layout.batch_axis
    is_counted = segments.chunks.gather(segment_sum(segments, episodes.generated) > 0).any(-1)
    is_counted &= True if links is None else links.is_last

    def get_columns(x: Array) -> Array:
        return jnp.broadcast_to(x[..., 0, :] if x.ndim else x, is_counted.shape)

    outcome, *ids = jax.tree.map(get_columns, arguments)
    outcome = gather_segments(outcome.astype(float_type(outcome)), row_axis)
    advantages = _subtract_baselines(
        outcome, *gather_segments((is_counted, *ids), row_axis), method=method
    )
    advantages = select_local_segments(advantages, is_counted.shape, row_axis)
    advantages = advantages if links is None else links.take_last_part(advantages)
    advantages = jnp.broadcast_to(advantages[..., None, :], segments.last.shape)
    advantages = jnp.where(episodes.action_mask, broadcast_segments(segments, advantages), 0)

    violations = find_layout_violations(episodes, reads_turns=False)
    violations |= find_reward_violations(episodes, None, arguments.outcome)
    return mark_violations(episodes, advantages, violations)


def _subtract_baselines(
    outcome: Array,
    is_counted: Array,
    group_ids: Array,
    rollout_ids: Array | None,
    *,
    method: Method,
) -> Array:
    """The advantage of each counted entry of these flat arrays."""
    indices = jnp.arange(outcome.size, dtype=jnp.int32)
    keys = is_counted, group_ids, indices if rollout_ids is None else rollout_ids
    is_counted, group_ids, rollout_ids, order = lax.sort((*keys, indices), num_keys=3)
    starts_group = (
        (group_ids != shift(group_ids)) | (is_counted != shift(is_counted)) | (indices == 0)
    )
    starts_rollout = starts_group | (rollout_ids != shift(rollout_ids))
    # From here on, a group or a rollout is identified by the index of its first entry.
    groups, rollouts = (
        lax.cummax(jnp.where(x, indices, 0)) for x in (starts_group, starts_rollout)
    )

    def sum_by(ids: Array, x: Array) -> Array:
        return jax.ops.segment_sum(x.astype(outcome.dtype), ids, ids.size)[ids]

    def sum_rollouts(x: Array) -> Array:
        return sum_by(groups, jnp.where(starts_rollout, x, 0))

    outcome = outcome[order]
    outcome -= outcome[groups]  # Equal outcomes then give exactly 0, whatever the rounding.
    rollout_means = sum_by(rollouts, outcome) / sum_by(rollouts, jnp.ones_like(outcome))
    count, total = sum_by(groups, starts_rollout), sum_rollouts(rollout_means)
    other_count = jnp.maximum(count - 1, 1)
    baseline = (total - rollout_means) / other_count if method == "rloo" else total / count
    advantages = outcome - baseline
    if method == "grpo":
        advantages /= jnp.sqrt(sum_rollouts((rollout_means - baseline) ** 2) / other_count) + 1e-6
    return jnp.zeros_like(outcome).at[order].set(jnp.where(is_counted & (count > 1), advantages, 0))
