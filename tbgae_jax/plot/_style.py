"""What the plots share."""

import itertools
import math

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from tbgae_jax import CLOCKS, Clock, Layout, LengthAdaptive

_OKABE_ITO = ("#E69F00", "#0072B2", "#009E73", "#56B4E9", "#D55E00", "#CC79A7", "#F0E442")

COLORS: dict[Clock, str] = dict(zip(CLOCKS, itertools.cycle(_OKABE_ITO)))
"""One colour per clock, from the Okabe-Ito palette, which colour-blind readers can tell apart."""

LABELS: dict[Clock, str] = {clock: clock.replace("_", "-").capitalize() for clock in CLOCKS}
MARKERS: dict[Clock, str] = dict(zip(CLOCKS, itertools.cycle("os^vDP")))


def axes(ax: Axes | None, size: tuple[float, float], *, bare: bool = False) -> Axes:
    """`ax`, or the axes of a new figure. Bare ones fill it and skip the slow layout pass."""
    if ax is not None:
        return ax
    figure = plt.figure(figsize=size, layout=None if bare else "constrained")
    return figure.add_axes((0, 0, 1, 0.93)) if bare else figure.add_subplot()


def format_rate(rate: float) -> str:
    """Seven digits, or as many as give three of its distance from 1."""
    nine_count = -math.ceil(math.log10(1 - rate)) if rate < 1 else 0
    return f"{rate:.{max(7, nine_count + 3)}g}"


def setting(gamma: float, lambda_: float | LengthAdaptive) -> str:
    """γ and λ, for a title."""
    if isinstance(lambda_, LengthAdaptive):
        return f"γ = {format_rate(gamma)}, λ adaptive with α = {lambda_.alpha:.7g}"
    return f"γ = {format_rate(gamma)}, λ = {format_rate(lambda_)}"


def ink(opacity: float = 1.0) -> tuple[float, float, float, float]:
    """The style's text colour, which shows on a light or a dark background."""
    return to_rgba(plt.rcParams["text.color"], opacity)


def power_of_ten(decades: float) -> str:
    """10 to the power `decades`, to two digits. It may be too small for a float."""
    if decades >= -4 or decades == -math.inf:
        return f"{10**decades:.2g}"
    digits, carry = f"{10 ** (decades % 1):.1e}".split("e")
    return f"{digits.removesuffix('.0')}e{math.floor(decades) + int(carry)}"


def credit_ticks(lowest: float) -> list[float]:
    """Ticks for log₁₀ of a weight, down to `lowest`, on a scale that is logarithmic below −1."""
    weights = (
        (1, 0.7, 0.5, 0.3, 0.2) if lowest > -5 else (1, 0.5, 0.2) if lowest > -200 else (1, 0.3)
    )
    decades = (2, 3, 5, 10) if lowest > -20 else (3, *(10**i for i in range(1, 11)))
    return [*np.log10(weights), -1, *(-x for x in decades if -x >= lowest)]


def credit_axis(ax: Axes, lowest: float) -> None:
    """Makes y an axis for log₁₀ of weights that may lie thousands of decades apart."""
    ticks = credit_ticks(bottom := 1.3 * min(lowest, -1))
    ax.set_yscale("symlog", linthresh=1)
    ax.set_yticks(ticks, [power_of_ten(x) for x in ticks])
    ax.set_ylim(bottom, 0.1)


def turn_numbers(layout: Layout) -> np.ndarray:
    """Each generated token's turn in a selected row, from 1, and 0 elsewhere."""
    ends = np.asarray(layout.turn_ends, int)
    return np.where(layout.action_mask != 0, np.cumsum(ends) - ends + 1, 0)


def segment_numbers(layout: Layout) -> np.ndarray:
    """Each position's segment id in a selected row, which may not be packed."""
    ids = layout.segment_ids
    return np.ones(layout.action_mask.shape, int) if ids is None else np.asarray(ids)
