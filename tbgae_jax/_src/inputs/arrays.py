"""Turns what callers pass into arrays, and checks their shapes and dtypes."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

type ArrayLike = jax.typing.ArrayLike | Sequence[Any]
"""A JAX or NumPy array, a number, or nested lists."""

MAX_LENGTH = 2**24


def is_traced(arrays: Any) -> bool:
    """Whether any leaf is a tracer, whose entries Python cannot see."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays))


def float_type(*arrays: Array | None) -> jnp.dtype:
    """float64 if one of the arrays has it, and float32 otherwise."""
    wide = any(x is not None and x.dtype == jnp.float64 for x in arrays)
    return jax.dtypes.canonicalize_dtype(jnp.float64 if wide else jnp.float32)


def widen(x: Array) -> Array:
    """`x` as signed integers or floats of 32 bits or more, which the scan can carry."""
    kind = "float" if jnp.issubdtype(x.dtype, jnp.floating) else "int"
    return x.astype(f"{kind}{max(32, 8 * x.dtype.itemsize)}")


def check_choice(name: str, got: Any, choices: Collection[str]) -> None:
    """Refuses a name that is not among `choices`."""
    if not isinstance(got, str) or got not in choices:
        raise ValueError(f"{name} is {got!r}; expected one of {', '.join(map(repr, choices))}.")


def validate_unmasked(name: str, x: Any) -> Any:
    """Raises for a NumPy masked array, or a list of them, whose mask `np.asarray` would drop."""
    if isinstance(x, list | tuple):
        if not {int, float, bool}.issuperset(map(type, x)):
            for item in x:
                validate_unmasked(name, item)
    elif isinstance(x, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a NumPy masked array, whose mask would be lost; expected a plain array. "
            "Call .filled(0) on it, and leave those positions out of the mask."
        )
    return x


def read_array(name: str, x: Any) -> Any:
    """`x` as an array of real numbers, with its entries unchanged.

    Host data stays on the host, as a copy: JAX reads it later, after the call has returned.
    """
    if x is None:
        raise TypeError(f"{name} is None; expected numbers.")
    if hasattr(x, "action_mask"):
        raise TypeError(
            f"{name} is a layout; expected an array here. A layout goes in place of the mask."
        )
    if not isinstance(x, Array):
        validate_unmasked(name, x)
        try:
            x = jnp.asarray(x) if is_traced(x) else np.asarray(x).copy()
        except ValueError as error:
            raise ValueError(
                f"{name} is ragged; expected rows of one length. Pad them, or use tb.collate."
            ) from error
    if x.dtype.kind not in "biuf" and not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} has dtype {x.dtype}; expected an array of real numbers.")
    return x


def as_numbers(name: str, x: Any) -> Array:
    """An array of quantities. Integers that JAX would wrap around become floats."""
    x = read_array(name, x)
    return x.astype(np.float32) if _would_wrap(x) else x


def as_exact(name: str, x: Any) -> Array:
    """An array whose entries are only moved, and must come back as they are."""
    x = read_array(name, x)
    if _would_wrap(x):
        raise ValueError(
            f"{name} runs from {x.min()} to {x.max()}, which JAX would wrap around to 32 bits. "
            "Cast quantities to float. Keep ids on the host, or turn on jax_enable_x64."
        )
    return x


def _would_wrap(x: Array) -> bool:
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "iu" or x.itemsize < 8 or not x.size:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
    return not limits.min <= x.min() <= x.max() <= limits.max


def as_integers(name: str, x: Any) -> Array:
    """An array of integers. Concrete ones must fit in int32."""
    x = read_array(name, x)
    if not x.size or (np.can_cast(x.dtype, np.int32) and x.dtype != bool):
        return x
    if x.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {x.dtype}; expected integers. Cast it to int32.")
    lowest, highest = x.min(), x.max()
    if not is_traced(lowest) and max(-int(lowest), int(highest)) >= 2**31:
        raise ValueError(
            f"{name} runs from {lowest} to {highest}; expected numbers that fit in int32."
        )
    return x


def check_rows(name: str, x: Array) -> Array:
    """Refuses an array that cannot be rows of tokens, `[..., T]`."""
    if not x.ndim:
        raise ValueError(f"{name} is a scalar; expected [..., T], with time last.")
    if x.ndim > 2 and x.shape[-1] == 1 < x.shape[-2]:
        raise ValueError(
            f"{name} has shape {x.shape}, which would mean rows of one token; expected [..., T]. "
            f"Drop the last axis of each such array: {name}[..., 0]."
        )
    if x.shape[-1] > MAX_LENGTH:
        raise ValueError(
            f"{name} has rows of {x.shape[-1]:,} positions; the limit is {MAX_LENGTH:,}. "
            "Cut them into several rows, and link those with next_segment in a tb.Layout."
        )
    return x


def check_same_shape(name: str, x: Array, other: str, shape: tuple[int, ...]) -> Array:
    """Refuses a per-token array that lacks `shape`, the shape of the argument `other`."""
    if x.shape == shape:
        return x
    fix = "Give one entry per position."
    if x.shape == (*shape, 1) or shape == (*x.shape, 1):
        fix = f"Drop the last axis: {name if x.ndim > len(shape) else other}[..., 0]."
    elif x.shape == shape[::-1]:
        fix = "One is the transpose of the other: put time on the axis that this function expects."
    elif x.ndim == len(shape) and x.shape[:-1] == shape[:-1] and abs(x.shape[-1] - shape[-1]) == 1:
        amount = "long" if x.shape[-1] > shape[-1] else "short"
        fix = f"{name} is one entry too {amount}: if you shift or trim one array, do so to all."
    raise ValueError(
        f"{name} has shape {x.shape} but {other} has shape {shape}; expected the same shape "
        f"for both. {fix}"
    )


def same_shaped(**given: Any) -> list[Array]:
    """Arrays of numbers with the shape of the first, for an elementwise function."""
    arrays = {name: as_numbers(name, x) for name, x in given.items()}
    first, like = next(iter(arrays.items()))
    if not like.ndim:
        raise ValueError(f"{first} is a scalar; expected [..., T], with time last.")
    return [check_same_shape(name, x, first, like.shape) for name, x in arrays.items()]


def check_per_episode(name: str, x: Array, rows: tuple[int, ...], *, packed: bool) -> Array:
    """Refuses an array that is not a scalar or `rows`, or in packed rows `[*rows, S]`."""
    if packed and (x.ndim == 0 or x.shape[:-1] != rows):
        expected = ", ".join([*map(str, rows), "S"])
        fix = "One number per row would reach every episode in it."
        fix = fix if x.ndim <= len(rows) else f"Drop the extra axes: {name}[..., 0]."
        raise ValueError(
            f"{name} has shape {x.shape}; with segment_ids, expected [{expected}], with column "
            f"s - 1 for episode s. {fix}"
        )
    if not packed and x.shape not in ((), rows):
        fix = ""
        if x.shape == (*rows, 1):
            fix = f" Drop the last axis: {name}[..., 0]."
        elif name == "outcome":
            fix = " Pass per-token rewards as rewards, and give segment_ids for packed rows."
        raise ValueError(
            f"{name} has shape {x.shape}; expected a scalar or one number per row, {rows}.{fix}"
        )
    return x
