"""`sweep`: `gae` over a grid of γ and λ, with `vmap`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from tbgae_jax._src.estimators.arguments import prepare_estimate
from tbgae_jax._src.estimators.gae import add_gae_keywords
from tbgae_jax._src.estimators.recursion import Estimate
from tbgae_jax._src.estimators.settings import LengthAdaptive, check_fixed_rate, check_lambda
from tbgae_jax._src.inputs.arrays import ArrayLike, is_traced, read_array
from tbgae_jax._src.inputs.host import debug_only_results
from tbgae_jax._src.inputs.scalars import Rate
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.layout import Layout
from tbgae_jax._src.layout.program import Output, Program, run_compiled


@debug_only_results
@add_gae_keywords("gamma", "lambda_")
def sweep(
    values: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    gammas: Annotated[ArrayLike, "G"],
    lambdas: Annotated[ArrayLike, "L"] | Sequence[LengthAdaptive],
    **keywords: Any,
) -> Estimate:
    """`gae` at every pair of `gammas` and `lambdas`, as `[len(gammas), len(lambdas), ..., T]`.

    `lambdas` holds numbers, or `LengthAdaptive` throughout. Python floats keep their precision.
    The other arguments are those of `gae`.

    Example:
        >>> import tbgae_jax as tb
        >>> advantages, _ = tb.sweep(
        ...     [0.0] * 3, [1, 0, 1], clock="turn", gammas=[0.5, 1], lambdas=[0, 0.5, 1], outcome=1
        ... )
        >>> print(advantages[..., 0])
        [[0.   0.25 0.5 ]
         [0.   0.5  1.  ]]
    """
    all_gammas = [check_fixed_rate("gammas", x) for x in _list_settings("gammas", gammas)]
    all_lambdas = [check_lambda("lambdas", x) for x in _list_settings("lambdas", lambdas)]
    grid = _stack_settings("gammas", all_gammas), _stack_settings("lambdas", all_lambdas)
    first = all_lambdas[0] if isinstance(all_lambdas[0], LengthAdaptive) else 1.0
    program, batch = prepare_estimate(values, action_mask, gamma=1.0, lambda_=first, **keywords)
    output = _run_grid(program, batch := batch.put_on_mesh(), *grid)
    program.raise_on_violation(output.has_violation, batch)
    return output.per_token


@functools.partial(jax.jit, static_argnums=0)
def _run_grid(program: Program, batch: Batch, gammas: Rate, lambdas: Any) -> Output:
    def run_setting(gamma: Rate, lambda_: Rate | LengthAdaptive) -> Output:
        settings = dataclasses.replace(batch.per_token.settings, gamma=gamma, lambda_=lambda_)
        per_token = batch.per_token._replace(settings=settings)
        return run_compiled(program, batch._replace(per_token=per_token))

    output = jax.vmap(jax.vmap(run_setting, (None, 0)), (0, None))(gammas, lambdas)
    return output._replace(has_violation=jax.tree.map(lambda x: x[0, 0], output.has_violation))


def _list_settings(name: str, grid: Any) -> list[Any]:
    if isinstance(grid, LengthAdaptive) or not isinstance(grid, list | tuple):
        array = read_array(name, grid)
        if array.ndim != 1 or isinstance(grid, LengthAdaptive):
            raise ValueError(f"{name} is {grid}; expected a list or a 1-D array of settings.")
        grid = array if is_traced(array) else np.asarray(array)
    return list(grid)


def _stack_settings(name: str, items: list[Any]) -> Any:
    if len({type(x) for x in items}) != 1 or any(map(np.ndim, jax.tree.leaves(items))):
        raise ValueError(f"{name} must hold at least one setting, all scalars and of one kind.")
    if not is_traced(items):
        return jax.tree.map(lambda *x: np.stack(x), *items)
    dtype = jnp.result_type(float)
    items = [x.astype(dtype) if isinstance(x, Rate) else x for x in items]
    return jax.tree.map(lambda *x: jnp.array(x, dtype), *items)
