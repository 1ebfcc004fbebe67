"""Masked normalization over a whole batch."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.inputs.arrays import (
    ArrayLike,
    float_type,
    same_shaped,
)
from tbgae_jax._src.inputs.host import debug_only_results
from tbgae_jax._src.inputs.masks import (
    check_mask,
    check_weights,
    nan_where,
    non_binary,
    read_weights,
)
from tbgae_jax._src.inputs.scalars import (
    FINITE,
)
from tbgae_jax._src.layout.layout import Layout, get_mask
from tbgae_jax._src.scan.bitmask import count_nonzero
from tbgae_jax._src.scan.xla import fusion_barrier
from tbgae_jax._src.segments.chunks import maybe_psum


class Moments(NamedTuple):
    """Statistics of `x` on a mask, in units of `scale`, so that no square overflows.

    Attributes:
        centred: (x − mean) / scale on the mask, and 0 off it.
        squares: The sum of their squares.
    """

    centred: Array
    squares: Array
    entries: Array
    scale: Array


@debug_only_results
def whiten(
    x: Annotated[ArrayLike, "... T"],
    mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    weights: Annotated[ArrayLike, "... T"] | None = None,
    ddof: int = 1,
    eps: float = 1e-8,
    axis_name: Hashable | None = None,
) -> Annotated[Array, "... T"]:
    """(x − mean) / √(variance + eps) over the whole mask, and 0 off it.

    The result is 0 when the number of entries on the mask is at most 1, or at most `ddof`. On
    sharded arrays the statistics are global. Inside `shard_map` or `pmap`, give the name, or
    tuple of names, of the axes that split the batch.

    With `weights`, such as `token_weights`, each entry counts that many times in the statistics.

    Example:
        >>> import tbgae_jax as tb
        >>> print(tb.whiten([1.0, 2.0, 99.0, 3.0], [1, 1, 0, 1]).round(3))
        [-1.  0.  0.  1.]
    """
    x, mask = same_shaped(x=x, mask=get_mask(mask))
    ddof, eps = FINITE.check("ddof", ddof), FINITE.check("eps", eps)
    if weights is not None:
        weights = check_weights(same_shaped(mask=mask, weights=weights)[1], mask)
    return _whiten(x, check_mask("mask", mask), weights, ddof, eps, axis_name)


def moments(
    x: Array,
    mask: Array,
    axis_name: Hashable | None,
    least_scale: Any = 0.0,
    weights: Array | None = None,
) -> Moments:
    """Two passes. The second also corrects the first's rounding, which a large mean magnifies."""

    def sum_weighted(terms: Array) -> Array:
        return (terms if weights is None else jnp.where(weights == 0, 0, terms) * weights).sum()

    shrink = 2.0**-32  # So that the sum of even the largest numbers is finite.
    shrunk = jnp.where(mask, x * shrink, 0)
    count = count_nonzero(mask).astype(x.dtype) if weights is None else weights.sum()
    sums = sum_weighted(shrunk), sum_weighted(jnp.abs(shrunk)), count
    total, size, count = maybe_psum(lax.stop_gradient(sums), axis_name)
    limits = jnp.finfo(x.dtype)
    share = 1 / jnp.where(count == 0, 1, count)
    typical = jnp.maximum(size * share, limits.tiny) / shrink
    typical = lax.stop_gradient(jnp.clip(typical, least_scale, limits.max / 16))
    unit = jnp.ldexp(jnp.ones((), x.dtype), -jnp.frexp(typical)[1])  # A power of two is exact.
    rough_mean = total * share * unit / shrink
    rough = jnp.where(mask, x * unit - rough_mean, 0)
    rest, squares = maybe_psum((sum_weighted(rough), sum_weighted(rough * rough)), axis_name)
    error = rest * share
    centred = jnp.where(mask, rough - error, 0)
    return Moments(centred, jnp.maximum(squares - rest * error, 0), count, 1 / unit)


@functools.partial(jax.jit, static_argnums=5)
def _whiten(
    x: Array,
    mask: Array,
    weights: Array | None,
    ddof: Array,
    eps: Array,
    axis_name: Hashable | None,
) -> Array:
    dtype, bad_setting = float_type(x), FINITE.excludes(ddof) | FINITE.excludes(eps)
    x, mask, root_eps = (
        nan_where(non_binary(mask), fusion_barrier(x).astype(dtype)),
        mask.astype(bool),
        jnp.sqrt(eps.astype(dtype)),
    )
    weights = None if weights is None else read_weights(weights, mask, dtype)
    centred, squares, count, scale = moments(x, mask, axis_name, root_eps, weights)
    bad_setting |= jnp.isnan(count)
    freedom = count - ddof.astype(dtype)
    spread = squares / jnp.where(freedom > 0, freedom, 1) + (root_eps / scale) ** 2
    # Only equal entries have a spread this small, and the gradient of `rsqrt` would overflow.
    constant = spread < float(jnp.finfo(dtype).tiny) ** 0.66
    defined = (count > 1) & (freedom > 0) & ~constant
    factor = nan_where(bad_setting, lax.rsqrt(jnp.where(defined, spread, 1)))
    return jnp.where(mask & (defined | bad_setting), centred * factor, 0)
