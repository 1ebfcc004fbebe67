"""Validates the arguments of `gae`, for every function that takes them."""

from typing import Any, get_args

import numpy as np
from jax import Array

from tbgae_jax._src.estimators.recursion import TokenArguments, compute_estimate
from tbgae_jax._src.estimators.settings import LengthAdaptive, Settings, check_settings
from tbgae_jax._src.estimators.terminal import EpisodeArguments
from tbgae_jax._src.inputs.arrays import as_numbers, check_choice, check_rows
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.layout import Layout, as_layout, check_episodes, check_tokens
from tbgae_jax._src.layout.program import Program
from tbgae_jax._src.scan.backends import Implementation


def prepare_estimate(
    values: Any,
    action_mask: Any,
    *,
    clock: Any,
    gamma: Any,
    lambda_: Any,
    rewards: Any = None,
    turn_ends: Any = None,
    segment_ids: Any = None,
    stop_gradient: Any = True,
    implementation: Any = "auto",
    **per_episode: Any,
) -> tuple[Program, Batch]:
    """The static arguments as a program, and the others as its batch."""
    check_choice("implementation", implementation, get_args(Implementation))
    if not isinstance(stop_gradient, bool | np.bool_):
        raise TypeError(
            f"stop_gradient is {stop_gradient!r}; expected True or False, static under jit."
        )
    values = check_rows("values", as_numbers("values", values))
    if values.dtype == bool:
        raise TypeError("values has dtype bool; expected floats. It comes before action_mask.")
    layout = as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids)
    rewards = None if rewards is None else as_numbers("rewards", rewards)
    _validate_shapes(values, rewards, layout)
    settings = check_settings(clock, gamma, lambda_, values.shape)
    terminal = EpisodeArguments._make(
        None
        if (x := per_episode.get(name)) is None
        else check_episodes(layout, name, as_numbers(name, x))
        for name in EpisodeArguments._fields
    )
    if terminal.outcome is None and rewards is None:
        raise ValueError(
            "Got neither outcome nor rewards; expected at least one. Pass outcome for one reward "
            "per episode, or rewards for one per token."
        )
    _validate_truncation(layout, settings, terminal)
    settings.clock.check_transitions(layout)
    program = Program(compute_estimate, (("stop_gradient", stop_gradient),), implementation)
    return program, Batch(layout, TokenArguments(values, rewards, settings), terminal)


def _validate_shapes(values: Array, rewards: Array | None, layout: Layout) -> None:
    """The two most common mistakes get messages of their own."""
    shape, rows = layout.action_mask.shape, layout.action_mask.shape[:-1]
    if values.shape == (*rows, shape[-1] + 1):
        raise ValueError(
            f"values has shape {values.shape} but action_mask has shape {shape}; expected the "
            "same [..., T] for both. Unlike in rlax, nothing has T + 1 entries: pass "
            "values[..., :-1], and values[..., -1] as next_value."
        )
    check_tokens(layout, "values", values)
    if rewards is None or rewards.shape == shape:
        return
    has_columns = rewards.shape[:-1] == rows and rewards.shape[-1:] < (shape[-1] - 1,)
    if has_columns or rewards.shape in ((), rows, (*rows, 1)):
        raise ValueError(
            f"rewards has shape {rewards.shape}; expected one reward per token, {shape}. Pass "
            "one reward per episode as outcome."
        )
    check_tokens(layout, "rewards", rewards)


def _validate_truncation(layout: Layout, settings: Settings, terminal: EpisodeArguments) -> None:
    if terminal.next_value is not None and layout.truncated is not None:
        raise ValueError(
            "Got next_value with a layout that has truncated; expected one of them. With "
            "truncated, the bootstrap value is read from values."
        )
    if terminal.next_advantage is not None and terminal.next_value is None:
        raise ValueError("Got next_advantage without next_value; pass the successor's value too.")
    if terminal.next_advantage is not None and isinstance(settings.lambda_, LengthAdaptive):
        raise ValueError(
            "Got next_advantage with LengthAdaptive, which must see the whole episode. Pass a "
            "fixed lambda_, or link the parts with next_segment in a tb.Layout."
        )
    bootstraps = terminal.next_value is not None or layout.truncated is not None
    if bootstraps and settings.clock.reads_turns and layout.turn_ends is None:
        raise ValueError(
            f"Got {'next_value' if layout.truncated is None else 'truncated'} without turn_ends "
            "under the turn clock, and a mask cannot tell a finished turn from a truncated one. If "
            "every turn is finished, use tb.find_turn_ends(action_mask, segment_ids=segment_ids), "
            "as the turn_ends of your layout or of this call."
        )
