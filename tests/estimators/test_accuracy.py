"""Error against float64 on long rows, with decays that float32 cannot tell from 1."""

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle, real
from tests.helpers.support import CLOCKS, assert_close

pytestmark = pytest.mark.optimized

SETTINGS = [(0.99999, 1.0), (0.999999, 0.999999), (0.999, 0.999), (1.0, tb.LengthAdaptive())]


def long_case(clock, length=262_144):
    """Rows with every token generated, and one with real turns."""
    noise = np.random.default_rng(0).random(length, np.float32)
    mask = np.ones((3, length), bool)
    mask[2] = np.resize(np.concatenate(real.real_masks()), length)
    values = np.array([noise, np.full(length, 0.99, np.float32), noise])
    return {"values": values, "action_mask": mask, "outcome": 1.0, "clock": clock}


def check_long_rows(clock, implementation="auto"):
    case = long_case(clock)
    if clock == "turn":
        case["action_mask"][:2, ::2] = False
    for gamma, lambda_ in SETTINGS:
        rates = {"gamma": gamma, "lambda_": lambda_}
        actual = tb.gae(**case, **rates, implementation=implementation)
        assert_close(actual, oracle.gae(**case, **rates), 1e-6)


@pytest.mark.parametrize("clock", CLOCKS)
def test_long_rows(clock):
    check_long_rows(clock)


@pytest.mark.slow
def test_long_rows_on_the_reference_backend():
    check_long_rows("skip_observation", "associative_scan")


@pytest.mark.slow
def test_long_rows_on_the_accelerator_branches(as_on_accelerator):
    check_long_rows("skip_observation")


def test_sweep_keeps_python_floats_whole():
    case, gammas, lambdas = long_case("all_token"), [0.999999, 0.99999], [0.999999]
    got = tb.sweep(**case, gammas=gammas, lambdas=lambdas)
    for i, gamma in enumerate(gammas):
        want = oracle.gae(**case, gamma=gamma, lambda_=0.999999)
        assert_close(tuple(x[i, 0] for x in got), want, 1e-6)


def test_a_traced_rate_is_exact_for_its_own_dtype():
    case, gamma = long_case("all_token") | {"lambda_": 1.0}, np.float32(0.99999)
    got = jax.jit(lambda case, gamma: tb.gae(**case, clock="all_token", gamma=gamma))(
        {name: x for name, x in case.items() if name != "clock"}, gamma
    )
    assert_close(got, oracle.gae(**case, gamma=float(gamma)), 1e-6)


@pytest.mark.slow
def test_ten_times_the_length():
    values = np.random.default_rng(0).random(2_621_440, np.float32)
    case = {"values": values, "action_mask": np.ones(values.shape, bool), "outcome": 1.0}
    case |= {"clock": "skip_observation", "gamma": 0.999999, "lambda_": 0.9999999}
    assert_close(tb.gae(**case), oracle.gae(**case), 1e-6)
