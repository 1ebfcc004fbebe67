"""A trainer's first 100 steps, on batches that `collate` shapes by default."""

import time

import jax
import numpy as np

import tbgae_jax as tb
from benchmarks import peers
from benchmarks.workloads import packed_step
from tests.helpers.support import load

STEPS, EPISODES_PER_STEP = 100, 64
type Batch = dict[str, np.ndarray]


def batches() -> list[Batch]:
    """Real episodes, drawn afresh for each step. A tenth of them are truncated."""
    rng, episodes, found = np.random.default_rng(0), load("episodes"), []
    for _ in range(STEPS):
        drawn = rng.choice(episodes, EPISODES_PER_STEP)
        batch = tb.collate(
            [x["spans"] for x in drawn],
            per_episode={"outcome": np.float32([x["outcome"] or 0 for x in drawn])},
            truncated=rng.random(len(drawn)) < 0.1,
            labels=True,
            pack=True,
        )
        values = rng.random(batch["action_mask"].shape, np.float32)
        found.append(batch | {"values": values, "rewards": values * batch["action_mask"] / 99})
    return found


def padding(batches: list[Batch]) -> float:
    """The share of all positions."""
    return np.mean(np.concatenate([x["segment_ids"].ravel() == 0 for x in batches]))


def seconds(batches: list[Batch]) -> dict[str, tuple[int, float, float]]:
    """For each step function, the shapes that it meets, and its time cold and then warm."""

    def by_hand(batch: Batch) -> tuple[jax.Array, ...]:
        names = "values", "action_mask", "turn_ends", "segment_ids", "rewards"
        return peers.step_by_hand(batch["outcome"].shape[-1], **{x: batch[x] for x in names})

    shapes = len({(x["values"].shape, x["outcome"].shape) for x in batches})
    on_device, found = jax.device_put(batches), {}
    for name, function in (("By hand", by_hand), ("The step", lambda x: packed_step(**x))):
        jax.clear_caches()
        step, marks = jax.jit(function), [time.perf_counter()]
        for _ in ("cold", "warm"):
            for batch in on_device:
                jax.block_until_ready(step(batch))
            marks.append(time.perf_counter())
        found[name] = shapes, *np.diff(marks)
    return found
