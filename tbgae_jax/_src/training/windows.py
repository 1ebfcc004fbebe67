"""Fixed windows of multi-turn episodes, with done flags."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.estimators.clocks import Clock, check_clock
from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    as_numbers,
    check_per_episode,
    check_rows,
    float_type,
    same_shaped,
)
from tbgae_jax._src.inputs.host import debug_only_results
from tbgae_jax._src.inputs.masks import check_mask, nan_where, non_binary
from tbgae_jax._src.layout.explicit import keep_sharding
from tbgae_jax._src.layout.layout import Layout, get_mask
from tbgae_jax._src.scan import axis
from tbgae_jax._src.scan.bitmask import BitMask


@debug_only_results
def split_episodes(
    dones: Annotated[ArrayLike, "... T"],
    *,
    last_value: Annotated[ArrayLike, "..."],
    clock: Clock,
    values: Annotated[ArrayLike, "... T"] | None = None,
    action_mask: Annotated[ArrayLike, "... T"] | Layout | None = None,
) -> tuple[Annotated[Array, "... T"], Annotated[Array, "... T"]]:
    """`segment_ids` and `next_value` for a window of tokens that holds several episodes.

    For one step per position, as in Gymnasium, use `step_gae`.

    Args:
        dones: 1 on the last position of each episode, in time order.
        last_value: The critic's value after the window. Only an unfinished episode is
            bootstrapped with it.
        clock: That of your `gae`. The all-token clock bootstraps from the first observation after
            the last generated token, if the window holds it, so it needs the next two.
        values: The pre-token values.
        action_mask: 1 on generated tokens, or a `Layout` in time order.

    Returns:
        `segment_ids`, and `next_value` with T columns, since each position may end an episode.
        Under `jit`, a flag other than 0 or 1 makes its row's `next_value` NaN.

    Example:
        >>> import tbgae_jax as tb
        >>> print(*tb.split_episodes([0, 1, 0], last_value=5.0, clock="turn"))
        [1 1 2] [0. 5. 0.]
    """
    dones = check_mask("dones", check_rows("dones", as_numbers("dones", dones)))
    last_value = as_numbers("last_value", last_value)
    check_per_episode("last_value", last_value, dones.shape[:-1], packed=False)
    if isinstance(action_mask, Layout) and action_mask.order != "contiguous":
        raise ValueError(f"The layout's order is {action_mask.order!r}; expected time order.")
    if not check_clock(clock).reads_observations:
        return _split(dones, last_value, None, None)
    if values is None or action_mask is None:
        raise ValueError(f"clock={clock!r} needs values and action_mask, to find its bootstrap.")
    _, values, mask = same_shaped(dones=dones, values=values, action_mask=get_mask(action_mask))
    return _split(dones, last_value, values, check_mask("action_mask", mask))


@jax.jit
@keep_sharding
def _split(
    dones: Array, last_value: Array, values: Array | None, mask: Array | None
) -> tuple[Array, Array]:
    ends, dtype = dones.astype(bool).astype(jnp.int32), float_type(last_value, values)
    if not dones.size:
        return ends, ends.astype(dtype)
    ids = BitMask.pack(dones).count_before() + 1
    last_value = jnp.broadcast_to(last_value.astype(dtype), dones.shape[:-1])[..., None]
    invalid = non_binary(dones)
    if values is not None and mask is not None:
        successor = BitMask.pack(mask).find_edge(last=True) + 1
        in_window = axis.take(values.astype(dtype), successor)
        last_value = jnp.where(successor < dones.shape[-1], in_window, last_value)
        invalid |= non_binary(mask)
    unfinished = (axis.get_indices(ids) == ids[..., -1:] - 1) & (ends[..., -1:] == 0)
    return ids, nan_where(invalid.any(-1, keepdims=True), jnp.where(unfinished, last_value, 0))
