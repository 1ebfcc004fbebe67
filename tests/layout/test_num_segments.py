"""`num_segments` changes the size of the segment table, and never a result."""

import dataclasses

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.cases import COLUMNS, random_case
from tests.helpers.support import assert_close, make_mesh

pytestmark = pytest.mark.usefixtures("implementation")

MASK, IDS = np.tile([0, 1, 1, 0], (2, 2)), np.repeat([[1, 2], [2, 3]], 4, -1)
CALL = dict(clock="turn", gamma=0.5, lambda_=1.0)


@pytest.mark.parametrize(
    ("num_segments", "shard_count"),
    [
        (None, 1),
        (COLUMNS, 1),
        (500, 1),
        pytest.param(None, 4, marks=pytest.mark.slow),
        pytest.param(COLUMNS, 4, marks=pytest.mark.slow),
    ],
)
def test_results_do_not_depend_on_it(num_segments, shard_count):
    rng, mesh = np.random.default_rng(0), make_mesh((1, shard_count))
    for _ in range(10):
        case = random_case(rng, (6, 192), "turn", {"rewards", "segment_ids", "adaptive"})
        expected = oracle.gae(**case)
        mask, ids = case.pop("action_mask"), case.pop("segment_ids")
        axes = dict(mesh=mesh, time_axis="time")
        layout = tb.Layout(mask, segment_ids=ids, num_segments=num_segments, **axes)
        assert_close(tb.gae(action_mask=layout, **case), expected)

        counts = (mask[:, None] & (ids[:, None] == ids[..., None])).sum(-1)
        episode_count = sum(len(set(x[y])) for x, y in zip(ids, mask, strict=True))
        weights = mask / np.maximum(counts, 1) / episode_count
        assert_close(tb.loss_weights(layout, mean="episode"), weights, 1e-7)


def test_from_batch_sets_it():
    batch = tb.collate([[("generated", 1)]] * 3, pack=True, segments=4)
    assert tb.Layout.from_batch(batch).num_segments == 4
    assert tb.shard_batch(batch, mesh=make_mesh((1, 1)))[1].num_segments == 4
    fields = {"action_mask": MASK, "segment_ids": IDS}
    assert tb.Layout.from_batch(fields).num_segments is None
    assert tb.Layout.from_batch(fields | {"truncated": np.zeros((2, 3), bool)}).num_segments == 3


def test_it_is_static():
    layout = tb.Layout(MASK, segment_ids=IDS, num_segments=np.int64(3))
    assert len(jax.tree.leaves(layout)) == 2
    assert jax.jit(lambda x: x)(layout).num_segments == 3
    with pytest.raises(TypeError, match="static under jit"):
        jax.jit(lambda n: dataclasses.replace(layout, num_segments=n))(3)


def test_an_id_above_it_is_a_validation_error():
    layout = tb.Layout(MASK, segment_ids=IDS, num_segments=2)
    with pytest.raises(ValueError, match="row 1, position 4 that has no column in num_segments"):
        tb.gae(MASK, layout, outcome=np.ones((2, 3)), **CALL)
    weights = jax.jit(lambda x: tb.loss_weights(x, mean="episode"))(layout)
    np.testing.assert_array_equal(np.isnan(weights), MASK * [[0], [1]])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(num_segments=0), "num_segments is 0; expected 1 to"),
        (dict(num_segments=2**24 + 1), "expected 1 to 16,777,216"),
        (dict(num_segments=3.0), "expected an integer"),
        (dict(num_segments=True), "expected an integer"),
        (dict(num_segments=2, next_segment=np.full((2, 3), -1)), "num_segments is 2 but next_seg"),
    ],
)
def test_invalid_values(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tb.Layout(MASK, segment_ids=IDS, **fields)
