"""The measured gradient error, as λ varies under each clock."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

import tbgae_jax as tb
from tbgae_jax.plot._style import COLORS, LABELS, MARKERS, axes, format_rate, ink


def gradient_error(
    results: tb.Recommendation | Mapping[Any, tb.GradientError],
    *,
    lambdas: Sequence[float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Error against λ, with bands of one standard error. The λ are evenly spaced.

    Given the result of `tb.recommend_settings`, the title is its verdict, and if it was measured,
    rings mark the best setting and those tied with it.

    `results` may also map names to results of `tb.gradient_error`, each with an entry for each of
    `lambdas`. That is the error of one update, so no setting is marked.
    """
    if isinstance(results, tb.Recommendation):
        if lambdas is not None:
            raise ValueError("Got lambdas with a Recommendation, which has its own. Leave it out.")
        return _draw_recommendation(results, axes(ax, (8, 4.5)))
    count = None if lambdas is None else len(lambdas)
    if lambdas is None or not results or any(np.size(x.error) != count for x in results.values()):
        shapes = {name: np.shape(x.error) for name, x in results.items()}
        raise ValueError(f"results has the shapes {shapes}; expected {count} entries, as lambdas.")
    ax, order = axes(ax, (8, 4.5)), np.argsort(lambdas)
    curves = {
        name: np.reshape([x.error, x.error_uncertainty], (2, -1))[:, order]
        for name, x in results.items()
    }
    title = "The error of one update"
    if not any(np.isfinite(x[0]).any() for x in curves.values()):
        title = "No finite error: look for NaN in the arrays, or scores that are all 0"
    elif any(np.any(x.too_few_episodes) for x in results.values()):
        title = "Too few episodes to measure the error"
    ax.set(ylabel="Squared error, over the true gradient's square", title=title)
    _add_legend(ax, _draw_curves(ax, curves, sorted(lambdas)))
    return ax


def _draw_recommendation(result: tb.Recommendation, ax: Axes) -> Axes:
    lambdas = sorted({x.lambda_ for x in result.settings})
    curves = {
        clock: np.transpose(rows)
        for clock in tb.CLOCKS
        if (rows := [x[2:4] for x in sorted(result.settings) if x.clock == clock])
    }
    lines = _draw_curves(ax, curves, lambdas)
    if result.status == "measured":
        tied = [(lambdas.index(x.lambda_), x.error) for x in result.settings if x.is_tied]
        label = "Best" if len(tied) == 1 else "Tied for the best"
        style: dict[str, Any] = {"color": ink(), "fillstyle": "none", "markersize": 14}
        lines += ax.plot(*np.transpose(tied), "o", label=label, **style)
    ax.set_title(result.verdict, size="medium", wrap=True)
    ax.set_ylabel("1 − cos² to the true gradient")
    _add_legend(ax, lines)
    return ax


def _draw_curves(ax: Axes, curves: dict[Any, np.ndarray], lambdas: list[float]) -> list[Line2D]:
    """Each curve holds its errors and their standard errors."""
    lines = []
    for key, (error, standard_error) in curves.items():
        label = LABELS.get(key, str(key).replace("$", r"\$"))
        lines += ax.plot(error, label=label, color=COLORS.get(key), marker=MARKERS.get(key, "."))
        # On a logarithmic axis the standard error is a factor.
        factor = 1 + standard_error / np.where(error > 0, error, np.inf)
        band, color = (error / factor, error * factor), lines[-1].get_color()
        ax.fill_between(range(len(lambdas)), *band, color=color, alpha=0.15, linewidth=0)
    ax.set_yscale("log" if any((x[0] > 0).any() for x in curves.values()) else "linear")
    ax.set_xticks(range(len(lambdas)), map(format_rate, lambdas))
    ax.tick_params("x", labelrotation=45 * (len(lambdas) > 10))
    ax.set_xlabel("λ")
    return lines


def _add_legend(ax: Axes, lines: list[Line2D]) -> None:
    """Matplotlib omits a label that starts with an underscore, unless it is passed explicitly."""
    ax.legend(lines, [str(x.get_label()) for x in lines], frameon=False)
