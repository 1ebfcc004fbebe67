"""How well the critic's values fit the targets."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.training.whiten import moments

_LEAST_VARIANCE_SHARE = 1 / 64
"""Of the mean square. Below it, a variance from plain sums would lose too many digits."""

_LEAST_MEAN_SQUARE = 1e-20
"""Below it, squares that underflowed may matter."""


class _Sums(NamedTuple):
    """Over the nodes of the whole batch."""

    total: Array
    squares: Array


class Fit:
    """The residuals U − V on `nodes`. `targets` must be 0 elsewhere.

    Attributes:
        is_finite: True only if every residual of the batch is finite.
    """

    def __init__(
        self, episodes: EpisodeMasks, values: Array, targets: Array, nodes: BitMask
    ) -> None:
        self._axes, self._nodes = episodes.layout.placement.axes or None, nodes
        self._residuals = jnp.where(nodes.unpack(), targets - values.astype(targets.dtype), 0)
        self._targets = targets
        terms = (_Sums(x, x * x) for x in (self._residuals, targets))
        self._residual_sums, self._target_sums, self._count = episodes.sum_batch(
            (*terms, nodes.count().astype(targets.dtype))
        )
        self.is_finite = jnp.isfinite(self._residual_sums.squares)

    def explained_variance(self) -> Array:
        """1 − Var(U − V) / Var(U) where both are finite, and 0 if the targets are all alike."""
        count, sums = jnp.maximum(self._count, 1), (self._residual_sums, self._target_sums)
        left, whole = (x.squares - x.total / count * x.total for x in sums)
        largest = jnp.maximum(*(x.squares for x in sums))
        # Plain sums serve most batches. The rest take several more passes.
        precise = jnp.isfinite(largest) & (largest > _LEAST_MEAN_SQUARE * count)
        precise &= whole > _LEAST_VARIANCE_SHARE * largest
        return lax.cond(precise, lambda: 1 - left / whole, self._from_moments)

    def _from_moments(self) -> Array:
        usable = self._nodes.unpack() & jnp.isfinite(self._residuals)
        left, whole = (moments(x, usable, self._axes) for x in (self._residuals, self._targets))
        unexplained = left.squares / whole.squares * (left.scale / whole.scale) ** 2
        return jnp.where(whole.squares > 0, 1 - unexplained, 0)
