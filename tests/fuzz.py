"""Random calls against the oracle: `python -m tests.fuzz --programs 500 --calls 200`.

A program is one choice of clock, arguments, shape, dtypes and backend. Each call
gives it a new batch, γ and λ. A third of the programs take ragged episodes through a `Layout`,
in parts and on meshes.
"""

import argparse
import functools

import jax
import numpy as np

import tbgae_jax as tb
from tests.helpers import oracle, ragged
from tests.helpers.cases import random_case, random_features
from tests.helpers.support import (
    CLOCKS,
    accelerator_branches,
    assert_close,
    configure,
    use_implementation,
)

BACKENDS = [  # Five, so that each meets both kinds of program.
    functools.partial(use_implementation, "blocked"),
    functools.partial(use_implementation, "associative_scan"),
    functools.partial(accelerator_branches, "cuda"),
    functools.partial(use_implementation, "associative_scan"),
    functools.partial(accelerator_branches, "tpu"),
]


def check(rng, shape, clock, features, calls, dtype=np.float32, mask_dtype=bool, function=tb.gae):
    """`function` takes the array keywords of `tb.gae`."""
    for _ in range(calls):
        case = random_case(rng, shape, clock, features, dtype=dtype)
        expected, mask = oracle.gae(**case), case["action_mask"]
        result = tuple(map(np.asarray, function(**case | {"action_mask": mask.astype(mask_dtype)})))
        assert_close(result, expected, atol=1e-12 if dtype == np.float64 else 1e-5)
        assert not result[0][~mask].any()
        assert not result[1][~np.isfinite(case["values"])].any()


def check_program(seed, calls):
    """Arguments, lengths and dtypes, on one device."""
    rng = np.random.default_rng(seed)
    features = random_features(rng, clock := str(rng.choice(CLOCKS)))
    length = int(rng.choice([rng.integers(1, 20), rng.integers(20, 140), rng.integers(140, 600)]))
    length += 8200 * (rng.random() < 0.02)  # Long enough for a deep associative_scan.
    dtype = np.float64 if rng.random() < 0.2 else np.float32
    mask_dtype = [bool, np.int32, np.float32][rng.integers(3)]
    function = functools.partial(tb.gae, stop_gradient=bool(rng.integers(2)))
    with jax.enable_x64(bool(dtype == np.float64 or rng.random() < 0.1)):
        check(rng, (4, length), clock, features, calls, dtype, mask_dtype, function)


def check_layouts(seed, calls):
    """Ragged episodes in parts, under one placement, against the same episodes laid out whole."""
    rng = np.random.default_rng(seed)
    clock, placement = str(rng.choice(CLOCKS)), str(rng.choice(list(ragged.PLACEMENTS)))
    options = {name: bool(rng.random() < 0.7) for name in ragged.OPTIONS}
    rates = str(rng.choice(ragged.RATES))
    for _ in range(calls):
        laid = ragged.lay_out(rng, placement, **options)
        ragged.check_estimates(laid, clock, rates)
        ragged.check_pieces(laid)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the first program's")
    args = parser.parse_args()
    configure()
    for seed in range(args.seed, args.seed + args.programs):
        print("program", seed, flush=True)
        with BACKENDS[seed % len(BACKENDS)]():
            (check_layouts if seed % 6 < 2 else check_program)(seed, args.calls)
    print(args.programs * args.calls, "calls agree with the oracle")


if __name__ == "__main__":
    main()
