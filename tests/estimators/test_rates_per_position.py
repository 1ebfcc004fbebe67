"""γ and λ with the shape of the values."""

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.cases import EVERYTHING, random_case, split_arrays
from tests.helpers.support import CLOCKS, assert_close, default_promotion


def a_case(clock, features=EVERYTHING, dtype=np.float32, length=37):
    """NaN wherever no hop decays."""
    rng = np.random.default_rng(0)
    case = random_case(rng, (6, length), clock, features, dtype=dtype)
    read = np.zeros((6, length), bool)
    layout = case["action_mask"], clock, 1, case.get("turn_ends"), case.get("segment_ids")
    for row, _, nodes, decays, _ in oracle.walk(*layout):
        read[row][nodes] = decays
    rates = ("gamma",) if "adaptive" in features else ("gamma", "lambda_")
    return case | {
        n: np.where(read, rng.choice([0, 0.5, 0.9, 1], read.shape), np.nan) for n in rates
    }


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("features", [EVERYTHING, {"outcome", "adaptive"}])
def test_random_batches(clock, features):
    case = a_case(clock, features)
    assert_close(tb.gae(**case), oracle.gae(**case))


@pytest.mark.parametrize("length", [1, 37])
def test_token_rewards_in_rows_that_need_padding(length):
    case = a_case("skip_observation", {"rewards"}, length=length)
    assert_close(tb.gae(**case), oracle.gae(**case))


def test_pmap():
    case = a_case("turn", {"outcome"})
    assert_close(tb.pmap_gae(**case, devices=jax.devices("cpu")[:3]), oracle.gae(**case))


@pytest.mark.filterwarnings("ignore")  # rlax's own imports.
def test_against_rlax():
    rlax = pytest.importorskip("rlax")
    rewards, gamma, lambda_ = np.random.default_rng(0).random((3, 300), np.float32)
    values, gamma[::17] = np.random.default_rng(1).random(301, np.float32), 0
    with default_promotion():
        want = rlax.truncated_generalized_advantage_estimation(rewards, gamma, lambda_, values)
    rest = dict(rewards=rewards, gamma=gamma, lambda_=lambda_)
    got = tb.gae(values[:-1], np.ones(300), clock="all_token", next_value=values[-1], **rest)
    assert_close(got.advantages, want)
    flags = dict.fromkeys(("terminated", "truncated"), np.zeros(300, bool))
    assert_close(tb.step_gae(values[:-1], next_values=values[1:], **flags, **rest).advantages, want)


def test_float64_rates_keep_their_precision():
    case = dict(values=np.zeros(100_000), action_mask=np.ones(100_000, bool), outcome=1.0)
    got = tb.gae(**case, clock="skip_observation", gamma=np.full(100_000, 0.99999), lambda_=1.0)
    assert_close(got.advantages, 0.99999 ** np.arange(99_999, -1, -1))


def test_gradient_in_the_rates(x64):
    case, rng = a_case("turn", dtype=np.float64), np.random.default_rng(1)
    rates = {name: case[name] for name in ("gamma", "lambda_")}
    gradient = jax.jit(jax.grad(lambda x: tb.gae(**case | x, stop_gradient=False).targets.sum()))
    for name, got in gradient(rates).items():
        step = 1e-6 * rng.normal(size=got.shape)
        up, down = (oracle.gae(**case | {name: case[name] + s})[1].sum() for s in (step, -step))
        assert (got * step).sum() == pytest.approx((up - down) / 2, 1e-6)


@pytest.mark.parametrize("entry", [1.5, np.nan])
def test_an_entry_out_of_range_is_a_fault(entry):
    case = dict(values=np.zeros((2, 3)), action_mask=np.ones((2, 3), bool), outcome=1.0)
    case |= dict(clock="skip_observation", gamma=1.0, lambda_=np.array([[1, 1, 1], [1, entry, 1]]))
    with pytest.raises(ValueError, match=r"lambda_ is outside .* row 1, position 1"):
        tb.gae(**case)
    arrays, settings = split_arrays(case)
    got = jax.jit(lambda x: tb.gae(**x, **settings))(arrays).targets
    np.testing.assert_array_equal(got, [[1] * 3, [np.nan] * 3])
    assert tb.summarize(**case)["faults/rate_out_of_range"] == 1
