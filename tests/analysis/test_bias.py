"""The closed form against simulation, and against the oracle's exact coefficients."""

import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle, real
from tests.helpers.support import CLOCKS, assert_close

# Adjacent turns, a gap inside a first turn, and a row with nothing generated.
MASK = np.array([[0, 1, 0, 1, 1, 0, 0, 1, 1, 1], [1, 1, 1, 0, 1, 0, 0, 0, 0, 0], [0] * 10], bool)
ENDS = np.array([[0, 0, 0, 0, 1, 0, 0, 1, 0, 1], [0, 1, 1, 0, 1, 0, 0, 0, 0, 0], [0] * 10], bool)
SHARE, NOISE, LAMBDAS = 0.7, 0.3, [0, 0.6, 0.9995, 1]


def estimates(row, coins, noise, **setting):
    """The true and the estimated advantages of a row's first turn, for each draw."""
    true = coins * MASK[row] / np.sqrt(MASK[row].sum())
    values = SHARE * (true.cumsum(-1) - true) + NOISE * noise
    mask, ends = (np.broadcast_to(x[row], true.shape) for x in (MASK, ENDS))
    found, _ = oracle.gae(values, mask, turn_ends=ends, outcome=true.sum(-1), **setting)
    first = oracle.groups(MASK[row], ENDS[row], "turn")[0]
    return true[:, first], found[:, first]


def measured(coins, noise, **setting):
    rows = []
    for row in (0, 1):
        true, found = estimates(row, coins, noise, **setting)
        slope = (true * found).mean(0) / (true**2).mean(0)
        rows.append([1 - slope.mean(), ((found - slope * true) ** 2).mean()])
    return np.mean(rows, 0)


def closed_form(**setting):
    return tb.bias_variance(MASK, turn_ends=ENDS, critic_share=SHARE, critic_noise=NOISE, **setting)


@pytest.mark.parametrize("clock", CLOCKS)
def test_against_simulation(clock):
    rng, shape = np.random.default_rng(0), (20_000, 10)
    setting = {"clock": clock, "gamma": 0.9}
    want = measured(rng.choice([-1, 1], shape), rng.normal(size=shape), **setting, lambda_=0.8)
    assert_close(np.ravel(closed_form(**setting, lambdas=[0.8])), want, 0.02)


@pytest.mark.parametrize("gamma", [0, 0.8, 1])
@pytest.mark.parametrize("clock", CLOCKS)
def test_exactly(clock, gamma):
    """The estimate is linear, so draws with exactly unit covariance give its exact moments."""
    coins, noise = np.split(np.sqrt(20) * np.eye(20), 2, -1)
    want = [measured(coins, noise, clock=clock, gamma=gamma, lambda_=x) for x in LAMBDAS]
    assert_close(np.transpose(closed_form(clock=clock, gamma=gamma, lambdas=LAMBDAS)), want, 1e-9)


def test_real_episodes_are_far_more_biased_than_short_ones():
    batch, weights = real.packed(), []
    for mask in real.real_masks():
        first = oracle.groups(mask, None, "turn")[0]
        weights.append(np.mean(0.99 ** (mask.sum() - 1 - np.arange(len(first)))))
    layout = tb.Layout.from_batch(batch)
    bias, variance = tb.bias_variance(layout, clock="skip_observation", gamma=1, lambdas=[0.99, 0])
    assert_close(bias, [0.5 * (1 - np.mean(weights)), 0.5], 1e-9)
    assert round(bias[0], 2) == 0.49
    assert np.isfinite(variance).all()


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"lambdas": 0.9}, "expected a list"),
        ({"lambdas": [1.5]}, "lambdas is 1.5"),
        ({"gamma": -1}, "gamma is -1"),
        ({"critic_noise": np.nan}, "critic_noise is nan"),
        ({"action_mask": MASK & False, "turn_ends": ENDS & False}, "no generated token"),
    ],
)
def test_refusals(change, error):
    given = {"action_mask": MASK, "turn_ends": ENDS, "clock": "turn", "gamma": 1, "lambdas": [1]}
    with pytest.raises(ValueError, match=error):
        tb.bias_variance(**given | change)
