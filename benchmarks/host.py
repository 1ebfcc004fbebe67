"""The work before a batch reaches a device: logs, requests and `collate`."""

import itertools
import tempfile
import timeit
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import tbgae_jax as tb
from tests.helpers.support import ROOT, load


def collate(count: int) -> float:
    """Real episodes, packed and with labels."""
    real = [[(role, np.ones(n, np.int32)) for role, n in x["spans"]] for x in load("episodes")]
    episodes = _repeat(real, count)
    return _seconds(lambda: tb.collate(episodes, pack=True, labels=True))


def request_spans(count: int, *, rewrites: bool = False) -> float:
    """One episode, with 50 sampled tokens and 50 of observation per request."""
    prompt, requests = [0], []
    for sampled, seen in np.random.default_rng(0).integers(50_000, size=(count, 2, 50)).tolist():
        requests.append({"prompt_token_ids": prompt, "completion_token_ids": sampled})
        prompt = prompt + sampled[25 * rewrites :] + seen
    return _seconds(lambda: tb.request_spans(requests))


def collate_rollouts(count: int) -> float:
    """One rollout in which a parent and a sub-agent alternate, with 100 new tokens per request."""
    prompts, requests = [[0], [1]], []
    token_ids = np.random.default_rng(0).integers(50_000, size=(count, 2, 50)).tolist()
    for index, (sampled, observation) in enumerate(token_ids):
        requests.append((prompts[index % 2], sampled))
        prompts[index % 2] = prompts[index % 2] + sampled + observation
    return _seconds(lambda: tb.collate_rollouts([{"requests": requests, "outcome": 1.0}]))


def pack(count: int) -> float:
    """Short episodes of random lengths, for the cost of choosing their rows."""
    sizes = np.random.default_rng(0).integers(1, 200, count).tolist()
    return _seconds(lambda: tb.collate([[("generated", x)] for x in sizes], pack=True))


def read_chat_log(count: int) -> float:
    """The notebooks' log, repeated."""
    from notebooks.sample import sample_tokenizer  # The other sections need no transformers.

    lines = (ROOT / "notebooks" / "data" / "sample_log.jsonl").read_bytes().splitlines()
    tokenizer = sample_tokenizer()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "log.jsonl").write_bytes(b"\n".join(_repeat(lines, count)))
        return _seconds(lambda: tb.read_chat_log(path, tokenizer))


def _repeat(items: Iterable[Any], count: int) -> list[Any]:
    return list(itertools.islice(itertools.cycle(items), count))


def _seconds(call: Callable[[], Any]) -> float:
    return min(timeit.repeat(call, number=1, repeat=2))
