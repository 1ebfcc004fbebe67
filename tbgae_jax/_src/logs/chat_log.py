"""A file of agent rollouts to episodes and outcomes."""

import functools
import json
import math
import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tbgae_jax._src.data.requests import Spans
from tbgae_jax._src.data.responses import check_reward
from tbgae_jax._src.data.tree import OnRepeatedPrompt
from tbgae_jax._src.inputs.arrays import check_choice
from tbgae_jax._src.logs.chat import check_options
from tbgae_jax._src.logs.diagnostics import (
    Episode,
    find_snapshots,
    report_growth,
    report_missing_reward,
)
from tbgae_jax._src.logs.episodes import build_episode
from tbgae_jax._src.logs.formats.common import omit_keys
from tbgae_jax._src.logs.records import (
    get_entry,
    get_episode_id,
    iterate_entries,
    read_records,
    read_transcripts,
)
from tbgae_jax._src.logs.template import Template

_MAX_REPORTED_ERRORS = 100


class ChatLog(NamedTuple):
    """The episodes for `collate`, and the reward of each."""

    episodes: list[Spans]
    outcomes: np.ndarray


def read_chat_log(
    path: str | os.PathLike[str],
    tokenizer: Any = None,
    *,
    messages_key: str | None = None,
    reward_key: str | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    ignore_keys: Collection[str] = (),
    on_repeated_prompt: OnRepeatedPrompt = "raise",
    stop_tokens: Sequence[str] | None = None,
    **template_options: Any,
) -> ChatLog:
    """The episodes of an agent log in one of :doc:`these formats <chat>`, and their outcomes.

    Logged token ids go to `request_spans`, and otherwise the text goes to `chat_spans`.

    Args:
        path: JSON Lines or one JSON document. It may be gzipped.
        tokenizer: A Hugging Face tokenizer, for records without token ids.
        messages_key: The key of the messages, with dots for nesting, if it is not a usual one.
        reward_key: The same for the outcome. A record without one has the outcome NaN.
        on_error: `"skip"` leaves out the records that cannot be read, and warns once.
        ignore_keys: Keys of records and messages that are metadata.
        on_repeated_prompt: As for `request_spans`.
        stop_tokens: As for `chat_spans`.
        **template_options: As for `chat_spans`. A record's own tools replace any given here.
    """
    check_choice("on_error", on_error, ("raise", "skip"))
    stops = check_options(tokenizer, stop_tokens, template_options)
    path, error_count = Path(path), 0
    episodes: list[Episode] = []
    errors: list[str] = []
    number_keys: set[str] = set()

    @functools.lru_cache(16)  # Learning a template takes longer than reading a short record.
    def get_template(tools: str) -> Template:
        options = {"tools": x} if (x := json.loads(tools)) else {}
        return Template(tokenizer, stops, template_options | options)

    def read_episodes(location: str, record: Any) -> Iterator[Episode]:
        if isinstance(record, ValueError):
            raise record
        record = omit_keys(record, ignore_keys) if isinstance(record, dict) else record
        transcripts = read_transcripts(record, messages_key, path.parent)
        reward = get_entry(record, reward_key or "reward")
        reward = transcripts[0].outcome if reward is None and not reward_key else reward
        outcome = math.nan if reward is None else check_reward(reward_key or "reward", reward)
        number_keys.update(key for key, x in iterate_entries(record) if isinstance(x, int | float))
        identity = get_episode_id(record), str(get_entry(record, "epoch"))
        for transcript in transcripts:
            spans = build_episode(transcript, get_template, ignore_keys, on_repeated_prompt)
            yield Episode(spans, outcome, location, identity)

    def report_error(location: str, cause: Any) -> None:
        nonlocal error_count
        if on_error == "raise":
            raise ValueError(f"{path}, {location}: {cause}")
        if (error_count := error_count + 1) <= _MAX_REPORTED_ERRORS:
            errors.append(f"{location}: {cause}")

    for location, record in read_records(path):
        try:
            episodes += list(read_episodes(location, record))
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
            report_error(location, repr(error) if isinstance(error, KeyError) else error)
    snapshots = dict(find_snapshots(episodes))
    for location, cause in snapshots.items():
        report_error(location, cause)
    if not (episodes := [x for x in episodes if x.location not in snapshots]):
        cause = f"has no readable record. The first is at {errors[0]}" if errors else "is empty."
        raise ValueError(f"{path} {cause}")
    if np.isnan(outcomes := np.array([x.outcome for x in episodes], np.float32)).all():
        report_missing_reward(path, reward_key, number_keys)
    if errors:
        total = error_count + len({x.location for x in episodes})
        report = f"{path}: left out {error_count:,} of {total:,} records."
        warnings.warn("\n".join([report, *errors]), stacklevel=2)
    report_growth(path, episodes)
    return ChatLog([x.spans for x in episodes], outcomes)
