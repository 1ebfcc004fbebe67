"""The recursion: from a clock's masks to affine maps, and from their scan to an estimate."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.estimators.settings import Settings
from tbgae_jax._src.estimators.terminal import compute_terminal_return, read_bootstrap
from tbgae_jax._src.estimators.transitions import Transition, find_transitions
from tbgae_jax._src.inputs.arrays import float_type
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.program import Output
from tbgae_jax._src.layout.validation import (
    find_layout_violations,
    find_reward_violations,
    reduce_any,
)
from tbgae_jax._src.scan.affine import Affine
from tbgae_jax._src.segments.scan import Recurrence, segment_scan


class Estimate(NamedTuple):
    """Advantages and value targets, each with the shape of `values`.

    Attributes:
        advantages: A = U − V on generated tokens, and exactly 0 elsewhere.
        targets: U on the clock's nodes, and exactly 0 elsewhere.
    """

    advantages: Array
    targets: Array


class TokenArguments(NamedTuple):
    """The per-token arguments. The settings belong here, since rates may be per position."""

    values: Array
    rewards: Array | None
    settings: Settings


def build_transition_map(value: Array, rates: Transition, decays: Array) -> Affine:
    """The map from a node's target U to what the transition into it returns: G·((1 − L)·V + L·U).

    Where no transition decays this is the identity, so skipped positions need no other treatment.
    """
    return Affine(
        offset=rates.value_weight * jnp.where(decays, value, 0),
        one_minus_slope=jnp.where(decays, rates.one_minus_decay, 0),
    )


def compute_estimate(episodes: EpisodeMasks, batch: Batch, *, stop_gradient: bool) -> Output:
    """Solves U[j] = r[j] + G·((1 − L)·V[j+1] + L·U[j+1]) backwards, then takes A = U − V."""
    batch = lax.stop_gradient(batch) if stop_gradient else batch
    values, rewards, settings = batch.per_token
    clock, dtype = settings.clock, float_type(values, rewards)
    values, masks = values.astype(dtype), clock.get_masks(episodes)
    into_nodes, out_of_episodes = find_transitions(episodes, masks, settings, dtype)
    terminal = read_bootstrap(episodes, clock, values, batch.per_episode)

    violations = find_layout_violations(episodes, reads_turns=clock.reads_turns)
    violations |= find_reward_violations(episodes, rewards, terminal.outcome)
    violations |= settings.find_violations(masks)
    has_violation = reduce_any(episodes, violations.values())

    recurrence = Recurrence(
        step=build_transition_map,
        inputs=(values, into_nodes, masks.decays_into),
        added=None if rewards is None else rewards.astype(dtype),
        added_mask=None if rewards is None else episodes.layout.action_mask.astype(bool),
        reverse=True,
    )
    targets = segment_scan(
        episodes.segments,
        recurrence,
        initial=compute_terminal_return(episodes, masks, out_of_episodes, terminal),
        mask=masks.nodes,
        invalid=has_violation | settings.has_invalid_scalar(),
    )
    advantages = jnp.where(episodes.action_mask, targets - values, 0)
    return Output(Estimate(advantages, targets), violations, has_violation if violations else None)
