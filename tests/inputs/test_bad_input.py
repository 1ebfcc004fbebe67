"""Each refusal names its cause, and each fault under jit is NaN in its own row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.cases import map_tokens, split_arrays
from tests.helpers.faults import BASE, FAULTS, FULL, IDS, MASK, spoil
from tests.helpers.support import assert_close, make_mesh


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": np.ones((2, 16, 1))}, r"\(2, 16, 1\).*values\[\.\.\., 0\]"),
        ({"values": np.ones((2, 17))}, r"\(2, 17\).*rlax.*next_value"),
        ({"values": np.ones((16, 2))}, "transpose"),
        ({"values": 1.0, "action_mask": 1}, "values is a scalar"),
        ({"values": [[1.0], [1.0, 2.0]]}, "values is ragged"),
        ({"values": MASK > 0}, "values has dtype bool"),
        ({"values": MASK * 1j}, "values has dtype complex"),
        ({"values": None}, "values is None"),
        ({"segment_ids": IDS + 2**32}, "fit in int32"),
        ({"rewards": np.ones(2)}, r"rewards has shape \(2,\).*outcome"),
        ({"outcome": np.ones((2, 16))}, r"outcome has shape \(2, 16\).*rewards"),
        ({"outcome": np.ones((2, 1))}, r"outcome\[\.\.\., 0\]"),
        ({"outcome": None}, "neither outcome nor rewards"),
        ({"segment_ids": IDS}, r"outcome has shape \(2,\).*\[2, S\]"),
        ({"segment_ids": IDS, "outcome": 1.0}, "every episode"),
        ({"segment_ids": IDS * 1.0}, "segment_ids has dtype float64"),
        ({"clock": "token"}, "clock is 'token'.*'all_token', 'skip_observation', 'turn'"),
        ({"gamma": 1.0000001}, r"gamma is 1.0000001.*\[0, 1\]"),
        ({"lambda_": float("nan")}, "lambda_ is nan"),
        ({"lambda_": jnp.array(-1.0)}, "lambda_ is -1"),
        ({"gamma": np.ones(16)}, r"gamma has shape \(16,\).*sweep"),
        ({"gamma": "0.9"}, "gamma has dtype"),
        ({"gamma": tb.LengthAdaptive()}, "Only lambda_"),
        ({"lambda_": tb.LengthAdaptive(0)}, "alpha is 0"),
        ({"stop_gradient": None}, "stop_gradient is None"),
        ({"implementation": "xla"}, "implementation is 'xla'.*'associative_scan', 'blocked'"),
        ({"next_value": 1.0}, "next_value without turn_ends"),
        ({"next_advantage": 1.0}, "next_advantage without next_value"),
        ({"next_value": 1, "next_advantage": 1, "lambda_": tb.LengthAdaptive()}, "whole episode"),
        (dict.fromkeys(["values", "action_mask"], np.zeros(2**24 + 1, np.int8)), "limit is 16,777"),
    ],
)
def test_refusals(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tb.gae(**BASE | change)


@pytest.mark.parametrize("lambdas", [0.5, [], [0.5, tb.LengthAdaptive()], [2.0], [[0.5]]])
def test_sweep_refusals(lambdas):
    with pytest.raises(ValueError, match="lambdas"):
        tb.sweep([0.0], [1], clock="turn", outcome=1, gammas=[1], lambdas=lambdas)


@jax.jit
def jitted(arrays):
    return tb.gae(**split_arrays(FULL)[1] | arrays)


def assert_only_row_1_is_nan(result, case):
    for got, want in zip(result, oracle.gae(**FULL), strict=True):
        assert_close(np.asarray(got)[0], want[0])
        np.testing.assert_array_equal(np.isnan(got)[1], case["action_mask"][1] != 0)


@pytest.mark.parametrize(("name", "where", "entry", "message"), FAULTS)
def test_faults(name, where, entry, message):
    case = spoil(name, where, entry)
    with pytest.raises(ValueError, match=message):
        tb.gae(**case)
    assert_only_row_1_is_nan(jitted(split_arrays(case)[0]), case)


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_faults_reach_every_shard(explicit):
    options = {"mesh": make_mesh((2, 4), explicit=explicit), "batch_axis": "data"}
    options |= {"time_axis": "time"} | split_arrays(FULL)[1]
    program = jax.jit(lambda arrays: tb.sharded_gae(**arrays, **options))
    for name, where, entry, message in FAULTS:
        case = spoil(name, where, entry)
        with pytest.raises(ValueError, match=message):
            tb.sharded_gae(**case | options)
        assert_only_row_1_is_nan(program(split_arrays(case)[0]), case)


def call_sharded(**case):
    return tb.sharded_gae(**case, mesh=make_mesh((2, 4)), batch_axis="data", time_axis="time")


def test_a_fault_in_zigzag_order_is_placed_in_the_callers_array():
    case = map_tokens(lambda x: oracle.zigzag(x, 4), spoil("segment_ids", slice(13, 16), 1))
    with pytest.raises(ValueError, match="resumes an earlier id at row 1, position 7"):
        call_sharded(**case, order="zigzag")


def test_other_callers_raise_too():
    case = spoil("turn_ends", 3, 1)
    layout = {name: case[name] for name in ("action_mask", "turn_ends", "clock")}
    for call in (
        lambda: tb.pmap_gae(**case),
        lambda: tb.sweep(case["values"], **layout, outcome=1, gammas=[1], lambdas=[1]),
        lambda: tb.terminal_weights(**layout, gamma=1, lambda_=1),
        lambda: jax.grad(lambda v: tb.gae(**case | {"values": v}).targets.sum())(case["values"]),
    ):
        with pytest.raises(ValueError, match="row 1, position 3"):
            call()


@pytest.mark.parametrize("rate", [1.5, -0.1, np.nan])
@pytest.mark.parametrize("name", ["gamma", "lambda_"])
def test_a_traced_rate_out_of_range_is_nan(name, rate):
    for x in jitted(split_arrays(FULL)[0] | {name: rate}):
        np.testing.assert_array_equal(np.isnan(x), MASK)


def test_only_the_turn_clock_reads_turn_ends():
    case = BASE | {"clock": "skip_observation"}
    assert_close(tb.gae(**case, turn_ends=np.ones_like(MASK)), oracle.gae(**case))


@pytest.mark.slow
@pytest.mark.parametrize("function", [tb.gae, call_sharded])
def test_ids_need_no_bound_without_a_per_episode_argument(function):
    """Thousands of rising ids with padding between them, a few huge ones, and shuffled ones."""
    ids = np.zeros((4, 8192), np.int32)
    ids[0, ::2] = np.arange(4096) + 1
    ids[1] = np.repeat([7, 7 + 8192, 7 + 2**20, 2**31 - 1], 2048)
    ids[2] = np.repeat(np.random.default_rng(0).permutation(1024) + 5000, 8)
    case = BASE | {"values": np.zeros(ids.shape), "action_mask": ids > 0, "outcome": None}
    case |= {"rewards": np.ones(ids.shape), "segment_ids": ids}
    assert_close(function(**case), oracle.gae(**case))
    ids[0, -2] = 5
    with pytest.raises(ValueError, match="resumes an earlier id at row 0, position 8190"):
        function(**case)
    ids[0, -2], ids[1] = 4096, ids[1, ::-1]
    ids[3] = np.random.default_rng(0).choice(2**31 - 1, 8192, replace=False) + 1
    case["action_mask"] = ids > 0
    assert_close(function(**case), oracle.gae(**case))
    ids[3, 8000] = ids[3].max()
    with pytest.raises(ValueError, match="resumes an earlier id at row 3"):
        function(**case)


def test_a_fault_reaches_the_gradient_of_its_own_row():
    arrays = split_arrays(spoil("rewards", 11, 0.5))[0]

    def loss(values):
        case = FULL | arrays | {"values": values, "stop_gradient": False}
        return tb.gae(**case).advantages.sum()

    gradient = jax.jit(jax.grad(loss))(FULL["values"])
    assert np.isnan(gradient).any(-1).tolist() == [False, True]
