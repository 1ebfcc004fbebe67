"""A short episode, position by position, under each clock."""

import itertools
import operator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.path import Path

import tbgae_jax as tb
from tbgae_jax._src.analysis.example import worked_example
from tbgae_jax._src.analysis.matching import decaying_hops
from tbgae_jax._src.analysis.select import Row, select
from tbgae_jax._src.estimators.clocks import check_clock
from tbgae_jax._src.inputs.arrays import ArrayLike
from tbgae_jax.plot._style import (
    COLORS,
    LABELS,
    axes,
    ink,
    power_of_ten,
    segment_numbers,
    setting,
    turn_numbers,
)

_MOST_CELLS = 20
_CENTRED: dict[str, Any] = {"ha": "center", "va": "center"}


def diagram(
    values: ArrayLike | None = None,
    action_mask: ArrayLike | tb.Layout | None = None,
    *,
    gamma: float = 0.9,
    lambda_: float | tb.LengthAdaptive = 0.8,
    observations: int | None = None,
    row: Row = 0,
    segment: int | None = None,
    ax: Axes | None = None,
    **arrays: ArrayLike | None,
) -> Axes:
    """Each clock's nodes and decaying hops, and under them V, U and A for the turn clock.

    Without arrays it draws the worked example, with `observations` tokens, or 3, between its turns.
    `arrays` are `tb.gae`'s other arrays, for one episode a row. A long observation is folded.
    """
    if values is None and action_mask is None:
        values, action_mask, ends = worked_example(3 if observations is None else observations)
        arrays = {"turn_ends": ends, "outcome": 1.0, **arrays}
    elif observations is not None:
        raise ValueError("observations is for the worked example; your arrays have their own.")
    layout, given, *_ = select(action_mask, row, segment, values=values, **arrays)
    rates: dict[str, Any] = {"gamma": gamma, "lambda_": lambda_}
    result, turns = tb.gae(action_mask=layout, **given, clock="turn", **rates), turn_numbers(layout)
    cells = _cells(turns)
    if not 0 < len(cells) <= _MOST_CELLS or len(set(segment_numbers(layout)) - {0}) > 1:
        raise ValueError(
            f"The diagram needs {len(cells)} cells; it shows one episode of 1 to {_MOST_CELLS}. "
            "For more, use plot.terminal_weights or plot.estimate."
        )
    ax = axes(ax, (max(8.5, 3.2 + 0.62 * len(cells)), 2.2 + len(COLORS)), bare=True)
    for index, clock in enumerate(COLORS):
        y = -1.5 * index
        _draw_clock(ax, y, clock, cells, layout)
        logs = tb.terminal_weights(layout, clock=clock, log=True, **rates)
        decades = float(np.asarray(logs)[cells[0][0]] / np.log(10))
        weight = f"{10**decades:.4f}" if decades > -4 else power_of_ten(decades)
        ax.text(len(cells) + 0.2, y, weight, **_CENTRED)
    ax.text(len(cells) + 0.2, 0.75, "Terminal\nweight at g1", size="small", **_CENTRED)
    _draw_table(ax, y - 0.95, cells, turns, given["values"], result)
    ax.set(xlim=(-0.3 * len(cells) - 1.1, len(cells) + 1), ylim=(y - 3.5, 1.15))
    ax.set_title(f"{setting(gamma, lambda_)}. Credit flows left, and decays on bold hops.")
    ax.set_axis_off()
    return ax


type Cells = list[tuple[int, str]]


def _cells(turns: np.ndarray) -> Cells:
    """The position and the label of each cell, from the first generated token to the last."""
    generated = np.flatnonzero(turns).tolist()
    cells, seen = [], 0
    for count, (position, following) in enumerate(itertools.zip_longest(generated, generated[1:])):
        cells.append((position, f"g{count + 1}"))
        gap = 0 if following is None else following - position - 1
        for i in range(gap) if gap <= 3 else (0, 1, gap - 1):
            cells.append((position + 1 + i, "…" if gap > 3 and i == 1 else f"o{seen + i + 1}"))
        seen += gap
    return cells


def _draw_clock(ax: Axes, y: float, clock: tb.Clock, cells: Cells, layout: tb.Layout) -> None:
    color, nodes = COLORS[clock], np.asarray(tb.critic_mask(layout, clock=clock))
    hops_after = decaying_hops(layout, check_clock(clock), only_first=False)
    ax.text(-0.6, y, LABELS[clock], ha="right", va="center", weight="bold")
    for x, (position, label) in enumerate(cells):
        generated, node = layout.action_mask[position], nodes[position]
        face, edge = (color, 0.35) if generated else "none", color if node else ink(0.3)
        line = "-" if generated else "--"
        ax.add_patch(Rectangle((x - 0.38, y - 0.28), 0.76, 0.56, fc=face, ec=edge, ls=line))
        ax.text(x, y, label, color=ink(1 if node else 0.5), **_CENTRED)
    stops = [(x, position) for x, (position, _) in enumerate(cells) if nodes[position]]
    for (left, earlier), (right, later) in itertools.pairwise(stops):
        hops = hops_after[earlier] - hops_after[later]
        decays = hops > 0
        # In data coordinates, so that an arc's height does not grow with the cells' width.
        points = [(right - 0.1, y + 0.3), ((left + right) / 2, y + 0.8), (left + 0.1, y + 0.3)]
        arc = Path(points, [Path.MOVETO, Path.CURVE3, Path.CURVE3])
        style: dict[str, Any] = {
            "color": color if decays else ink(0.4),
            "linewidth": 2.2 if decays else 0.8,
        }
        ax.add_patch(FancyArrowPatch(path=arc, arrowstyle="->", mutation_scale=11, **style))
        label = "1" if not decays else "γλ" if hops == 1 else f"(γλ)$^{{{hops}}}$"
        ax.text((left + right) / 2, y + 0.76, label, size="small", **_CENTRED)


def _draw_table(
    ax: Axes, top: float, cells: Cells, turns: np.ndarray, values: np.ndarray, result: tb.Estimate
) -> None:
    """Equal numbers in a turn share one box, which shows the shared target."""
    rows = {"Value V": values, "Target U": result.targets, "Advantage A": result.advantages}
    ax.text(-0.6, top, "Under the turn clock", ha="right", va="center", weight="bold")
    for y, (name, numbers) in zip((top - 0.6, top - 1.3, top - 2), rows.items(), strict=True):
        ax.text(-0.6, y, name, ha="right", va="center")
        shown = np.asarray(numbers)
        texts = [(x, turns[at], f"{shown[at]:.2f}") for x, (at, _) in enumerate(cells) if turns[at]]
        shared = name == "Target U"
        for _, group in itertools.groupby(texts, operator.itemgetter(1, 2) if shared else None):
            places, _, labels = zip(*group, strict=True)
            ax.text((places[0] + places[-1]) / 2, y, labels[0], **_CENTRED)
            if shared:
                corner, width = (places[0] - 0.38, y - 0.26), places[-1] - places[0] + 0.76
                ax.add_patch(Rectangle(corner, width, 0.52, fill=False, ec=COLORS["turn"]))
