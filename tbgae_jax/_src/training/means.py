"""Weights that turn per-token losses into a mean over the whole batch."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Annotated, Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    check_choice,
    same_shaped,
)
from tbgae_jax._src.inputs.host import debug_only_results
from tbgae_jax._src.inputs.masks import check_mask, check_weights, on_mask, read_weights
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.errors import rename_argument
from tbgae_jax._src.layout.layout import Layout, replace_unchecked, resolve_layout
from tbgae_jax._src.layout.program import run_per_token
from tbgae_jax._src.scan.bitmask import BitMask, count_nonzero
from tbgae_jax._src.segments.chunks import maybe_psum
from tbgae_jax._src.segments.reduce import broadcast_segments, segment_sum, select_chain_ends
from tbgae_jax._src.training.pool import pool_tokens

Mean = Literal["token", "episode", "episode_sum"]


@debug_only_results
def loss_weights(
    mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    mean: Mean,
    weights: Annotated[ArrayLike, "... T"] | None = None,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
    layout: Layout | None = None,
    axis_name: Hashable | None = None,
) -> Annotated[Array, "... T"]:
    """Float32 weights that make `(result * losses).sum()` a mean over the whole batch.

    Compute them once, and slice them with the batch. The sums of its micro-batches or shards
    then add up to one loss and one gradient, however it is split.

    Args:
        mask: A `Layout`, or the loss mask. Either may have holes that `gae`'s mask must not.
        mean: `"token"` weighs all tokens alike. `"episode"` is the mean over episodes of their
            means, and `"episode_sum"` of their sums. Both count the episodes that have a token on
            the mask.
        weights: Each token counts that many times, and not at all at 0. With `token_weights`, the
            token mean counts a token that several paths share once.
        segment_ids: For packed rows. The token mean does not read it.
        layout: The layout of a `mask` that is an array.
        axis_name: Inside `shard_map` or `pmap`, the axes that split the rows.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.loss_weights([[1, 1], [1, 0], [0, 0]], mean="episode").ravel())
        [0.25 0.25 0.5  0.   0.   0.  ]
    """
    check_choice("mean", mean, get_args(Mean))
    if isinstance(mask, Layout):
        if layout is not None:
            raise ValueError("Got layout beside a mask that is a Layout; expected one of them.")
        mask, layout = mask.action_mask, mask
    (mask,) = same_shaped(mask=mask)
    if weights is not None:
        weights = check_weights(same_shaped(mask=mask, weights=weights)[1], mask)
    if mean != "token" or layout is not None or segment_ids is not None:
        layout = resolve_layout("mask", mask, layout, segment_ids)
    if layout is None or mean == "token":
        return _token_weights(check_mask("mask", mask), weights, axis_name)
    # A loss mask need not agree with the other flags.
    removed = dict.fromkeys(("turn_ends", "valid", "truncated"))
    num_segments = Batch(layout).get_num_segments()
    layout = replace_unchecked(layout, action_mask=mask, num_segments=num_segments, **removed)
    with rename_argument("action_mask", "mask"):
        return run_per_token(
            _compute_episode_weights,
            layout,
            weights,
            reads_turns=False,
            mean=mean,
            axis_name=axis_name,
        )


@functools.partial(jax.jit, static_argnums=2)
def _token_weights(mask: Array, weights: Any, axis_name: Hashable | None) -> Array:
    if weights is None:
        weights, total = 1, count_nonzero(mask.astype(bool))
    else:
        total = (weights := read_weights(weights, mask, jnp.float32)).sum()
    total = maybe_psum(total, axis_name)
    return on_mask(weights / jnp.where(total == 0, 1, total), mask).astype(jnp.float32)


def _compute_episode_weights(
    episodes: EpisodeMasks, weights: Array | None, *, mean: Mean, axis_name: Hashable | None
) -> Array:
    segments, is_counted = episodes.segments, episodes.generated
    if weights is not None:
        weights = read_weights(weights, episodes.action_mask, jnp.float32)
        is_counted = BitMask.pack(weights)
    token_counts = segment_sum(segments, is_counted)
    has_tokens = (select_chain_ends(segments, token_counts) > 0).astype(jnp.int32)
    episode_count = maybe_psum(episodes.sum_batch(has_tokens), axis_name).astype(jnp.float32)
    if weights is not None:
        totals = pool_tokens(episodes, weights, "episode", "sum") if mean == "episode" else 1
        return jnp.where(weights == 0, 0, weights / (episode_count * totals))
    result = 1 / episode_count
    if mean == "episode":
        result = broadcast_segments(segments, 1 / (episode_count * token_counts.astype("float32")))
    return jnp.where(episodes.action_mask, result, 0)
