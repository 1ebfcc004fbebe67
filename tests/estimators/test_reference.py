"""Known answers, real episodes and random batches."""

import functools

import numpy as np
import pytest

import tbgae_jax as tb
from tests import fuzz
from tests.helpers import oracle, ragged, real
from tests.helpers.cases import EVERYTHING, random_case
from tests.helpers.support import CLOCKS, assert_close, load

MASK = [1, 1, 0, 0, 0, 1, 1]
RATES = {"gamma": 0.9, "lambda_": 0.8}


def test_worked_example():
    result = tb.gae([0.2, 0.4, 9, 9, 9, 0.5, 0.8], MASK, clock="turn", outcome=1, **RATES)
    assert isinstance(result, tb.Estimate)
    assert_close(result.targets, [0.81, 0.81, 0, 0, 0, 1, 1], 1e-6)
    assert_close(result.advantages, [0.61, 0.41, 0, 0, 0, 0.5, 0.2], 1e-6)
    weights = [tb.terminal_weights(MASK, clock=clock, **RATES)[0] for clock in CLOCKS]
    assert_close(weights, [0.72**6, 0.72**3, 0.72], 1e-6)


@pytest.mark.parametrize("case", load("peer_outputs"), ids=lambda case: case["source"])
def test_peer_outputs(case, x64):
    want = case["advantages"], case["targets"]
    assert_close(oracle.gae(**case["inputs"]), want, 1e-7)
    assert_close(tb.gae(**case["inputs"]), want, 1e-7)


@pytest.mark.parametrize("case", load("known_faults"), ids=lambda case: case["fault"])
def test_other_trainers_bugs(case):
    assert_close(tb.gae(**case["inputs"]).advantages, case["advantages"], 0)


@pytest.mark.slow
@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("layout", ["left", "right", "packed"])
@pytest.mark.optimized
def test_real_episodes(clock, layout):
    case = real.packed() if layout == "packed" else real.padded(layout)
    values = np.random.default_rng(0).random(case["action_mask"].shape, np.float32)
    case |= {"values": values, "clock": clock, "gamma": 0.999, "lambda_": 0.98}
    assert_close(tb.gae(**case), oracle.gae(**case))


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize(
    "features",
    [{"outcome"}, EVERYTHING, {"rewards", "segment_ids", "adaptive"}, EVERYTHING - {"segment_ids"}],
    ids=["outcome", "everything", "adaptive", "unpacked"],
)
def test_random_batches(clock, features):
    fuzz.check(np.random.default_rng(1), (16, 83), clock, features, calls=20)


@pytest.mark.parametrize("length", [1, 7, 8, 9, 64, 65, 8193, 70001])
def test_lengths_around_every_block_size(length):
    fuzz.check(np.random.default_rng(length), (2, length), "turn", {"outcome"}, calls=3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.optimized
def test_random_programs(seed):
    fuzz.check_program(seed, calls=10)


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_accelerator")
class TestAcceleratorBranches:
    @pytest.mark.parametrize(
        ("stop_gradient", "length", "clock", "features"),
        [
            (True, 7, "turn", {"outcome"}),
            (True, 601, "all_token", EVERYTHING),
            (False, 130, "turn", EVERYTHING),
        ],
    )
    def test_random_batches(self, stop_gradient, length, clock, features):
        function = functools.partial(tb.gae, stop_gradient=stop_gradient)
        fuzz.check(np.random.default_rng(2), (4, length), clock, features, 10, function=function)

    def test_sharded_parts(self):
        rng = np.random.default_rng(2)
        for _ in range(10):
            laid = ragged.lay_out(rng, "zigzag", **dict.fromkeys(ragged.OPTIONS, True))
            ragged.check_estimates(laid, "turn", "adaptive")


@pytest.mark.slow
@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("features", [(), ("turn_ends", "segment_ids", "adaptive")])
def test_terminal_weights(clock, features):
    for seed in range(20):
        case = random_case(np.random.default_rng(seed), (8, 45), clock, features)
        del case["values"]
        want = oracle.terminal_weights(**case)
        assert_close(tb.terminal_weights(**case), want, 1e-6)
    logs = np.asarray(tb.terminal_weights(**case, log=True))
    assert_close(np.exp(logs), want, 1e-6)
    assert (logs[~case["action_mask"]] == -np.inf).all()


def test_log_weights_do_not_underflow():
    mask = np.ones(100_000, bool)
    for gamma in (0.95, 1e-12, 0.999999):
        logs = tb.terminal_weights(mask, clock="all_token", gamma=gamma, lambda_=1, log=True)
        np.testing.assert_allclose(logs[0], 99_999 * np.log(gamma), rtol=1e-6)


def test_find_turn_ends_stops_at_episodes():
    ends = tb.find_turn_ends([1] * 8 + [0, 1], segment_ids=[1, 1, 2, 2, 2, 2, 2, 2, 2, 3])
    assert ends.dtype == bool
    assert np.flatnonzero(ends).tolist() == [1, 7, 9]
