"""Lays episodes out in rows: a prompt padded on the left, then a response padded on the right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tunix.rl.agentic import utils
from tunix.rl.agentic.agents.agent_types import TrajectoryStatus

import tbgae_jax as tb
from tbgae_jax.tunix._episodes import Episode
from tbgae_jax.tunix._sampler import BatchedSampler

type Rows = dict[str, np.ndarray]


def to_rows(episodes: Sequence[Episode], sampler: BatchedSampler, row_multiple: int) -> Rows:
    """`tb.collate`'s batch, with `prompt_ids` and `prompt_mask`. Unused episodes are empty rows.

    Position t describes response token t. There is one position more than `max_response_length`,
    for the value after the last token.
    """
    config, pad = sampler.config, sampler.engine.rollout.pad_id()
    truncated = [
        x.used
        and config.truncation == "bootstrap"
        and x.trajectory.status != TrajectoryStatus.SUCCEEDED
        for x in episodes
    ]
    # A stand-in for the prompt's last token, whose label is the response's first.
    start = ("prompt", {"token_ids": [pad], "sampler_log_probs": [0.0], "rewards": 0.0})
    spans = [
        [start, *(_spans(x, sampler, cut) if x.used else ())]
        for x, cut in zip(episodes, truncated, strict=True)
    ]
    rows = tb.collate(
        spans,
        truncated=truncated,
        labels=True,
        length=config.max_response_length + 1,
        row_multiple=row_multiple,
        fill={"token_ids": pad, "labels": pad, "sampler_log_probs": 0.0},
    )
    shape = len(rows["labels"]), sampler.rollout.max_prompt_length
    ids, mask = np.full(shape, pad, np.int32), np.zeros(shape, bool)
    mask[:, -1] = True  # An empty row attends to one token, so that no model gives it NaN.
    outcome = np.zeros((shape[0], 1), np.float32)
    for row, episode in enumerate(episodes):
        if episode.used:
            prompt = episode.trajectory.prompt_tokens
            ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, True
            outcome[row] = episode.reward - rows["rewards"][row].sum()
    group_ids = np.arange(shape[0], dtype=np.int32)[:, None] // config.num_generations
    return rows | {
        "prompt_ids": ids,
        "prompt_mask": mask,
        "outcome": outcome,
        "group_ids": group_ids,
    }


def _spans(episode: Episode, sampler: BatchedSampler, truncated: bool) -> list[tuple[str, Any]]:
    steps = episode.trajectory.steps
    spans: list[tuple[str, Any]] = []
    reply = utils.get_recent_env_messages(episode.messages)
    out_of_room = episode.trajectory.status == TrajectoryStatus.MAX_CONTEXT_LIMIT_REACHED
    for step in steps:
        count = int(step.assistant_masks.sum())  # The parser may have appended tokens.
        turn, observation = step.assistant_tokens[:count], list(step.assistant_tokens[count:])
        if step.env_tokens is not None:
            observation += list(step.env_tokens)
        unfinished = (
            step is steps[-1] and out_of_room and not reply and not sampler.has_stopped(turn)
        )
        if count:
            arrays = {"token_ids": turn, "sampler_log_probs": step.logprobs[:count]}
            role = "unfinished" if unfinished else "generated"
            spans.append((role, arrays | {"rewards": float(step.reward)}))
        if observation and not unfinished:
            spans.append(("observation", {"token_ids": observation}))
    if truncated and reply and steps[-1].env_tokens is None:
        # Tunix drops the last observation. The critic is trained after one, so put it back.
        tokens, _ = utils.tokenize_and_generate_masks(
            reply, sampler.engine.tokenizer, sampler.chat_parser, contains_generation_msg=True
        )
        length = sum(len(arrays["token_ids"]) for _, arrays in spans)
        if 0 < len(tokens) <= sampler.config.max_response_length - length:
            spans.append(("observation", {"token_ids": tokens}))
    return spans
