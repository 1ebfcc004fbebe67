"""The live explorer of clocks, γ and λ."""

import collections
import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import tbgae_jax as tb
from tbgae_jax._src.analysis.bias import from_hops
from tbgae_jax._src.analysis.hop_counts import HopCounts, count_hops, log10_credit
from tbgae_jax._src.estimators.clocks import check_clock
from tbgae_jax._src.inputs.arrays import ArrayLike, as_integers
from tbgae_jax._src.inputs.host import to_host
from tbgae_jax._src.inputs.scalars import check_scalar_rate
from tbgae_jax._src.layout.layout import as_layout, check_episodes
from tbgae_jax.plot._style import (
    COLORS,
    LABELS,
    MARKERS,
    credit_axis,
    format_rate,
    ink,
    power_of_ten,
    setting,
)
from tbgae_jax.plot._widgets import import_ipywidgets, live, rate_control


def explorer(
    action_mask: ArrayLike | tb.Layout,
    *,
    clock: tb.Clock = "turn",
    gamma: float = 1.0,
    lambda_: float = 0.95,
    critic_share: float = 0.5,
    critic_noise: float = 0.2,
    episode_index: ArrayLike | None = None,
    turn_ends: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> Any:
    """A widget with controls for an episode, a clock, γ and λ, which start at these values.

    It draws the credit at each turn of the episode, and at the first turn of every episode. A
    turn's credit is the terminal weight at its first token. A table gives each clock's credit, its
    `tb.bias_variance`, and the λ at which its first turns get the chosen clock's credit, as
    means over all the episodes.

    Episodes are numbered as they lie in the batch, or by `collate`'s `episode_index`. Where
    joined batches repeat a number, the second episode is shown as `3 (2)`.
    """
    widgets = import_ipywidgets()
    check_clock(clock)
    gamma = float(check_scalar_rate("gamma", gamma).value)
    lambda_ = float(check_scalar_rate("lambda_", lambda_).value)
    layout = as_layout(action_mask, turn_ends=turn_ends, segment_ids=segment_ids)
    counts = count_hops(layout)
    numbers = list(range(len(counts)))
    if episode_index is not None:
        indices = check_episodes(
            layout, "episode_index", as_integers("episode_index", episode_index)
        )
        indices = to_host(indices).reshape(*layout.action_mask.shape[:-1], -1)  # type: ignore[assignment]
        numbers = [int(indices[x.first_part]) for x in counts]
    episodes: dict[int | str, HopCounts] = {}
    occurrences: collections.Counter[int] = collections.Counter()
    for number, episode in sorted(zip(numbers, counts, strict=True), key=lambda x: x[0]):
        occurrences[number] += 1  # Joined batches repeat their numbers.
        episodes[number if occurrences[number] == 1 else f"{number} ({occurrences[number]})"] = (
            episode
        )
    names = [(f"{key}: {_describe(x)}", key) for key, x in episodes.items()]
    clocks = [(label, name) for name, label in LABELS.items()]
    picture, table = CreditPicture(episodes), widgets.HTML()

    def draw(episode: int | str, **chosen: Any) -> Figure:
        table.value = _format_table(
            counts, critic_share=critic_share, critic_noise=critic_noise, **chosen
        )
        return picture.draw(episode, **chosen)

    box = live(
        draw,
        episode=widgets.Dropdown(options=names, description="Episode"),
        clock=widgets.Dropdown(options=clocks, value=clock, description="Clock"),
        gamma=rate_control("γ", gamma),
        lambda_=rate_control("λ", lambda_),
    )
    box.children += (table,)
    return box


def _format_table(
    episodes: list[HopCounts],
    *,
    critic_share: float,
    critic_noise: float,
    clock: tb.Clock,
    gamma: float,
    lambda_: float,
) -> str:
    """HTML, so that the numbers can be copied."""
    rows = [["Clock", "Credit", "Bias", "Variance", f"Same credit as {LABELS[clock]} at"]]
    counts = {name: np.mean([x.after[name][0] for x in episodes]) for name in LABELS}
    for other, label in LABELS.items():
        credit = power_of_ten(float(log10_credit(gamma * lambda_, counts[other])))
        (bias,), (variance,) = from_hops(
            episodes, other, gamma, [lambda_], critic_share, critic_noise
        )
        match = "No transition decays"
        if counts[other]:
            match = _format_match(gamma, lambda_, counts[clock] / counts[other])
        rows.append([label, credit, f"{bias:.3g}", f"{variance:.3g}", match])
    cells = ("".join(f'<td style="padding-right:2em">{x}</td>' for x in row) for row in rows)
    return (
        f"<b>First turns at {setting(gamma, lambda_)}</b><br>Means over all {len(episodes):,} "
        f"episodes, geometric for credit. Bias and variance are for critic_share = "
        f"{critic_share:g} and critic_noise = {critic_noise:g}."
        f"<table>{''.join(f'<tr>{x}</tr>' for x in cells)}</table>"
    )


def _format_match(gamma: float, lambda_: float, transition_count: float) -> str:
    """The setting at which one transition decays as much as `transition_count` do at this one."""
    if transition_count == 1 or (transition_count and not gamma * lambda_):
        return setting(gamma, lambda_)
    log10_decay = float(log10_credit(gamma * lambda_, transition_count))
    if 10**log10_decay > gamma:  # At this γ, no λ decays slowly enough.
        gamma = 1.0
    log10_lambda = log10_decay - math.log10(gamma)  # λ may be too small for a float.
    text = power_of_ten(log10_lambda) if log10_lambda < -300 else format_rate(10**log10_lambda)
    return f"γ = {format_rate(gamma)}, λ = {text}"


def _describe(episode: HopCounts) -> str:
    lengths = episode.turn_lengths
    return f"{len(lengths)} turn{'s' * (len(lengths) > 1)}, {lengths.sum():,} generated"


class CreditPicture:
    """The explorer's figure. It is built once, which makes a redraw fast."""

    def __init__(self, episodes: dict[int | str, HopCounts]) -> None:
        self._episodes = episodes
        self._first_hops = {
            c: np.sort([x.after[c][0] for x in episodes.values()])[::-1] for c in COLORS
        }
        self.figure = figure = Figure(figsize=(9, 3.8))
        figure.set_layout_engine("none")
        margins = {"left": 0.12, "right": 0.98, "top": 0.92, "bottom": 0.22, "wspace": 0.06}
        self._axes = left, right = figure.subplots(1, 2, sharey=True, gridspec_kw=margins)
        left.set(xlabel="Turn", ylabel="Credit")
        right.set(xlabel="Episodes, from least credit to most")
        right.set_title("First turn of every episode", y=1)
        self._title = left.set_title("", y=1)
        self._lines = {
            c: [ax.plot([], [], color=x, marker=MARKERS[c], markersize=4)[0] for ax in self._axes]
            for c, x in COLORS.items()
        }
        handles = [line for line, _ in self._lines.values()]
        figure.legend(handles, LABELS.values(), loc="lower center", ncols=4, frameon=False)
        (self._ring,) = right.plot([], [], "o", color=ink(), fillstyle="none", markersize=11)
        for ax in self._axes:
            ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            ax.grid(axis="y", color=ink(), alpha=0.1)
        right.set_xlim(0.5, len(episodes) + 0.5)

    def draw(self, episode: int | str, clock: tb.Clock, gamma: float, lambda_: float) -> Figure:
        """The chosen clock is bold, and the others are faint, at the same γ and λ."""
        chosen, decay = self._episodes[episode], gamma * lambda_
        starts = np.cumsum(chosen.turn_lengths) - chosen.turn_lengths
        curves = {
            c: [log10_credit(decay, hops) for hops in (chosen.after[c][starts], first)]
            for c, first in self._first_hops.items()
        }
        left, _ = self._axes
        lowest = min(y[np.isfinite(y)].min(initial=-1) for pair in curves.values() for y in pair)
        credit_axis(left, lowest)
        if not decay:  # No logarithmic axis reaches 0, so it gets a tick of its own.
            left.set_yticks([lowest, 0], ["0", "1"])
        for c, pair in curves.items():
            for line, y in zip(self._lines[c], pair, strict=True):
                line.set_data(np.arange(len(y)) + 1, y.clip(lowest))
                line.set(alpha=1 if c == clock else 0.3, zorder=3 if c == clock else 2)
        rank = np.argmax(self._first_hops[clock] == chosen.after[clock][0])
        self._ring.set_data([rank + 1], [max(curves[clock][1][rank], lowest)])
        left.set_xlim(0.5, len(starts) + 0.5)
        self._title.set_text(f"Each turn of episode {episode}")
        return self.figure
