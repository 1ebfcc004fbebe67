"""Padding that only `valid` marks gives the results of padding with the id 0."""

import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.support import CLOCKS, assert_close, make_mesh

pytestmark = pytest.mark.usefixtures("implementation")

RATES = dict(gamma=0.5, lambda_=1.0)


def test_the_bootstrap_value():
    fields = dict(segment_ids=[1] * 6, valid=[1, 1, 1, 1, 0, 0], turn_ends=[0, 0, 1, 0, 0, 0])
    layout = tb.Layout([0, 1, 1, 0, 0, 0], truncated=[1], **fields)
    result = tb.gae([0, 0, 0, 2, 0, 99], layout, clock="turn", outcome=[0], **RATES)
    assert result.targets.tolist() == [0, 1, 1, 0, 0, 0]
    with pytest.raises(ValueError, match="no bootstrap value"):
        tb.turn_index(tb.Layout([0, 1, 1, 1, 0, 0], truncated=[1], **fields))


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("shards", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_any_padding_on_both_sides(clock, shards):
    rng, t = np.random.default_rng(0), np.tile(np.arange(16), 2)
    first = rng.integers(6, size=(40, 2)).repeat(16, -1)
    last = rng.integers(first[:, ::16] + 2, 16).repeat(16, -1)
    valid, ids = (first <= t) & (t <= last), np.tile(np.repeat([1, 2], 16), (40, 1))
    mask = (first < t) & (t < last) & ((rng.random(valid.shape) < 0.5) | (t == first + 1))
    outputs = np.where(valid, rng.random(valid.shape), np.nan).astype(np.float32)
    mesh = dict(mesh=make_mesh((1, shards)), time_axis="time")
    fields = dict(segment_ids=ids, turn_ends=mask, valid=valid, truncated=np.ones((40, 2), bool))
    layout = tb.Layout(mask, **fields, **mesh)

    values = np.asarray(tb.shift_values(outputs, layout))
    assert np.isfinite(values).all()
    assert_close(values[valid], np.where(t == first, 0, np.roll(outputs, 1, -1))[valid], 0)
    successor = np.where(mask, t + 1, 0).reshape(40, 2, 16).max(-1)
    successor = successor if clock == "all_token" else last[:, ::16]
    call = dict(clock=clock, outcome=np.ones((40, 2)), **RATES)
    given = dict(next_value=np.take_along_axis(outputs, successor + np.array([0, 16]), -1))
    want = oracle.gae(outputs, mask, segment_ids=ids, turn_ends=mask, **given, **call)
    assert_close(tb.gae(outputs, layout, **call), want)


def test_parts_with_padding_and_history():
    mask, valid = [[0, 0, 1, 0, 0], [0, 0, 1, 0, 0]], [[0, 1, 1, 0, 0], [0, 0, 1, 1, 0]]
    fields = dict(segment_ids=np.ones((2, 5), int), next_segment=[[1], [-1]], truncated=[[1], [1]])
    outputs = np.float32([[99, 1, 2, 99, 99], [3, 4, 5, 6, 8]])
    shifted = tb.shift_values(outputs, tb.Layout(mask, valid=valid, **fields))
    assert shifted.tolist() == [[0, 0, 1, 2, 0], [0, 3, 4, 5, 6]]
    for extra in (0, 1):
        wider = [np.pad(x, ((0, 0), (0, extra))) for x in (outputs, mask, valid)]
        fields["segment_ids"] = np.ones_like(wider[1])
        layout = tb.Layout(wider[1], valid=wider[2], **fields)
        assert (
            tb.gae(wider[0], layout, clock="skip_observation", outcome=[[0], [0]], **RATES)[1][1, 2]
            == 3
        )


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
def test_the_bootstrap_position_of_a_batch_saved_by_version_0_3(order):
    episode = [("prompt", 1), ("generated", 1), ("context", 1), ("generated", 1), ("tool", 1)]
    batch = tb.collate(
        [episode] * 2, truncated=[1, 0], labels=True, chains=True, pack=True, length=12
    )
    saved = batch | {"next_segment_as_collated": batch["part_index"]}
    saved["valid"] = batch["valid"] & (batch["positions"] < 2)
    assert (saved["valid"] != batch["valid"]).sum() == 1
    axes = dict(mesh=make_mesh((1, 2), explicit=True), time_axis="time", order=order)
    np.testing.assert_array_equal(*(tb.shard_batch(x, **axes)[1].valid for x in (saved, batch)))


def test_an_episode_that_opens_with_context_reads_its_last_output():
    batch = tb.collate([[("context", 2), ("generated", 1)]], chains=True, length=3)
    assert tb.shift_values([[1.0, 2, 3]], tb.Layout.from_batch(batch)).tolist() == [[0, 1, 2]]
