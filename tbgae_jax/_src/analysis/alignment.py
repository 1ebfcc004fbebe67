"""1 − cos² between a setting's mean gradient and the true one, with jackknife replicates.

It runs on the host, in float64. Gradients are `[K, groups]` sums, as `sum_gradients` gives them.
"""

import numpy as np

_REPLICATE_COUNT = 128
"""Each replicate leaves out one of this many blocks of groups, so its cost is fixed."""


def estimate_misalignment(
    gradients: np.ndarray, reference: np.ndarray, sizes: np.ndarray, sample_count: float
) -> tuple[float, np.ndarray]:
    """The error of a mean over `sample_count` episodes, and its jackknife replicates.

    With μ and m the means per episode, and v the total variance of one episode's gradient::

        along = max(μ·m, 0)² / ‖m‖²
        error = 1 − along / (max(‖μ‖², along) + v / sample_count)

    Each product of means is taken over pairs of different groups, which removes the sampling
    covariance. The replicates leave out the outer `max`, which would hide their spread.
    """
    block_starts = np.unique(np.arange(_REPLICATE_COUNT) * len(sizes) // _REPLICATE_COUNT)

    def sum_replicates(x: np.ndarray) -> np.ndarray:
        """The sum over all groups, followed by that without each block."""
        blocks = np.add.reduceat(x, block_starts, -1)
        total = blocks.sum(-1, keepdims=True)
        return np.concatenate([total, total - blocks], -1)

    def sum_pairs(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (sum_replicates(x) * sum_replicates(y)).sum(0) - sum_replicates((x * y).sum(0))

    episode_count, pair_count = sum_replicates(sizes), sum_pairs(sizes[None], sizes[None])
    squared_norm = _divide(sum_pairs(gradients, gradients), pair_count)
    overlap = _divide(sum_pairs(gradients, reference), pair_count)
    reference_squared_norm = _divide(sum_pairs(reference, reference), pair_count)
    along = _divide(np.maximum(overlap, 0) ** 2, reference_squared_norm)
    squared_mean = (_divide(sum_replicates(gradients), episode_count) ** 2).sum(0)
    noise = episode_count * np.maximum(squared_mean - squared_norm, 0) / sample_count
    errors = 1 - _divide(along, np.maximum(squared_norm, along) + noise)
    unclipped = 1 - _divide(along, squared_norm + noise)
    return float(errors[0]), unclipped[1:]


def compute_standard_error(replicates: np.ndarray) -> float:
    """The jackknife's, of a statistic or of the difference between two."""
    return float(np.sqrt((len(replicates) - 1) * replicates.var()))


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """0 where the denominator is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)
