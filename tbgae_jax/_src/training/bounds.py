"""Bounds that keep losses and their gradients finite for any finite input."""

import jax.numpy as jnp
from jax import Array

MAX_LOG_RATIO = 20.0
"""As in verl. exp(20) is 4.9e8, which leaves float32 room for the product with an advantage."""


def bound_log_ratio(log_ratio: Array) -> Array:
    """The log-ratio, made safe for `exp`. Beyond the bound it takes no gradient."""
    return jnp.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)


def saturate(x: Array, *, power: float) -> Array:
    """Holds finite entries within the dtype's largest number to this power, and leaves others."""
    bound = float(jnp.finfo(x.dtype).max) ** power
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -bound, bound), x)
