"""Times the library beside its peers and the elementwise floor: `python -m benchmarks.speed`.

It runs on whatever JAX finds. A peer that is not installed is left out.
"""

import argparse
import math
from functools import partial

import jax

from benchmarks import host, peers, training_run
from benchmarks.measure import geometric_mean, ms, race, row, table
from benchmarks.workloads import Workload
from tbgae_jax import CLOCKS

SHAPES = {
    "plain": [
        (2048, 128),
        (2600, 101),
        (1500, 333),
        (256, 4096),
        (100, 10_000),
        (5, 200_003),
        (8, 262_144),
    ],
    "odd": [(2048, 511), (256, 1023), (512, 2047), (64, 16_383), (8, 131_071), (4, 262_143)],
    "ends": [(8, 512), (25, 262_144), (256, 262_144)],
}
STEP_SHAPES = [(64, 4096), (256, 4096), (64, 16_383), (48, 24_576), (32, 32_768), (8, 262_144)]
LARGE_SHAPES = [(512, 4096), (64, 32_768), (256, 262_144)]
WINDOW_SHAPES = [(8, 1000), (2048, 128), (4096, 256), (512, 2048)]
INTERFACE_SHAPE = (64, 16_384)


def name_of(shape: tuple[int, int]) -> str:
    return "{:,} × {:,}".format(*shape)


def by_shape(section: str) -> None:
    """The plain call under each clock. The peer is rlax, or without it a scan by hand."""
    races = {}
    for shape in SHAPES[section]:
        work = Workload(shape)
        races[shape] = race(work.baselines() | work.clocks())
    _, *others = (name for name in races[shape] if name not in CLOCKS)
    peer = others[0]
    table(
        f"Shape ({section})",
        *races[shape],
        f"× {peer}",
        f"Compile s ({peer})",
        f"Bytes per token ({peer})",
    )
    ratios = {name: [] for name in ("Floor", *others)}
    for shape, results in races.items():
        ours, theirs = [results[clock] for clock in CLOCKS], results[peer]
        for name, found in ratios.items():
            found.append(geometric_mean(results[name].seconds / x.seconds for x in ours))
        temporaries = max(x.temporary_bytes for x in ours), theirs.temporary_bytes
        row(
            name_of(shape),
            *map(ms, results.values()),
            f"{ratios[peer][-1]:.2f}",
            f"{max(x.compile_seconds for x in ours):.2f} ({theirs.compile_seconds:.2f})",
            "{:.1f} ({:.1f})".format(*(x / math.prod(shape) for x in temporaries)),
        )
    print(
        "\nGeometric mean:", ", ".join(f"{geometric_mean(x):.2f} × {n}" for n, x in ratios.items())
    )


def run() -> None:
    """What a trainer waits for: 100 steps on real episodes, with compiling."""
    batches = training_run.batches()
    table("100 steps", "Shapes", "With compiling, s", "Once compiled, s")
    for name, (shapes, first, second) in training_run.seconds(batches).items():
        row(name, shapes, f"{first:.1f}", f"{second:.2f}")
    print(f"\nPadding: {training_run.padding(batches):.0%} of the positions")


def steps() -> None:
    """The packed call and step against the same by hand, and what `summarize` adds."""
    pairs = {
        "`gae` × hand": ("`gae` by hand", "`gae`"),
        "Step × hand": ("Step by hand", "Step"),
        "With `next_value` × hand": ("Step by hand", "With `next_value`"),
        "`summarize` / step": ("With `summarize`", "Step"),
    }
    races = {shape: race(Workload(shape).steps()) for shape in STEP_SHAPES}
    table("Shape", *races[STEP_SHAPES[0]], *pairs)
    ratios = [[x[a].seconds / x[b].seconds for a, b in pairs.values()] for x in races.values()]
    for (shape, results), own in zip(races.items(), ratios, strict=True):
        row(name_of(shape), *map(ms, results.values()), *(f"{x:.2f}" for x in own))
    means = (f"{geometric_mean(x):.2f}" for x in zip(*ratios, strict=True))
    row("Geometric mean", *[""] * len(results), *means)
    each = [geometric_mean(x[name].compile_seconds for x in races.values()) for name in results]
    compiles = dict(zip(results, each, strict=True))
    costs = (max(x := compiles[a] / compiles[b], 1 / x) for a, b in pairs.values())
    row("Compile s, and ours / theirs", *(f"{x:.2f}" for x in (*each, *costs)))


def large() -> None:
    """The sizes of a real trainer. GB/s counts the 17 bytes per token of inputs and results."""
    races = {shape: race(Workload(shape).for_accelerator()) for shape in LARGE_SHAPES}
    table("Program", *map(name_of, races))
    for name in races[LARGE_SHAPES[0]]:
        row(name, *(ms(results[name]) for results in races.values()))
    rates = (17 * math.prod(shape) / x["`gae`"].seconds / 1e9 for shape, x in races.items())
    row("`gae`, GB/s", *(f"{x:.0f}" for x in rates))


def calls() -> None:
    """Each way of calling, and the other functions."""
    work = Workload(INTERFACE_SHAPE)
    table(f"Call at {name_of(INTERFACE_SHAPE)}", "ms", "Compile s", "Bytes per token")
    for name, result in race(work.interfaces() | work.pieces()).items():
        temporaries = f"{result.temporary_bytes / work.mask.size:.1f}".replace("nan", "")
        row(name, ms(result), f"{result.compile_seconds:.1f}", temporaries)


def windows() -> None:
    races = {shape: race(Workload(shape).resetting()) for shape in WINDOW_SHAPES}
    table("Environments × steps", *races[WINDOW_SHAPES[0]])
    for shape, results in races.items():
        row(name_of(shape), *map(ms, results.values()))


def on_host() -> None:
    table("Call", "Size", "s", "At ten times the size, s")
    for name, unit, size, seconds in (
        ("`collate`", "episodes", 1000, host.collate),
        ("`collate`, short episodes", "episodes", 40_000, host.pack),
        ("`collate_rollouts`", "requests", 100, host.collate_rollouts),
        ("`read_chat_log`", "episodes", 1000, host.read_chat_log),
        ("`request_spans`", "requests", 100, host.request_spans),
        ("with rewritten history", "requests", 100, partial(host.request_spans, rewrites=True)),
    ):
        row(name, f"{size:,} {unit}", *(f"{seconds(x):.3f}" for x in (size, 10 * size)))


def main() -> None:
    others = {x.__name__: x for x in (run, steps, large, calls, windows, on_host)}
    sections = [*others, *SHAPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Times are in ms.")
    print("Installed peers:", ", ".join(peers.INSTALLED) or "none")
    for section in args.only:
        if section in SHAPES:
            by_shape(section)
        else:
            others[section]()


if __name__ == "__main__":
    main()
