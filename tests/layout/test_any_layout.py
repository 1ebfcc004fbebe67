"""Whatever the layout, results are those of the same episodes laid out whole."""

import itertools

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import ragged
from tests.helpers.support import (
    CLOCKS,
    IMPLEMENTATIONS,
    accelerator_branches,
    assert_close,
    collectives,
    make_mesh,
    use_implementation,
)

ALL = dict.fromkeys(ragged.OPTIONS, True)
SOME = [
    ("one device", dict(pack=False, chains=True, cuts=False, turns=False)),
    ("zigzag", dict(pack=True, chains=False, cuts=True, turns=True)),
    ("contiguous", dict(pack=True, chains=False, cuts=False, turns=False)),
]
QUICK = "zigzag"


CASES = {name: (name, ALL) for name in ragged.PLACEMENTS}
CASES |= {f"some {index}": case for index, case in enumerate(SOME)}


def list_clock_cases():
    """Each compiles slowly, so the clocks and backends alternate. The long fuzz has them all."""
    for index, name in enumerate(CASES):
        count = 3 if name == QUICK else 2 if name in ragged.PLACEMENTS else 1
        for turn in range(index, index + count):
            clock, backend = CLOCKS[turn % 3], IMPLEMENTATIONS[turn % 2]
            marks = [] if name == QUICK else [pytest.mark.slow]
            yield pytest.param(name, index % 7, clock, backend, marks=marks)


@pytest.mark.parametrize(("case", "seed", "clock", "backend"), list(list_clock_cases()))
def test_functions_with_a_clock(case, seed, clock, backend):
    rng, rates = np.random.default_rng(seed), ragged.RATES[(seed + CLOCKS.index(clock)) % 3]
    placement, options = CASES[case]
    with use_implementation(backend):
        for _ in range(12):
            ragged.check_estimates(ragged.lay_out(rng, placement, **options), clock, rates)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "backend"), list(zip(CASES, itertools.cycle(IMPLEMENTATIONS))))
def test_other_functions(case, backend):
    rng, (placement, options) = np.random.default_rng(1), CASES[case]
    with use_implementation(backend):
        for _ in range(12):
            ragged.check_pieces(ragged.lay_out(rng, placement, **options))


@pytest.mark.slow
def test_other_functions_on_the_tpu_branches():
    rng = np.random.default_rng(2)
    with accelerator_branches("tpu"):
        for _ in range(12):
            ragged.check_pieces(ragged.lay_out(rng, "one device", **ALL))


@pytest.mark.slow
def test_sweep_and_matching_lambda():
    laid = ragged.lay_out(np.random.default_rng(3), "zigzag", **ALL)
    values, gammas = laid.table(laid.rng.random), [0.5, 1.0]
    grid = dict(clock="turn", outcome=laid.outcome, gammas=gammas, lambdas=[0.8])
    got = np.asarray(tb.sweep(laid.spread(values), laid.layout, **grid).targets)
    for targets, gamma in zip(got[:, 0], gammas, strict=True):
        rest = (values, 0 * values, "turn", {"gamma": gamma, "lambda_": 0.8})
        laid.compare(targets, lambda x, rest=rest: ragged.whole_estimate(x, *rest)[1])

    active = [x for x in laid.episodes if x.mask.any()]
    turn_hops = sum(x.ends[x.mask][:-1].sum() for x in active)
    token_hops = sum(np.ptp(np.flatnonzero(x.mask)) for x in active)
    matched = tb.matching_lambda(
        laid.layout, clock="turn", gamma=1.0, lambda_=0.5, to_clock="all_token"
    )
    assert matched == pytest.approx(0.5 ** (turn_hops / token_hops))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("placement", "clock", "backend"),
    [
        ("one device", "all_token", "blocked"),
        ("zigzag", "turn", "blocked"),
        ("one device", "turn", "associative_scan"),
    ],
)
def test_gradients_through_parts_and_cuts(placement, clock, backend):
    """The estimate is linear in the values, so the oracle gives the gradient exactly."""
    laid = ragged.lay_out(np.random.default_rng(5), placement, **ALL)
    values, direction, weights = (laid.table(laid.rng.random) for _ in range(3))
    rates = {"gamma": 0.9, "lambda_": 0.8}

    def loss(x):
        call = dict(clock=clock, outcome=laid.outcome, stop_gradient=False, **rates)
        call["implementation"] = backend
        return (laid.spread(weights, 0) * tb.gae(x, laid.layout, **call).advantages).sum()

    def want(x):
        found = (ragged.whole_estimate(e, x, 0 * x, clock, rates)[0] for e in laid.episodes)
        return sum(weights[e.numbers] @ a for e, a in zip(laid.episodes, found, strict=True))

    gradient = np.asarray(jax.jit(jax.grad(loss))(laid.spread(values)))
    assert_close(
        (gradient * laid.spread(direction, 0)).sum(), want(values + direction) - want(values), 1e-4
    )


def test_an_episode_in_three_rows_counts_once():
    layout = tb.Layout(np.ones((4, 2)), next_segment=[1, 2, -1, -1])
    weights = tb.loss_weights(layout.action_mask, mean="episode", layout=layout)
    assert_close((weights * np.float32([[1], [1], [1], [0]])).sum(), 0.5)


def test_a_part_that_opens_with_a_new_token_shifts_from_the_part_before():
    valid = [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    layout = tb.Layout(valid, valid=valid, next_segment=[1, 2, -1])
    got = tb.shift_values([[1.0, 2, 99], [3, 4, 5], [6, 7, 8]], layout=layout)
    assert got.tolist() == [[0, 1, 2], [2, 3, 4], [0, 6, 7]]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
def test_traffic_does_not_grow_with_length(order):
    def traffic(length):
        chains = order == "zigzag"
        batch = tb.collate([[("prompt", 1)]], length=length, rows=4, segments=2, chains=chains)
        axes = dict(mesh=make_mesh((2, 2)), batch_axis="data", time_axis="time", order=order)
        batch, layout = tb.shard_batch(batch, **axes)
        x, mask = batch["positions"].astype(np.float32), batch["action_mask"]
        rates = {"gamma": 0.9, "lambda_": x}
        programs = (
            ragged.estimates.lower(layout, x, x, None, rates, "all_token"),
            ragged.pieces.lower(layout, x, batch["positions"], mask),
        )
        # Inside `shard_map` every collective is explicit, so the programs need no compiling.
        return [sorted(collectives(x, dialect="hlo")) for x in programs]

    short = traffic(64)
    assert all(short)
    assert short == traffic(1024)


def test_the_usual_layout_costs_two_collectives():
    batch = tb.collate([[("prompt", 1)]], length=64, labels=True, truncated=[True])
    batch, layout = tb.shard_batch(batch, mesh=make_mesh((1, 4)), time_axis="time", order="zigzag")
    x = batch["positions"].astype(np.float32)
    program = jax.jit(lambda x, at: tb.gae(x, at, rewards=x, clock="turn", gamma=1.0, lambda_=0.9))
    assert len(collectives(program.lower(x, layout).compile())) == 2
