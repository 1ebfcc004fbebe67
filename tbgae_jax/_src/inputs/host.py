"""Looking at results from Python: on the host, and under `jax_debug_nans`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


def to_host(x: Any) -> np.ndarray:
    """All of `x`, also when no one process holds it. Every process must then make the call."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        assert isinstance(x.sharding, NamedSharding)
        x = jax.jit(jnp.copy, out_shardings=x.sharding.update(spec=PartitionSpec()))(x)
    return np.asarray(x)


def debug_only_results[**Args, Result](function: Callable[Args, Result]) -> Callable[Args, Result]:
    """Under `jax_debug_nans`, reports a NaN in the results, and none from the steps before.

    Those steps may read NaN from masked slots, and mark faults with it before they raise.
    """

    @functools.wraps(function)
    def wrapped(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        if not jax.debug_nans.value:
            return function(*args, **kwargs)
        with jax.debug_nans(False):
            result = function(*args, **kwargs)
        return jax.tree.map(jnp.copy, result)

    return wrapped
