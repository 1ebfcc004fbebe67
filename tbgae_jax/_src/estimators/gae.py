"""`gae`: the main call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from tbgae_jax._src.estimators.arguments import prepare_estimate
from tbgae_jax._src.estimators.clocks import Clock
from tbgae_jax._src.estimators.recursion import Estimate
from tbgae_jax._src.estimators.settings import LengthAdaptive
from tbgae_jax._src.inputs.arrays import ArrayLike
from tbgae_jax._src.inputs.scalars import Scalar
from tbgae_jax._src.layout.layout import Layout
from tbgae_jax._src.scan.backends import Implementation


def gae(
    values: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    clock: Clock,
    gamma: Scalar | Annotated[ArrayLike, "... T"],
    lambda_: Scalar | Annotated[ArrayLike, "... T"] | LengthAdaptive,
    outcome: Annotated[ArrayLike, "... S"] | None = None,
    rewards: Annotated[ArrayLike, "... T"] | None = None,
    turn_ends: Annotated[ArrayLike, "... T"] | None = None,
    segment_ids: Annotated[ArrayLike, "... T"] | None = None,
    next_value: Annotated[ArrayLike, "... S"] | None = None,
    next_advantage: Annotated[ArrayLike, "... S"] | None = None,
    stop_gradient: bool = True,
    implementation: Implementation = "auto",
) -> Estimate:
    """Advantages and value targets for multi-turn episodes.

    With (G, L) = (γ, λ) on a transition that decays and (1, 1) on any other, from node j::

        δ[j] = r[j] + G·V[j+1] − V[j]
        A[j] = δ[j] + G·L·A[j+1]
        U[j] = A[j] + V[j]

    Time is the last axis, after any batch axes. A per-episode argument is a scalar or `[...]`.
    With `segment_ids` it is `[..., S]`, with column s − 1 for episode s.

    Args:
        values: The critic's estimate before each token is sampled.
        action_mask: 1 on generated tokens, or a `Layout`. Not a loss mask, which may have holes.
        clock: Static. `"all_token"` decays at every position from an episode's first generated
            token to its last, `"skip_observation"` at every generated token, and `"turn"` only
            on leaving a turn.
        gamma: The discount on a transition that decays, in [0, 1]. A Python float keeps its
            precision. With the shape of `values`, entry t is for the transition out of position t.
        lambda_: The trace decay on such a transition, given like `gamma`, or `LengthAdaptive`.
        outcome: Per episode. The reward at its last generated token.
        rewards: Rewards on generated tokens, added to `outcome`. One of the two is required.
        turn_ends: 1 on each turn's last generated token. By default each run of generated tokens
            is a turn. Only the turn clock reads it.
        segment_ids: For packed rows: contiguous episodes with ids from 1, and 0 on padding.
        next_value: Per episode. The critic's value of the state where a truncated episode was cut
            off: V of the node after its last generated token. The turn clock then needs
            `turn_ends`, and decays only after a finished turn.
        next_advantage: Per episode. A of that node, to continue a trace exactly.
        stop_gradient: Static. False makes the result differentiable in the numbers above.
        implementation: Static. `"associative_scan"` is the reference, with one affine map per
            token. `"blocked"` is the tuned backend, which `"auto"` selects on a CPU, GPU or TPU.

    Returns:
        `(advantages, targets)`, in float32 unless `values` or `rewards` is float64.

    Raises:
        ValueError: For a wrong shape or setting, and for invalid concrete data, such as a
            reward on an observation. Under `jit`, invalid data makes both results NaN on every
            generated token of its row.
        TypeError: For a wrong dtype.

    Example:
        >>> import tbgae_jax as tb
        >>> values, mask = [0.2, 0.4, 9.0, 0.5, 0.8], [1, 1, 0, 1, 1]
        >>> result = tb.gae(values, mask, clock="turn", gamma=0.9, lambda_=0.8, outcome=1.0)
        >>> print(result.targets.round(2))
        [0.81 0.81 0.   1.   1.  ]
    """
    program, batch = prepare_estimate(
        values,
        action_mask,
        clock=clock,
        gamma=gamma,
        lambda_=lambda_,
        outcome=outcome,
        rewards=rewards,
        turn_ends=turn_ends,
        segment_ids=segment_ids,
        next_value=next_value,
        next_advantage=next_advantage,
        stop_gradient=stop_gradient,
        implementation=implementation,
    )
    return program.run(batch)


def add_gae_keywords[Function: Callable[..., Any]](
    *excluded: str,
) -> Callable[[Function], Function]:
    """Makes a function's `**keywords` those of `gae`, in `help()` and for a misspelt name."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        shared = inspect.signature(gae).parameters.values()
        parameters += [x for x in shared if x.kind == x.KEYWORD_ONLY and x.name not in excluded]
        signature = signature.replace(parameters=parameters)

        @functools.wraps(function)
        def wrapped(*args: Any, **keywords: Any) -> Any:
            signature.bind(*args, **keywords)
            return function(*args, **keywords)

        wrapped.__signature__ = signature  # type: ignore[attr-defined]
        return wrapped

    return decorate
