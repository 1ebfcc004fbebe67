"""Each episode's decaying hops, on the host. Credit at any γ and λ follows from them."""

from typing import NamedTuple

import jax
import numpy as np

from tbgae_jax._src.analysis.locate import find_chains, find_tokens
from tbgae_jax._src.analysis.matching import decaying_hops
from tbgae_jax._src.estimators.clocks import CLOCKS, Clock, check_clock
from tbgae_jax._src.inputs.host import to_host
from tbgae_jax._src.layout.layout import Layout


class HopCounts(NamedTuple):
    """One episode.

    Attributes:
        first_part: Its row, and its segment id − 1.
        after: For each clock, how many hops decay after each generated token.
    """

    first_part: tuple[int, ...]
    after: dict[Clock, np.ndarray]

    @property
    def turn_lengths(self) -> np.ndarray:
        """The number of tokens in each turn."""
        return np.bincount(self.after["turn"])[::-1]


def count_hops(layout: Layout, clocks: tuple[Clock, ...] = CLOCKS) -> list[HopCounts]:
    """The episodes that have a generated token. There must be one."""
    needed: set[Clock] = {*clocks, "turn"}
    hops = {clock: decaying_hops(layout, check_clock(clock), only_first=False) for clock in needed}
    layout, episodes = jax.tree.map(to_host, layout), []
    for chain in find_chains(layout):
        index = find_tokens(layout, chain)
        if (generated := np.asarray(layout.action_mask[index] != 0)).any():
            episodes.append(HopCounts(chain[0], {c: x[index][generated] for c, x in hops.items()}))
    if not episodes:
        raise ValueError("action_mask has no generated token, so there is no first turn.")
    return episodes


def log10_credit(decay: float | np.ndarray, hops: float | np.ndarray) -> np.ndarray:
    """log₁₀ of `decay` to the power `hops`, which does not underflow. 0⁰ is 1."""
    with np.errstate(divide="ignore"):
        return np.log10(np.where(np.asarray(hops) > 0, decay, 1.0)) * hops
