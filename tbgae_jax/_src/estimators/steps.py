"""`step_gae`: standard GAE for a window of steps from environments that reset."""

from __future__ import annotations

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tbgae_jax._src.estimators.recursion import Estimate
from tbgae_jax._src.estimators.settings import check_fixed_rate, check_rate_shapes
from tbgae_jax._src.estimators.transitions import Transition
from tbgae_jax._src.inputs.arrays import (
    MAX_LENGTH,
    ArrayLike,
    check_rows,
    float_type,
    is_traced,
    same_shaped,
)
from tbgae_jax._src.inputs.host import debug_only_results, to_host
from tbgae_jax._src.inputs.masks import nan_where, non_binary
from tbgae_jax._src.inputs.scalars import Scalar
from tbgae_jax._src.layout.errors import Check, ValidationError
from tbgae_jax._src.layout.explicit import keep_sharding
from tbgae_jax._src.layout.report import find_first_violation
from tbgae_jax._src.scan.affine import Affine, AffineRow
from tbgae_jax._src.scan.backends import scan_row


class Steps(NamedTuple):
    """The arrays of `step_gae`."""

    values: Array
    rewards: Array
    next_values: Array
    terminated: Array
    truncated: Array
    valid: Array | None = None


@debug_only_results
def step_gae(
    values: Annotated[ArrayLike, "T ..."],
    rewards: Annotated[ArrayLike, "T ..."],
    *,
    next_values: Annotated[ArrayLike, "T ..."],
    terminated: Annotated[ArrayLike, "T ..."],
    truncated: Annotated[ArrayLike, "T ..."],
    gamma: Scalar | Annotated[ArrayLike, "T ..."],
    lambda_: Scalar | Annotated[ArrayLike, "T ..."],
    valid: Annotated[ArrayLike, "T ..."] | None = None,
    time_axis: int = 0,
) -> Estimate:
    """Standard GAE for environments that reset, with Gymnasium's two flags::

        δ[t] = r[t] + γ·next_values[t] − V[t]      without next_values where terminated
        A[t] = δ[t] + γλ·A[t+1]                    without A[t+1] at either flag

    The trace also stops at the window's end. The result takes no gradient.

    Args:
        values: V of the observation that step t starts from.
        rewards: The reward for step t.
        next_values: V of the observation that step t led to, before any reset.
        terminated: 1 where the episode ended. It wins where both flags are set.
        truncated: 1 where the episode was cut off, as by a time limit.
        gamma: The discount, in [0, 1]: a scalar, or one per step.
        lambda_: The trace decay, given like `gamma`.
        valid: 0 on steps to leave out, such as Gymnasium's reset steps. They get zeros.
        time_axis: Static. The axis of time, in every array.

    Raises:
        ValueError: For a flag other than 0 or 1, or a rate out of range. Under `jit` that
            environment's results are NaN.

    Example:
        >>> import tbgae_jax as tb
        >>> _, targets = tb.step_gae(
        ...     [0.0, 0.0, 0.0],
        ...     [1.0, 1.0, 1.0],
        ...     next_values=[0.0, 9.0, 4.0],
        ...     terminated=[0, 1, 0],
        ...     truncated=[0, 0, 0],
        ...     gamma=0.5,
        ...     lambda_=1.0,
        ... )
        >>> print(targets)
        [1.5 1.  3. ]
    """
    arrays = dict(values=values, rewards=rewards, next_values=next_values)
    arrays |= dict(terminated=terminated, truncated=truncated)
    steps = Steps(*same_shaped(**arrays, **({} if valid is None else {"valid": valid})))
    rates = Transition(check_fixed_rate("gamma", gamma), check_fixed_rate("lambda_", lambda_))
    shape = steps.values.shape
    check_rate_shapes(rates._asdict(), shape)
    axis = np.lib.array_utils.normalize_axis_index(time_axis, len(shape), "time_axis") - len(shape)
    if axis == -1:
        check_rows("values", steps.values)
    if shape[axis] > MAX_LENGTH:
        raise ValueError(f"values has {shape[axis]:,} steps; the limit is {MAX_LENGTH:,}.")
    result, has_violation = _estimate_steps(steps, rates, axis=axis)
    if has_violation is not None and not is_traced(has_violation) and to_host(has_violation).any():
        check, index = find_first_violation(
            _find_violations(*jax.tree.map(to_host, (steps, rates)))
        )
        raise ValueError(check.error.value.format(argument=check.argument, at=f"at {tuple(index)}"))
    return result


def _find_violations(steps: Steps, rates: Transition) -> dict[Check, Array]:
    valid, result = True if steps.valid is None else steps.valid.astype(bool), {}
    for name in ("valid", "terminated", "truncated"):
        if (x := getattr(steps, name)) is not None and x.dtype != bool:
            result[Check(ValidationError.MASK_NOT_BINARY, name)] = non_binary(x) & valid
    for name, rate in rates._asdict().items():
        if rate.value.ndim:
            result[Check(ValidationError.RATE_OUT_OF_RANGE, name)] = rate.out_of_range() & valid
    return result


@functools.partial(jax.jit, static_argnames="axis")
@keep_sharding
def _estimate_steps(steps: Steps, rates: Transition, *, axis: int) -> tuple[Estimate, Array | None]:
    steps, rates = lax.stop_gradient((steps, rates))
    dtype = float_type(steps.values, steps.rewards, steps.next_values)
    values, rewards, next_values = (x.astype(dtype) for x in steps[:3])
    if not values.size:
        return Estimate(values, values), None
    violations, has_violation = _find_violations(steps, rates), None
    invalid = jnp.array([x.out_of_range() for x in rates if not x.value.ndim], bool).any()
    if violations:
        has_violation = jax.tree.reduce(jnp.logical_or, violations).any(axis, keepdims=True)
        invalid |= has_violation

    rates = Transition(*(rate.astype(dtype) for rate in rates))
    valid = jnp.asarray(True if steps.valid is None else steps.valid.astype(bool))
    terminated = steps.terminated.astype(bool)
    residuals = rewards + jnp.where(terminated, 0, rates.gamma.value * next_values) - values
    stops = (terminated | steps.truncated.astype(bool) | ~valid).astype(jnp.uint8)
    inputs = jnp.where(valid, residuals, 0), rates.one_minus_decay, stops

    def compute_advantage(
        carry: Array, inputs: tuple[Array, ...], invalid: Array, valid: Array
    ) -> Array:
        return jnp.where(valid, nan_where(invalid, _build_step_map(*inputs)(carry)), 0)

    scan = scan_row(AffineRow(_build_step_map, inputs, values.shape[axis], True, axis), "auto")
    advantages = scan.solve(None, compute_advantage, inputs, invalid, valid)
    return Estimate(advantages, jnp.where(valid, advantages + values, 0)), has_violation


def _build_step_map(residual: Array, one_minus_decay: Array, stops: Array) -> Affine:
    """The map from A[t+1] to A[t]. A CPU reads `stops` faster as bytes than as booleans."""
    return Affine(residual, one_minus_decay, stops != 0)
