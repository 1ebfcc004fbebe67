"""The three clocks: which positions are nodes, and which transitions between nodes decay.

With (G, L) = (γ, λ) on a transition that decays and (1, 1) on any other, every clock computes

    δ[j] = r[j] + G·V[j+1] − V[j]
    A[j] = δ[j] + G·L·A[j+1]

over its own nodes j. No other file knows which clocks there are: a new one is a function like
`get_turn_masks`, and an entry in `RULES`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tbgae_jax._src.inputs.arrays import check_choice
from tbgae_jax._src.layout.episodes import EpisodeMasks
from tbgae_jax._src.layout.layout import Layout, validate_turns
from tbgae_jax._src.scan.bitmask import BitMask


class ClockMasks(NamedTuple):
    """What a clock makes of a batch.

    Attributes:
        nodes: Where the critic is read and given a target.
        decays_into: The nodes that are entered by a transition that decays. An episode's first
            node is one, so these count the clock's steps: nodes or turns.
        decays_out_of: The nodes that are left by a transition that decays.
        turn_unfinished: Where the transition out of a truncated episode would not decay.
    """

    nodes: BitMask
    decays_into: BitMask
    decays_out_of: BitMask
    turn_unfinished: BitMask | None = None


def get_all_token_masks(episodes: EpisodeMasks) -> ClockMasks:
    """Standard GAE. Every position t from the first generated token to the last is a node.

    A[t] = r[t] + γ·V[t+1] − V[t] + γλ·A[t+1]
    """
    return ClockMasks(episodes.span, decays_into=episodes.span, decays_out_of=episodes.span)


def get_skip_observation_masks(episodes: EpisodeMasks) -> ClockMasks:
    """SAO's GAE. Only generated tokens are nodes. With t′ the next generated token after t,

    A[t] = r[t] + γ·V[t′] − V[t] + γλ·A[t′]
    """
    tokens = episodes.generated
    return ClockMasks(tokens, decays_into=tokens, decays_out_of=tokens)


def get_turn_masks(episodes: EpisodeMasks) -> ClockMasks:
    """Turn-boundary GAE. Generated tokens are nodes, and only leaving a turn decays.

    A[t] = r[t] +   V[t′] − V[t] +    A[t′]    inside a turn
    A[t] = r[t] + γ·V[t′] − V[t] + γλ·A[t′]    at a turn's last token
    """
    return ClockMasks(
        episodes.generated,
        decays_into=episodes.turn_starts,
        decays_out_of=episodes.turn_ends,
        turn_unfinished=episodes.turn_unfinished,
    )


class ClockRule(NamedTuple):
    """All that differs between clocks.

    Attributes:
        reads_observations: Observations are nodes, so the critic's values on them are read.
        reads_turns: It matters where turns end.
    """

    get_masks: Callable[[EpisodeMasks], ClockMasks]
    reads_observations: bool = False
    reads_turns: bool = False

    def check_nodes(self, layout: Layout) -> None:
        """Raises if the layout does not determine this clock's nodes."""
        if self.reads_observations and layout.has_links and layout.valid is None:
            raise ValueError(
                "The all-token clock needs valid for an episode in several parts, to tell "
                "observations from padding and repeated history. Pass 1 on each new position."
            )

    def check_transitions(self, layout: Layout) -> None:
        """Raises if the layout does not determine this clock's nodes and transitions."""
        self.check_nodes(layout)
        if self.reads_turns:
            validate_turns(layout)


RULES: dict[str, ClockRule] = {
    "all_token": ClockRule(get_all_token_masks, reads_observations=True),
    "skip_observation": ClockRule(get_skip_observation_masks),
    "turn": ClockRule(get_turn_masks, reads_turns=True),
}

CLOCKS = tuple(RULES)
"""The names of the clocks."""

if TYPE_CHECKING:  # A type checker cannot read the table.
    Clock = str
else:
    Clock = Literal[CLOCKS]
    """The name of a clock."""


def check_clock(clock: Any, name: str = "clock") -> ClockRule:
    """The rule of the clock that the argument `name` names."""
    check_choice(name, clock, CLOCKS)
    return RULES[clock]
