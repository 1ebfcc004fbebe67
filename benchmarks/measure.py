"""Times programs side by side."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

SECONDS_PER_PROGRAM = 1.0


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    jit: bool = True


class Result(NamedTuple):
    seconds: float
    compile_seconds: float
    temporary_bytes: float


def race(programs: dict[str, Program]) -> dict[str, Result]:
    """Median times over rounds in which each program runs twice and its second run counts.

    Compile times include tracing and start from empty caches. A program without `jit` has its
    first call timed instead.
    """
    calls, costs = {}, {}
    for name, (function, arguments, jit) in programs.items():
        jax.clear_caches()
        start = time.perf_counter()
        calls[name] = jax.jit(function).lower(*arguments).compile() if jit else function
        if not jit:
            jax.block_until_ready(function(*arguments))
        temporaries = calls[name].memory_analysis().temp_size_in_bytes if jit else np.nan
        costs[name] = time.perf_counter() - start, temporaries

    def once(name: str) -> float:
        start = time.perf_counter()
        jax.block_until_ready(calls[name](*programs[name].arguments))
        return time.perf_counter() - start

    for name in programs:
        once(name)
    rounds, deadline = [], time.perf_counter() + SECONDS_PER_PROGRAM * len(programs)
    while len(rounds) < 5 or time.perf_counter() < deadline:
        rounds.append([(once(name), once(name))[1] for name in programs])
    medians = np.median(rounds, 0)
    return {name: Result(medians[i], *costs[name]) for i, name in enumerate(programs)}


def table(*columns: str) -> None:
    print()
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def ms(result: Result) -> str:
    return f"{float(f'{result.seconds * 1e3:.3g}'):g}"


def geometric_mean(ratios: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(ratios)))))
