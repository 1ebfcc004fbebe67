"""Judges `tb.recommend_settings` by how well its picks train.

    python examples/measure_clocks.py

On each task it trains with every setting. Then it measures early and late in other runs, and
reports the score of each pick over that of the best setting.
"""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from clock_report import UNTUNED, print_table
from compare_clocks import LAMBDAS, TASKS, run
from jax import Array
from recall_task import RecallTask
from tool_task import Task
from train_ppo import EPISODES, State, init, train_step

import tbgae_jax as tb

HELD_OUT_TASKS = {
    "Partial credit": Task(12, 4, 4, 2, initial_success=0.02, rewards_progress=True),
    "Causal transformer": RecallTask(),
}
STEP_COUNT, CHECKPOINTS, MICRO_BATCH_SIZE = 250, (40, 125), 256
TRAINING_SEEDS, MEASURING_SEEDS = (100, 101, 102), (300, 301)


def train(state: State, task: Task, step_count: int) -> State:
    for _ in range(step_count):
        state, _ = train_step(state, task, "turn", 1.0, UNTUNED)
    return state


@functools.partial(jax.jit, static_argnames="task")
def sample_micro_batch(state: State, task: Task, index: int) -> tuple[Array, Array, Array]:
    """Values, outcomes and scores. Every micro-batch of a state gets the same directions."""
    for_rollout, for_directions = jax.random.split(state.key)
    key = jax.random.fold_in(for_rollout, index)
    tokens, outcome = task.roll_out(state.actor, key, MICRO_BATCH_SIZE)
    compute_log_probs = functools.partial(task.compute_log_probs, tokens=tokens)
    scores = tb.sample_scores(compute_log_probs, state.actor, for_directions)
    return task.compute_values(state.critic, tokens), outcome, scores


def recommend(state: State, task: Task, episode_counts: list[int]) -> Iterator[tb.Recommendation]:
    """A recommendation from each number of episodes."""
    indices = range(-(-max(episode_counts) // MICRO_BATCH_SIZE))
    parts = zip(*(sample_micro_batch(state, task, i) for i in indices), strict=True)
    values, outcome, scores = map(np.concatenate, parts, (0, 0, 1), strict=True)
    for count in episode_counts:
        yield tb.recommend_settings(
            values[:count],
            np.tile(task.action_mask, (count, 1)),
            scores=scores[:, :count],
            outcome=outcome[:count],
            batch_size=EPISODES,
            gamma=1.0,
            lambdas=LAMBDAS,
        )


def judge_task(task: Any, episode_counts: list[int]) -> list[str]:
    """The default's relative score, and for each number of episodes, those of the picks."""
    scores = {
        (clock, x): np.mean([run(task, STEP_COUNT, clock, x, seed) for seed in TRAINING_SEEDS])
        for clock, x in itertools.product(tb.CLOCKS, LAMBDAS)
    }
    best_score = max(scores.values())
    results = [
        list(recommend(train(init(seed, task), task, step_count), task, episode_counts))
        for seed, step_count in itertools.product(MEASURING_SEEDS, CHECKPOINTS)
    ]
    cells = [f"{best_score:.2f}", f"{scores['turn', UNTUNED] / best_score:.2f}"]
    for picks in zip(*results, strict=True):
        ratios = [scores[x.clock, x.lambda_] / best_score for x in picks]
        abstention_count = sum(x.status != "measured" for x in picks)
        cells.append(f"{np.mean(ratios):.2f}, {min(ratios):.2f} ({abstention_count})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, nargs="+", default=[1024, 8192, 32_768])
    counts = parser.parse_args().episodes
    print("For each number of episodes: the picks' mean, their worst, and (abstentions).\n")
    print_table(
        ["Task", "Best score", "Default", *(f"{x:,} episodes" for x in counts)],
        ([title, *judge_task(task, counts)] for title, task in (TASKS | HELD_OUT_TASKS).items()),
    )


if __name__ == "__main__":
    main()
