"""Reads the settings at the top of notebooks 2 and 3. Each error names the setting to change."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sample import sample_tokenizer
from transformers import AutoTokenizer

import tbgae_jax as tb


@contextlib.contextmanager
def attribute_errors(setting: str, advice: str = "") -> Iterator[None]:
    """Starts the message of an error in this block with the name of `setting`."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"{setting}: {error}\n{advice}".strip()) from None


def load_tokenizer(name: str | None, template: str | None) -> Any:
    """The named tokenizer or the sample's, with its own chat template or the one in a file."""
    if name is None:
        print("This is the sample's small tokenizer. For your own log, set TOKENIZER.")
    with attribute_errors("TOKENIZER"):
        tokenizer = sample_tokenizer() if name is None else AutoTokenizer.from_pretrained(name)
    if template is not None:
        with attribute_errors("TEMPLATE"):
            tokenizer.chat_template = Path(template).read_text(encoding="utf-8")
    return tokenizer


def read_episodes(log: str, messages: Any, tokenizer: Any, options: Any) -> tuple[list, np.ndarray]:
    """The episodes and outcomes of `log`, or of `messages` if they are given."""
    advice = "Here, TEMPLATE sets chat_template, and OPTIONS holds any other argument."
    with attribute_errors("LOG" if messages is None else "MESSAGES", advice):
        if messages is None:
            return tb.read_chat_log(log, tokenizer, **options)
        return [tb.chat_spans(messages, tokenizer, **options)], np.full(1, np.nan)


def collate_episode(episodes: list, outcomes: np.ndarray, index: int, outcome: Any) -> dict:
    """A batch of one episode, with a row per part. `outcome` replaces the log's."""
    if not isinstance(index, int | np.integer) or not -len(episodes) <= index < len(episodes):
        raise ValueError(f"EPISODE is {index!r}; expected an index from 0 to {len(episodes) - 1}.")
    batch = tb.collate([episodes[index]], chains=True)
    if outcome is None and np.isnan(outcome := outcomes[index]):
        outcome = 0.0 if "rewards" in batch else 1.0
        cause = "rewards on its turns and no outcome" if "rewards" in batch else "no reward"
        print(f"This conversation has {cause}, so OUTCOME is taken to be {outcome:g}.")
    if not isinstance(outcome, int | float | np.number) or not np.isfinite(outcome):
        raise ValueError(f"OUTCOME is {outcome!r}; expected a finite number, or None.")
    return tb.collate([episodes[index]], per_episode={"outcome": [outcome]}, chains=True)


def align_values(values: Any, batch: dict) -> np.ndarray:
    """The critic's values in the batch's shape, with NaN where none is given.

    `values` is one list, or a list per part. It covers every token, or leaves out repeated
    history, or has only the generated tokens. A list per part may also include the padding.
    """
    with attribute_errors("VALUES", "Expected a list of numbers, or one such list per part."):
        lists = [values] if np.ndim(values[0] if len(values) else 0) == 0 else values
        lists = [np.asarray(x, float).ravel() for x in lists]
    sizes, generated = [len(x) for x in lists], batch["action_mask"]
    masks = batch["segment_ids"] > 0, batch["valid"], generated, np.ones_like(generated)
    for mask in masks:
        if sizes in ([mask.sum()], mask.sum(1).tolist()):
            result = np.full(mask.shape, np.nan)
            result[mask] = np.concatenate(lists)
            if not np.isfinite(result[generated]).all():
                raise ValueError("VALUES is NaN or infinite on a generated token.")
            return result
    every, new, sampled = (x.sum(1).tolist() for x in masks[:3])
    raise ValueError(
        f"VALUES has {sizes} entries; expected, per part or in total, {every} for every token, "
        f"{new} without repeated history, or {sampled} for the generated tokens."
    )
