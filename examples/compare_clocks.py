"""Compares the clocks, Turn-PPO and two rates on five variants of the tool task.

    python examples/compare_clocks.py --figure docs/images/clocks.png

A run's score is its mean success over training, so it rewards learning early. At γ = 1, each
estimator gets the same number of tuning runs, and all reported scores come from other seeds.
"""

import argparse
import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from clock_report import BOTH, EVERY_TOKEN, HIDDEN_ERRORS, NEITHER, UNTUNED, draw, print_tables
from estimators import ESTIMATORS
from jax import Array
from tool_task import Task
from train_ppo import init, train_step

LAMBDAS = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.99, 1.0)
PAIRS = tuple((inside, between) for inside in (0.5, 0.8, 0.95, 1.0) for between in (0.5, 1.0))
TUNING_SEEDS = (-1, -2, -3)  # The held-out seeds count up from 0.

LONG = Task(turns=8, turn_tokens=8, filler=0, initial_success=0.1)
TASKS = {
    NEITHER: LONG,
    EVERY_TOKEN: dataclasses.replace(LONG, argument_tokens=8),
    HIDDEN_ERRORS: dataclasses.replace(LONG, shows_errors=False),
    BOTH: dataclasses.replace(LONG, argument_tokens=8, shows_errors=False),
    "Long observations": Task(filler=64),
}


@functools.partial(jax.jit, static_argnames=("task", "clock", "steps"))
def learning_curve(
    seed: int, task: Task, clock: str, gamma: float, lambda_: Any, steps: int
) -> Array:
    """The share of each step's episodes that succeed."""

    def step(state: Any, _: None) -> tuple:
        state, summary = train_step(state, task, clock, gamma, lambda_)
        return state, summary["success"]

    return jax.lax.scan(step, init(seed, task), length=steps)[1]


@functools.cache
def run(task: Task, steps: int, name: str, lambda_: Any, seed: int) -> float:
    """One run's score."""
    return float(learning_curve(seed, task, name, 1.0, lambda_, steps).mean())


def measure(score: Callable[[str, Any, int], float], seeds: int) -> dict[str, Any]:
    """Tunes each estimator on one task, then scores it on the held-out seeds."""

    def held_out(name: str, lambda_: Any) -> list[float]:
        return [score(name, lambda_, seed) for seed in range(seeds)]

    result: dict[str, Any] = {"tuning": {}, "best": {}, "tuned": {}, "untuned": {}}
    for name, estimator in ESTIMATORS.items():
        grid = PAIRS if estimator.two_rates else LAMBDAS
        tuning = [(x, np.mean([score(name, x, seed) for seed in TUNING_SEEDS])) for x in grid]
        best, _ = max(tuning, key=lambda trial: trial[1])
        result["tuning"][name], result["best"][name] = tuning, best
        result["tuned"][name] = held_out(name, best)
        if not estimator.two_rates:  # Two equal rates are the skip-observation clock.
            result["untuned"][name] = held_out(name, UNTUNED)
    return result | {"no_decay": held_out("turn", 1.0)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--figure", default="clocks.png", help="where to save the figure")
    parser.add_argument("--seeds", type=int, default=10, help="held-out seeds")
    parser.add_argument("--steps", type=int, default=250)
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path, help="write the scores to this JSON file")
    files.add_argument("--load", type=Path, help="report saved scores, and train nothing")
    args = parser.parse_args()
    if args.seeds < 2 or args.steps < 1:
        parser.error("--seeds must be 2 or more for an interval, and --steps 1 or more")

    results = {}
    if args.load:
        results = json.loads(args.load.read_text())
    else:
        for title, task in TASKS.items():
            print(f"Training: {title}", file=sys.stderr)
            results[title] = measure(functools.partial(run, task, args.steps), args.seeds)
            if args.save:
                args.save.write_text(json.dumps(results))
    print_tables(results)
    draw(results, args.figure)


if __name__ == "__main__":
    main()
