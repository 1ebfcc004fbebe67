"""The policy gradient of each independent group of episodes, on any layout."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tbgae_jax._src.inputs.arrays import as_integers, as_numbers, float_type, is_traced
from tbgae_jax._src.inputs.host import to_host
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.explicit import keep_sharding
from tbgae_jax._src.layout.layout import Layout, check_episodes
from tbgae_jax._src.layout.program import Output, Program, mark_violations
from tbgae_jax._src.layout.validation import find_layout_violations
from tbgae_jax._src.segments.reduce import broadcast_segments
from tbgae_jax._src.segments.scan import forward_fill_values

_NO_GROUP = np.iinfo(np.int32).max


class Groups(NamedTuple):
    """The independent samples of a batch. Without `group_ids`, each episode is one.

    Attributes:
        indices: Each generated token's group, from 0. It is out of range on other positions.
        sizes: The number of episodes in each group, padded with zeros to a static length.
        is_invalid: Whether the layout has a validation error.
    """

    indices: Array
    sizes: Array
    is_invalid: Array


class _Arguments(NamedTuple):
    group_ids: Any


def find_groups(layout: Layout, group_ids: Any) -> Groups:
    """An episode counts once however many parts it has, and only if it has a generated token."""
    if group_ids is not None:
        group_ids = check_episodes(layout, "group_ids", as_integers("group_ids", group_ids))
    *rows, length = shape = layout.action_mask.shape
    positions = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.int32).reshape(shape)
    batch = Batch(layout, positions, _Arguments(group_ids))
    first_positions, token_group_ids, nan_if_invalid = Program(_label_tokens).run(batch)
    indices, count = _number_episodes(first_positions)
    if is_traced(count):
        per_row = 1 if layout.segment_ids is None else batch.get_num_segments() or length
        capacity = math.prod(rows) * per_row
    else:
        capacity = 1 << int(to_host(count)).bit_length()
    return _join_episodes(indices, count, token_group_ids, nan_if_invalid, capacity=capacity)


def check_scores(layout: Layout, scores: Any) -> Array:
    """`scores` as an array, with or without a leading axis of directions."""
    scores, shape = as_numbers("scores", scores), layout.action_mask.shape
    if shape not in (scores.shape, scores.shape[1:]):
        raise ValueError(
            f"scores has shape {scores.shape}; expected the mask's, {shape}, or "
            f"[K, {', '.join(map(str, shape))}]."
        )
    return scores


@jax.jit
@keep_sharding
def sum_gradients(groups: Groups, advantages: Array, scores: Array) -> Array:
    """`[K, groups]`: Σ advantage × score. One direction at a time, so `scores` is not copied."""
    dtype = float_type(advantages, scores)

    def sum_direction(score: Array) -> Array:
        products = advantages.astype(dtype) * score.astype(dtype)
        return jnp.zeros(groups.sizes.shape, dtype).at[groups.indices].add(products, mode="drop")

    return lax.map(sum_direction, scores if scores.ndim > advantages.ndim else scores[None])


def _label_tokens(episodes: EpisodeMasks, batch: Batch) -> Output:
    """On each generated token, its episode's first position and group id."""
    segments = episodes.segments
    firsts = forward_fill_values(segments, batch.per_token, episodes.first_tokens, inclusive=True)
    if (ids := batch.per_episode.group_ids) is not None:
        if segments.links is not None:
            ids = jnp.broadcast_to(
                ids[..., 0, :] if ids.ndim else ids, segments.links.is_last.shape
            )
            ids = segments.links.take_last_part(ids)[..., None, :]
        ids = broadcast_segments(segments, jnp.broadcast_to(ids, segments.last.shape))
    labels = jax.tree.map(lambda x: jnp.where(episodes.action_mask, x, 0), (firsts, ids))
    violations = find_layout_violations(episodes, reads_turns=False)
    output = mark_violations(episodes, jnp.zeros_like(firsts, jnp.float32), violations)
    return output._replace(per_token=(*labels, output.per_token))


@jax.jit
@keep_sharding
def _number_episodes(firsts: Array) -> tuple[Array, Array]:
    is_first = firsts.ravel() == jnp.arange(1, firsts.size + 1, dtype=jnp.int32)
    ranks = jnp.cumsum(jnp.pad(is_first, (1, 0)), dtype=jnp.int32)
    return jnp.where(firsts > 0, ranks[firsts] - 1, _NO_GROUP), ranks[-1]


@functools.partial(jax.jit, static_argnames="capacity")
@keep_sharding
def _join_episodes(
    indices: Array, count: Array, group_ids: Array | None, nan_if_invalid: Array, *, capacity: int
) -> Groups:
    is_used = jnp.arange(capacity, dtype=jnp.int32) < count
    sizes = is_used.astype(jnp.int32)
    if group_ids is not None and capacity:
        ids = jnp.zeros(capacity, group_ids.dtype).at[indices].set(group_ids, mode="drop")
        _, dense = jnp.unique(jnp.where(is_used, ids, ids[0]), size=capacity, return_inverse=True)
        sizes = jnp.zeros_like(sizes).at[dense].add(sizes)
        indices = dense.at[indices].get(mode="fill", fill_value=_NO_GROUP)
    return Groups(indices, sizes, jnp.isnan(nan_if_invalid).any())
