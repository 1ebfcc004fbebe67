"""Checks on settings: the rates γ and λ, and other numbers with a range."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from tbgae_jax._src.inputs.arrays import is_traced, read_array

type Scalar = jax.typing.ArrayLike


class Rate(NamedTuple):
    """A number in [0, 1], or an array of them, with its distance from 1.

    float32 rounds 0.999999 but not 1e-6, so a float64 rate's complement is taken before any cast.
    For other rates it is None until `astype`.
    """

    value: Any
    complement: Any = None

    def astype(self, dtype: DTypeLike) -> Rate:
        """Both numbers, in `dtype`."""
        value = self.value.astype(dtype)
        return Rate(value, 1 - value if self.complement is None else self.complement.astype(dtype))

    def out_of_range(self) -> Array:
        """Where the rate is outside [0, 1], or NaN."""
        below_one = self.value <= 1 if self.complement is None else self.complement >= 0
        return ~((self.value >= 0) & below_one)


def check_rate(name: str, x: Any) -> Rate:
    """A `Rate` of any shape. Only a concrete scalar's range can be checked here."""
    if not isinstance(x, float):
        x = read_array(name, x)
        if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4:
            raise TypeError(
                f"{name} has dtype {x.dtype}, which cannot tell 0.9999 from 1; expected a Python "
                "float or float32. Keep it out of your mixed-precision casts."
            )
        if is_traced(x) or (x.ndim and not isinstance(x, np.ndarray)):
            return Rate(x, 1 - x if x.dtype == jnp.float64 else None)
        if x.ndim:
            return Rate(x) if x.dtype == np.float32 else Rate(x := x.astype(float), 1 - x)
    x = np.float64(x)
    if not 0 <= x <= 1:
        raise ValueError(f"{name} is {x}; expected a number in [0, 1], ends included.")
    return Rate(x, 1 - x)


def check_scalar_rate(name: str, x: Any) -> Rate:
    """A `Rate` that is a single number."""
    rate = check_rate(name, x)
    if rate.value.ndim:
        raise ValueError(f"{name} has an entry of shape {rate.value.shape}; expected numbers.")
    return rate


class Range(NamedTuple):
    """The values that a setting may take, and how an error describes them."""

    lowest: float
    highest: float
    words: str
    lowest_allowed: bool = True

    def check(self, name: str, x: Any) -> Any:
        """`x` as a float64 in the range, or as a traced scalar to test with `excludes`."""
        if not isinstance(x, float):
            x = read_array(name, x)
            if x.ndim:
                raise ValueError(f"{name} has shape {x.shape}; expected a scalar.")
            if is_traced(x):
                return x if x.dtype == jnp.float64 else x.astype(jnp.float32)
        if self.excludes(x := np.float64(x)):
            raise ValueError(f"{name} is {x}; expected {self.words}.")
        return x

    def excludes(self, x: Any) -> Any:
        """Whether `x` is out of the range, or NaN."""
        above = x >= self.lowest if self.lowest_allowed else x > self.lowest
        return (above & (x <= self.highest)) ^ True


NON_NEGATIVE = Range(0, math.inf, "0 or more")
FINITE = Range(0, float(np.finfo(np.float32).max), "a finite number, 0 or more")
POSITIVE = Range(0, math.inf, "a positive number", lowest_allowed=False)
ABOVE_ONE = Range(1, math.inf, "a number above 1", lowest_allowed=False)
