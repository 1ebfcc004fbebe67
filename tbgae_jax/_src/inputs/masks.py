"""Masks: arrays of any dtype whose entries are 0 or 1."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tbgae_jax._src.inputs.arrays import is_traced


def non_binary(mask: Array) -> Array:
    """Where a mask has an entry other than 0 or 1."""
    return jnp.zeros_like(mask) if mask.dtype == bool else (mask != 0) & (mask != 1)


def check_mask(name: str, mask: Array) -> Array:
    """Refuses a concrete mask with such an entry. For a traced one, `on_mask` gives NaN."""
    if mask.dtype != bool and not is_traced(found := _any_non_binary(mask)) and found:
        raise ValueError(f"{name} has an entry other than 0 or 1. Pass flags, not weights or ids.")
    return mask


@jax.jit
def _any_non_binary(mask: Array) -> Array:
    return non_binary(mask).any()


def check_weights(weights: Array, mask: Array) -> Array:
    """Raises for concrete weights that `read_weights` would make NaN."""
    if not is_traced(has_invalid := _any_invalid_weight(weights, mask)) and has_invalid:
        raise ValueError("weights is negative or not finite on the mask; expected 0 or more.")
    return weights


@jax.jit
def _any_invalid_weight(weights: Array, mask: Array) -> Array:
    return (mask.astype(bool) & _is_invalid_weight(weights)).any()


def _is_invalid_weight(weights: Array) -> Array:
    return (weights < jnp.zeros((), weights.dtype)) | ~jnp.isfinite(weights)


def read_weights(weights: Array, mask: Array, dtype: DTypeLike) -> Array:
    """`weights` on the mask, NaN where they are negative or not finite, and 0 off the mask."""
    weights = jnp.where(_is_invalid_weight(weights), jnp.nan, weights.astype(dtype))
    return jax.lax.stop_gradient(on_mask(weights, mask))


def on_mask(x: Array, mask: Array) -> Array:
    """`x` where `mask` is 1, 0 where it is 0, and NaN where it is anything else."""
    return jnp.where(mask.astype(bool), nan_where(non_binary(mask), x), 0)


def nan_where(invalid: Array, x: Array) -> Array:
    """`x`, with NaN where `invalid`. It is a factor, so that the NaN reaches gradients too."""
    return x * jnp.where(invalid, jnp.nan, 1)
