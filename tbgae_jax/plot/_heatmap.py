"""The credit that reaches the first turn, over a grid of γ and λ."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm

import tbgae_jax as tb
from tbgae_jax._src.analysis.hop_counts import log10_credit
from tbgae_jax._src.analysis.matching import decaying_hops
from tbgae_jax._src.estimators.clocks import check_clock
from tbgae_jax._src.inputs.arrays import ArrayLike
from tbgae_jax._src.inputs.scalars import check_scalar_rate
from tbgae_jax._src.layout.layout import as_layout
from tbgae_jax.plot._style import LABELS, axes, credit_ticks, power_of_ten

_RATES = (0.9, 0.95, 0.99, 0.999, 0.9999, 1.0)
_MOST_LABELS = 32  # Per side. More numbers would be too small to read.


def heatmap(
    action_mask: ArrayLike | tb.Layout,
    *,
    clock: tb.Clock,
    gammas: Sequence[float] = _RATES,
    lambdas: Sequence[float] = _RATES,
    turn_ends: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The terminal weight at the first generated token, as a geometric mean over episodes.

    It is worked out in logarithms, so nothing underflows. The colours are the same in every
    heat map, and stop at 1e-100. Cells show their numbers on a grid of up to 32 × 32.
    """
    layout = as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids)
    hops = decaying_hops(layout, check_clock(clock), only_first=True)
    if not (hops >= 0).any():
        raise ValueError("action_mask has no generated token, so there is no first turn.")
    gammas = [check_scalar_rate("gammas", x).value for x in gammas]
    lambdas = [check_scalar_rate("lambdas", x).value for x in lambdas]
    if not gammas or not lambdas:
        raise ValueError("gammas and lambdas must each hold at least one number.")
    decades = log10_credit(np.outer(gammas, lambdas), hops[hops >= 0].mean())

    rows, columns = decades.shape
    numbered = max(rows, columns) <= _MOST_LABELS
    size = (max(6.5, 2.2 + 0.6 * columns), max(4.5, 1.2 + 0.3 * rows)) if numbered else (6.5, 4.5)
    ax, norm = axes(ax, size), SymLogNorm(1, vmin=-100, vmax=0)
    image = ax.imshow(decades.clip(-100), origin="lower", aspect="auto", cmap="cividis", norm=norm)
    for axis, rates in ((ax.xaxis, lambdas), (ax.yaxis, gammas)):
        ticks = range(0, len(rates), 1 if numbered else -(-len(rates) // 8))
        axis.set_ticks(ticks, [f"{rates[i]:.7g}" for i in ticks])
    ax.tick_params("x", labelrotation=90 if columns > 8 else 0)
    ax.set(xlabel="λ", ylabel="γ", title=f"{LABELS[clock]} clock")
    bar = ax.figure.colorbar(image, ax=ax, extend="min", label="Credit at the first turn")
    bar.set_ticks(credit_ticks(-100), labels=[power_of_ten(x) for x in credit_ticks(-100)])
    if numbered:
        _write_numbers(ax, decades)
    return ax


def _write_numbers(ax: Axes, decades: np.ndarray) -> None:
    """Writes each cell's number, at a size that fits."""
    labels = {cell: power_of_ten(x) for cell, x in np.ndenumerate(decades)}
    height, width = np.divide([ax.bbox.height, ax.bbox.width], decades.shape) * 72 / ax.figure.dpi
    size = min(8.5, 0.8 * height, width / (0.62 * max(map(len, labels.values()))))
    for (y, x), label in labels.items():
        color = "black" if decades[y, x] > -1.6 else "white"
        ax.text(x, y, label, ha="center", va="center", color=color, size=size, in_layout=False)
