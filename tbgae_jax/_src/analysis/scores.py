"""Derivatives of a policy's log-probabilities along random directions in parameter space."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def sample_scores[Params](
    compute_log_probs: Callable[[Params], Annotated[Array, "B T"]],
    params: Params,
    key: Array,
    *,
    direction_count: int = 32,
) -> Annotated[Array, "K B T"]:
    """The `scores` of `recommend_settings`: `jax.jvp` along K Gaussian directions, one at a time.

    The same `key` gives the same directions, so the results of micro-batches can be concatenated
    along axis 1. Each call compiles, so call it under `jax.jit` to reuse the program.

    Args:
        compute_log_probs: Gives the log-probability of each position's token. It must support
            forward-mode differentiation, which a `jax.custom_vjp` attention kernel does not.
        params: A pytree of the trained parameters. Only its floating-point arrays vary.
        key: A JAX random key.
        direction_count: Static. K.

    Example:
        >>> import jax
        >>> import tbgae_jax as tb
        >>> logits, key = jax.numpy.zeros((2, 5)), jax.random.key(0)
        >>> tb.sample_scores(jax.nn.log_sigmoid, logits, key).shape
        (32, 2, 5)
    """
    if isinstance(direction_count, bool) or not isinstance(direction_count, int | np.integer):
        raise TypeError(f"direction_count is {direction_count!r}; expected a static integer.")
    if direction_count < 1:
        raise ValueError(f"direction_count is {direction_count}; expected 1 or more.")
    leaves, structure = jax.tree.flatten(params)
    variables = {index: jnp.asarray(x) for index, x in enumerate(leaves) if _is_float(x)}
    if not variables:
        raise ValueError("params has no floating-point array; expected the trained parameters.")

    def compute_from_variables(variables: dict[int, Array]) -> Array:
        merged = [variables.get(index, x) for index, x in enumerate(leaves)]
        return compute_log_probs(jax.tree.unflatten(structure, merged))

    def differentiate(direction_index: Array) -> Array:
        keys = jax.random.split(jax.random.fold_in(key, direction_index), len(variables))
        direction = {
            index: jax.random.normal(k, x.shape, x.dtype, out_sharding=_get_explicit_sharding(x))
            for k, (index, x) in zip(keys, variables.items(), strict=True)
        }
        return jax.jvp(compute_from_variables, (variables,), (direction,))[1]

    return lax.map(differentiate, jnp.arange(direction_count))


def _is_float(x: Any) -> bool:
    return isinstance(x, float) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating))


def _get_explicit_sharding(x: Array) -> jax.NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None
