"""Checks on a whole log: repeated turns, a reward under another key, and repeated history."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tbgae_jax._src.data.requests import Spans

_METADATA_KEYS = {"id", "episode_id", "epoch", "total_time", "working_time", "context_window"}
_METADATA_KEYS |= {"timestamp", "created", "created_at", "cost", "latency_sec"}


class Episode(NamedTuple):
    """`location` is its record's, in the file, and `identity` holds that record's ids."""

    spans: Spans
    outcome: float
    location: str
    identity: Any


def find_snapshots(episodes: list[Episode]) -> Iterator[tuple[str, str]]:
    """The location of each record that another continues, with the cause for leaving it out."""
    continued: dict[int | None, str] = {}
    digests = []
    for episode in episodes:
        digest, last_turn = hash(episode.identity), None
        for role, span in episode.spans:
            digest = hash((digest, role, *_get_token_ids(span)))
            if role in ("generated", "unfinished"):
                continued[last_turn], last_turn = episode.location, digest
        digests.append(last_turn or digest)
    for (*_, location, _), digest in zip(episodes, digests, strict=True):
        if (later := continued.get(digest, location)) != location:
            cause = f"It is an earlier snapshot of {later}, so its turns would count twice. Pass "
            yield location, cause + "on_error='skip', or give each rollout its own episode_id."


def report_missing_reward(path: Path, reward_key: str | None, number_keys: set[str]) -> None:
    """Names the keys that hold numbers, for a log with no outcome."""
    if reward_key is not None:
        keys = sorted(number_keys)
        raise ValueError(f"{path} has no {reward_key!r}. Pass one of {keys} as reward_key.")
    keys = sorted(x for x in number_keys - _METADATA_KEYS if "." not in x or x[:7] == "scores.")
    if keys:
        cause = f"{path} has no 'reward', so every outcome is NaN"
        warnings.warn(f"{cause}. If it is one of {keys}, pass that as reward_key.", stacklevel=3)


def report_growth(path: Path, episodes: list[Episode]) -> None:
    sizes = [(role, len(_get_token_ids(span))) for x in episodes for role, span in x.spans]
    new, total = sum(n for role, n in sizes if role != "context"), sum(n for _, n in sizes)
    if total - new > max(new, 1000):
        warnings.warn(
            f"{path} grows from {new:,} to {total:,} tokens, because each part repeats a rewritten "
            "history. Results are right, but the cost grows with the square of the turns.",
            stacklevel=3,
        )


def _get_token_ids(span: Any) -> list[int]:
    return span["token_ids"] if isinstance(span, dict) else span
