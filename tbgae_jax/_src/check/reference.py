"""Random episodes, and their estimates from a float64 loop that uses nothing of the library."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Episode(NamedTuple):
    """One whole episode. Entry t of each array is for token t, and `values` has one more."""

    roles: list[str]
    sizes: list[int]
    values: np.ndarray
    rewards: np.ndarray
    outcome: float

    @property
    def generated(self) -> np.ndarray:
        """The action mask."""
        return np.repeat(np.isin(self.roles, ("generated", "unfinished")), self.sizes)

    @property
    def turn_ends(self) -> np.ndarray:
        """The indices of the last tokens of the finished turns."""
        return np.cumsum(self.sizes)[np.equal(self.roles, "generated")] - 1

    def get_spans(self, first_number: int, *, in_parts: bool) -> list[tuple[str, Any]]:
        """For `collate`. Tokens are numbered, so that results can be traced back to them."""
        numbers = np.split(first_number + np.arange(sum(self.sizes)), np.cumsum(self.sizes)[:-1])
        spans: list[tuple[str, Any]] = []
        for index, span in enumerate(zip(self.roles, numbers, strict=True)):
            if in_parts and index % 3 == 2:
                spans.append(("context", [0, 0]))
            spans.append(span)
        return spans


class Nodes(NamedTuple):
    """A clock's view of one episode, as token indices.

    Attributes:
        indices: The nodes.
        decaying: Those that are left by a transition that decays.
        bootstrap: Where a truncated episode has its successor's value.
    """

    indices: np.ndarray
    decaying: np.ndarray
    bootstrap: int


def find_all_token_nodes(episode: Episode) -> Nodes:
    """Every token from the first generated one to the last."""
    first, last = np.flatnonzero(episode.generated)[[0, -1]]
    return Nodes(indices := np.arange(first, last + 1), indices, last + 1)


def find_skip_observation_nodes(episode: Episode) -> Nodes:
    """The generated tokens."""
    return Nodes(indices := np.flatnonzero(episode.generated), indices, sum(episode.sizes))


def find_turn_nodes(episode: Episode) -> Nodes:
    """The generated tokens, with decay only out of a finished turn."""
    return Nodes(np.flatnonzero(episode.generated), episode.turn_ends, sum(episode.sizes))


CLOCKS: dict[str, Callable[[Episode], Nodes]] = {
    "all_token": find_all_token_nodes,
    "skip_observation": find_skip_observation_nodes,
    "turn": find_turn_nodes,
}


def sample_episode(rng: np.random.Generator, longest_span: int) -> Episode:
    """A prompt, a turn, and up to five more spans."""
    later = rng.choice(["generated", "observation", "unfinished"], rng.integers(6)).tolist()
    roles = ["prompt", "generated", *later]
    sizes = rng.integers(1, longest_span + 1, len(roles)).tolist()
    values, rewards = rng.random((2, sum(sizes) + 1), np.float32)
    return Episode(
        roles, sizes, values, rewards[1:] / longest_span / 4, float(np.float32(rng.normal()))
    )


def compute_estimate(
    episode: Episode, clock: str, gamma: float, lambda_: float, is_truncated: bool
) -> np.ndarray:
    """The advantages and targets, `[2, tokens]`."""
    nodes, generated, values = CLOCKS[clock](episode), episode.generated, episode.values.tolist()
    rewards, decaying = (
        np.where(generated, episode.rewards, 0).tolist(),
        set(nodes.decaying.tolist()),
    )
    rewards[nodes.indices[-1]] += episode.outcome
    result = np.zeros((2, len(generated)))
    value, advantage = values[nodes.bootstrap] if is_truncated else 0.0, 0.0
    for t in reversed(nodes.indices.tolist()):
        discount, trace = (gamma, lambda_) if t in decaying else (1.0, 1.0)
        advantage = rewards[t] + discount * (value + trace * advantage) - values[t]
        value = values[t]
        result[:, t] = advantage * generated[t], advantage + value
    return result
