"""Episodes that span rows."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import tbgae_jax as tb
from tests import fuzz
from tests.helpers import oracle
from tests.helpers.cases import EVERYTHING, PER_TOKEN, random_case, split_arrays
from tests.helpers.support import CLOCKS, assert_close, make_mesh

SETTINGS = {"clock": "skip_observation", "gamma": 0.5, "lambda_": 1.0, "outcome": 1.0}
VALUES, MASK = np.zeros((6, 2), np.float32), np.ones((6, 2), bool)


def call_in_parts(rng, pieces=4, **case):
    """`tb.chained_gae` on each row split at random and shuffled, with the results joined again."""
    rows, length = case["values"].shape
    if case["clock"] == "turn" and "turn_ends" not in case:
        mask = case["action_mask"]
        case = case | {"turn_ends": mask & ~np.pad(mask[:, 1:], ((0, 0), (0, 1)))}
    part_rows = rng.permutation(rows * pieces).reshape(rows, pieces)
    splits = np.sort(rng.integers(length + 1, size=(rows, pieces - 1)))
    piece = (np.arange(length)[:, None] >= splits[:, None]).sum(-1)
    indices = np.take_along_axis(part_rows, piece, 1), np.arange(length) + rng.integers(4)

    def scatter(x, fill=0):
        out = np.full((rows * pieces, length + 3), fill, x.dtype)
        out[indices] = x
        return out

    arrays, settings = split_arrays(case)
    for name, x in arrays.items():
        if name in PER_TOKEN:
            arrays[name] = scatter(x, {"values": np.nan, "rewards": 7}.get(name, 0))
        else:
            arrays[name] = np.full(rows * pieces, np.nan, x.dtype)
            arrays[name][part_rows[:, -1]] = x
    next_row = np.full(rows * pieces, -1)
    next_row[part_rows[:, :-1]] = part_rows[:, 1:]
    valid = scatter(np.ones((rows, length), bool))
    result = tb.chained_gae(**arrays, **settings, next_row=next_row, valid=valid)
    assert not any(np.asarray(x)[~valid].any() for x in result)
    return tuple(np.asarray(x)[indices] for x in result)


@pytest.mark.parametrize("clock", CLOCKS)
def test_chained_gae_takes_every_keyword(clock):
    function = functools.partial(call_in_parts, rng := np.random.default_rng(7))
    fuzz.check(rng, (8, 45), clock, EVERYTHING - {"segment_ids"}, calls=20, function=function)


@pytest.mark.parametrize("pieces", [1, 2, 64, 65])
def test_one_chain_through_the_whole_batch(pieces):
    rng = np.random.default_rng(pieces)
    case = random_case(rng, (1, 200), "skip_observation", junk=False)
    case |= {"action_mask": rng.random((1, 200)) < 0.7, "gamma": 0.99, "lambda_": 0.99}
    assert_close(call_in_parts(rng, pieces, **case), oracle.gae(**case))


@pytest.mark.parametrize(
    ("next_row", "message"),
    [
        ([1, -1, 3, 4, 5, 6], "row 5 is out of range"),
        ([1, -1, 3, 4, 5, -2], "row 5 is out of range"),
        ([1, -1, 3, 4, 5, 2], "row 2 leads into a loop"),
        ([1, -1, 2, 4, 3, 5], "row 2 leads into a loop"),
        ([1, -1, 4, 4, 5, -1], "row 2 names a row that another row names too"),
        ([1, -1, 3, 4, 5, 4], "row 3 names a row that another row names too"),
    ],
)
def test_broken_chains(next_row, message):
    with pytest.raises(ValueError, match=message):
        tb.chained_gae(VALUES, MASK, next_row=next_row, **SETTINGS)
    for x in jitted(MASK, np.array(next_row)):
        assert_close(x[:2], [[0.125, 0.25], [0.5, 1]])
        assert np.isnan(x[2:]).all()


@jax.jit
def jitted(valid, next_row):
    return tb.chained_gae(VALUES, MASK, next_row=next_row, valid=valid, **SETTINGS)


def test_a_fault_spoils_its_whole_chain():
    valid, next_row = MASK.copy(), np.array([1, -1, 3, 4, 5, -1])
    valid[3, 1] = False
    with pytest.raises(ValueError, match="repeated history at row 3, position 1"):
        tb.chained_gae(VALUES, MASK, next_row=next_row, valid=valid, **SETTINGS)
    assert np.isnan(jitted(valid, next_row).targets).all(-1).tolist() == [False] * 2 + [True] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clock": "all_token"}, "needs valid"),
        ({"clock": "turn"}, "needs turn_ends"),
        ({"next_row": [-1]}, r"expected \[B, T\] and \[B\]"),
        ({"next_row": [-1.0] * 6}, "expected integers"),
    ],
)
def test_refusals(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tb.chained_gae(VALUES, MASK, **{"next_row": [-1] * 6} | SETTINGS | change)


@pytest.mark.parametrize("explicit", [False, True])
def test_chains_cross_sharded_rows(explicit):
    rows = NamedSharding(make_mesh((6, 1), explicit=explicit), PartitionSpec("data"))
    values, mask, next_row = jax.device_put((VALUES, MASK, np.array([1, 2, 3, 4, 5, -1])), rows)
    got = tb.chained_gae(values, mask, next_row=next_row, **SETTINGS).advantages
    assert_close(got, 0.5 ** np.arange(11, -1, -1).reshape(6, 2))


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_empty(shape):
    got = tb.chained_gae(np.zeros(shape), np.zeros(shape), next_row=[-1] * shape[0], **SETTINGS)
    assert got.targets.shape == shape
