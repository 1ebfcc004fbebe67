"""The tables and the figure for the scores that compare_clocks.py measures."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import ArrayLike
from scipy import stats  # type: ignore[import-untyped]

from tbgae_jax import plot

UNTUNED = 0.95
SETTINGS = {"tuned": "tuned", "untuned": f"λ = {UNTUNED}"}
NEITHER, EVERY_TOKEN = "Last token, errors shown", "Every token, errors shown"
HIDDEN_ERRORS, BOTH = "Last token, errors hidden", "Every token, errors hidden"

LABELS: dict[Any, str] = {**plot.LABELS, "turn_ppo": "Turn-PPO", "two_rates": "Two rates"}
COLORS: dict[Any, str] = {**plot.COLORS, "turn_ppo": "#CC79A7", "two_rates": "#D55E00"}
MARKERS = dict(zip(LABELS, "os^vD", strict=True))

type Results = dict[str, dict[str, Any]]  # By task, what `compare_clocks.measure` returns.


def interval(scores: ArrayLike) -> tuple[float, float]:
    """The mean, and half the width of its 95% Student's t interval."""
    scores = np.asarray(scores)
    error = scores.std(ddof=1) / np.sqrt(len(scores))
    return scores.mean(), stats.t.ppf(0.975, len(scores) - 1) * error


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(row), "|")
    print()


def print_tables(results: Results) -> None:
    """Scores, then differences between estimators, then how those move between tasks."""

    def score(scores: ArrayLike) -> str:
        return "{:.2f} ± {:.2f}".format(*interval(scores))

    def difference(scores: ArrayLike) -> str:
        return "{:+.3f} ± {:.3f}".format(*interval(scores)).replace("-", "−")

    def gap(task: str, setting: str, first: str = "turn", second: str = "skip_observation") -> Any:
        return np.subtract(results[task][setting][first], results[task][setting][second])

    def tuned(result: dict[str, Any], name: str) -> str:
        rates = ", ".join(f"{x:g}" for x in np.ravel(result["best"][name]))
        return f"{score(result['tuned'][name])} ({rates})"

    print_table(
        ["Tuned", *LABELS.values(), "λ = 1"],
        ([t, *(tuned(r, n) for n in LABELS), score(r["no_decay"])] for t, r in results.items()),
    )
    print_table(
        [SETTINGS["untuned"], *(LABELS[name] for name in results[NEITHER]["untuned"])],
        ([task, *map(score, result["untuned"].values())] for task, result in results.items()),
    )
    gaps = {
        "Turn − skip, tuned": ("tuned",),
        f"Turn − skip, λ = {UNTUNED}": ("untuned",),
        "Turn-PPO − turn, tuned": ("tuned", "turn_ppo", "turn"),
        "Two rates − skip, tuned": ("tuned", "two_rates", "skip_observation"),
    }
    print_table(
        ["Task", *gaps],
        ([task, *(difference(gap(task, *x)) for x in gaps.values())] for task in results),
    )
    changes = {
        "Every token matters (errors shown)": (NEITHER, EVERY_TOKEN),
        "Errors are hidden (last token matters)": (NEITHER, HIDDEN_ERRORS),
        "Both": (NEITHER, BOTH),
    }
    print_table(
        ["Change in turn − skip when", *SETTINGS.values()],
        (
            [change, *(difference(gap(after, s) - gap(before, s)) for s in SETTINGS)]
            for change, (before, after) in changes.items()
        ),
    )


def draw(results: Results, path: str) -> None:
    """Above, held-out gains over λ = 1. Below, the tuning runs."""
    figure, grid = plt.subplots(
        2, len(results), figsize=(12, 6.5), sharey="row", layout="constrained"
    )
    for (above, below), (task, result) in zip(grid.T, results.items(), strict=True):
        above.axhline(0, color="0.6", linewidth=1)
        for x, name in enumerate(LABELS):
            style = {"color": COLORS[name], "marker": MARKERS[name]}
            for setting, shift, fill in (("tuned", -0.17, "full"), ("untuned", 0.17, "none")):
                if name in result[setting]:
                    gain = interval(np.subtract(result[setting][name], result["no_decay"]))
                    label = LABELS[name] if setting == "tuned" else None
                    above.errorbar(x + shift, *gain, fillstyle=fill, label=label, **style)
            if name in result["untuned"]:
                lambdas, scores = zip(*result["tuning"][name], strict=True)
                below.plot(scores, markersize=4, **style)
                below.set_xticks(range(len(lambdas)), [f"{x:g}" for x in lambdas], rotation=90)
        above.set(title=task.replace(", ", ",\n"), xticks=[])
        below.set_xlabel("λ")
    grid[0, 0].set_ylabel(
        f"Held-out score, minus that at λ = 1\nfilled: tuned, hollow: λ = {UNTUNED}"
    )
    grid[1, 0].set_ylabel("Score on the tuning seeds")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=110)
