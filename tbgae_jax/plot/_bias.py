"""Bias against variance, as λ varies under each clock."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import tbgae_jax as tb
from tbgae_jax._src.analysis.bias import from_hops
from tbgae_jax._src.analysis.hop_counts import count_hops
from tbgae_jax._src.inputs.arrays import ArrayLike
from tbgae_jax._src.layout.layout import as_layout
from tbgae_jax.plot._style import COLORS, LABELS, MARKERS, axes, format_rate

_LAMBDAS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9995, 0.9998, 0.9999, 1)
_LABEL_GAP = 0.045  # As a share of the axes' height.


def bias_variance(
    action_mask: ArrayLike | tb.Layout,
    *,
    gamma: float,
    lambdas: Sequence[float] = _LAMBDAS,
    critic_share: float = 0.5,
    critic_noise: float = 0.2,
    turn_ends: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """`tb.bias_variance` under each clock, with λ written beside the points.

    The curves often lie close together, so each clock has its own column of labels. A λ whose
    label would cover another is left out.
    """
    episodes = count_hops(as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids))
    curves = {c: from_hops(episodes, c, gamma, lambdas, critic_share, critic_noise) for c in COLORS}
    ax, order = axes(ax, (8, 5.5)), np.argsort(lambdas).tolist()
    top = 1.08 * max(max(x.bias.max() for x in curves.values()), 0.01)
    right = max(max(x.variance.max() for x in curves.values()), 0.01)
    for column, (clock, (bias, variance)) in enumerate(curves.items()):
        color, taken = COLORS[clock], [np.inf]
        style: dict[str, Any] = {
            "color": color,
            "marker": MARKERS[clock],
            "markersize": max(7 - column, 4),
            "zorder": 3,
        }
        ax.plot(variance[order], bias[order], label=LABELS[clock], **style)
        for i in (order[-1], *order):
            if np.abs(bias[i] - taken).min() > _LABEL_GAP * top:
                taken.append(bias[i])
                ax.annotate(
                    f"λ = {format_rate(lambdas[i])}",
                    (variance[i], bias[i]),
                    xytext=(right * (1.06 + 0.22 * column), bias[i]),
                    va="center",
                    size="small",
                    color=color,
                    bbox={"facecolor": ax.get_facecolor(), "linewidth": 0, "pad": 1},
                    arrowprops={
                        "arrowstyle": "-",
                        "color": color,
                        "alpha": 0.35,
                        "relpos": (0, 0.5),
                    },
                    zorder=2.9 - 0.1 * column,
                )
    ax.set(xlim=(0, (1.06 + 0.22 * len(curves)) * right), ylim=(-0.04 * top, top))
    ax.set(xlabel="Variance of the estimate", ylabel="Bias (share of the advantage missing)")
    ax.set_title(f"First turn, γ = {format_rate(gamma)}", loc="left")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderpad=0)
    return ax
