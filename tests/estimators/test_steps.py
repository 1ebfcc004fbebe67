"""`step_gae` on random windows. The trainers page's test runs it on Gymnasium."""

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.support import assert_close


def a_window(shape, per_step=False):
    rng = np.random.default_rng(0)
    window = {n: rng.random(shape, np.float32) for n in ("values", "rewards", "next_values")}
    window |= {n: rng.random(shape) < 0.1 for n in ("terminated", "truncated")}
    window |= {n: rng.random(shape) if per_step else 0.9 for n in ("gamma", "lambda_")}
    window["valid"] = rng.random(shape) < 0.9
    window["next_values"][window["terminated"]] = np.nan
    window["values"][~window["valid"]] = np.nan
    return window


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("shape", [(1, 3), (77,), (130, 4), (9, 2, 1), (0, 3)])
def test_random_windows(shape, per_step):
    window = a_window(shape, per_step)
    want = oracle.step_gae(**window)
    assert_close(tb.step_gae(**window), want)
    flipped = {name: np.transpose(x) for name, x in window.items()}
    assert_close(tb.step_gae(**flipped, time_axis=-1), tuple(x.T for x in want))


@pytest.mark.parametrize("name", ["terminated", "truncated", "valid", "gamma", "lambda_"])
def test_a_bad_entry_raises_or_spoils_its_environment(name):
    window = a_window((12, 3), per_step=True) | {
        "values": np.zeros((12, 3)),
        "valid": np.ones((12, 3)),
    }
    window[name] = window[name] * 1.0
    window[name][5, 1] = 1.5
    with pytest.raises(ValueError, match=rf"{name} .* at \(5, 1\)"):
        tb.step_gae(**window)
    got = jax.jit(tb.step_gae)(**window).advantages
    np.testing.assert_array_equal(np.isnan(got), np.tile([False, True, False], (12, 1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"next_values": np.zeros((13, 3))}, "next_values has shape"),
        ({"lambda_": tb.LengthAdaptive()}, "expected a number"),
        ({"time_axis": 2}, "time_axis"),
        ({"gamma": 2.0}, "gamma is 2"),
    ],
)
def test_refusals(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tb.step_gae(**a_window((12, 3)) | change)
