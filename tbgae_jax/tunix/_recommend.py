"""Joins the learner's batches for `tb.recommend_settings`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import tbgae_jax as tb
from tbgae_jax.tunix._config import AgenticPPOConfig
from tbgae_jax.tunix._models import TrainExample
from tbgae_jax.tunix._rows import Rows


def recommend_settings(
    batches: Sequence[tuple[Rows, TrainExample, np.ndarray]],
    config: AgenticPPOConfig,
    **options: Any,
) -> tb.Recommendation:
    """Each batch is its rows with `values`, its example, and its scores."""
    if not batches:
        raise ValueError("dataset is empty; expected batches of prompts to measure on.")
    all_rows, examples, scores = zip(*batches, strict=True)
    rows = {name: np.concatenate([x[name] for x in all_rows]) for name in all_rows[0]}
    offsets = np.cumsum([0, *(len(x["group_ids"]) for x in all_rows[:-1])])
    group_ids = [x["group_ids"] + offset for x, offset in zip(all_rows, offsets, strict=True)]
    options.setdefault("gamma", config.gamma)
    if config.loss_mean == "episode":
        options["token_weights"] = _join_responses([x.policy_weights for x in examples])
    return tb.recommend_settings(
        rows["values"],
        tb.Layout.from_batch(rows),
        scores=_join_responses(scores),
        rewards=_join_responses([x.rewards for x in examples]),
        outcome=rows["outcome"],
        group_ids=np.concatenate(group_ids),
        **options,
    )


def _join_responses(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Their rows together, with the last position, which has a value and no token."""
    joined = np.concatenate(arrays, -2)
    return np.pad(joined, [(0, 0)] * (joined.ndim - 1) + [(0, 1)])
