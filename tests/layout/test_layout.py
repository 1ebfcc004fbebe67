"""`Layout` itself, and the faults that only a layout can have."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tbgae_jax as tb
from tbgae_jax._src.segments.permutation import find_time_order, permute
from tests.helpers import oracle
from tests.helpers.support import assert_close, make_mesh

pytestmark = pytest.mark.usefixtures("implementation")

MASK, IDS = np.tile([0, 1, 1, 0], (3, 2)), np.repeat([[1, 2]] * 3, 4, -1)
CALL = dict(clock="skip_observation", gamma=0.5, lambda_=1.0)
LINKS = np.array([[2, -1], [-1, -1], [-1, -1]])  # Row 0's first segment goes on in row 1's first.


def test_it_is_an_immutable_pytree():
    layout = tb.Layout(MASK, segment_ids=IDS, truncated=np.zeros((3, 2), bool))
    with pytest.raises(dataclasses.FrozenInstanceError):
        layout.action_mask = MASK
    assert len(jax.tree.leaves(layout)) == 3
    assert jax.tree.map(lambda x: x[:1], layout).segment_ids.shape == (1, 8)
    assert repr(pickle.loads(pickle.dumps(layout))) == repr(layout)
    assert dataclasses.replace(layout, truncated=None).segment_ids.shape == IDS.shape
    with pytest.raises(ValueError, match="truncated without segment_ids"):
        dataclasses.replace(layout, segment_ids=None)
    assert_close(jax.vmap(tb.turn_index)(layout), MASK - 1, 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(truncated=[1, 0, 0]), "truncated without segment_ids"),
        (dict(segment_ids=IDS, truncated=True), r"expected \[3, S\]"),
        (dict(segment_ids=IDS, next_segment=[-1] * 3), r"expected \[3, S\]"),
        (dict(next_segment=-1), r"expected \[B, T\] and \[B\]"),
        (dict(segment_ids=IDS, next_segment=LINKS, truncated=MASK), "the same \\[B, S\\]"),
        (dict(order="positions"), "positions is None"),
        (dict(order="zigzag"), "time_axis is None"),
        (dict(time_axis="time"), "there is no mesh"),
        (dict(positions=MASK * 1.0), "expected integers"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tb.Layout(MASK, **fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(segment_ids=IDS), "segment_ids beside a Layout"),
        (dict(next_value=LINKS), "next_value with a layout that has truncated"),
        (dict(clock="turn"), "truncated without turn_ends"),
        (dict(clock="all_token"), "needs valid"),
    ],
)
def test_calls_that_contradict_the_layout(change, message):
    layout = tb.Layout(MASK, segment_ids=IDS, next_segment=LINKS, truncated=LINKS > 0)
    with pytest.raises(ValueError, match=message):
        tb.gae(MASK, layout, **CALL | {"outcome": 0 * LINKS} | change)


@jax.jit
def traced(layout, outcome):
    call = dict(outcome=outcome, **CALL)
    return tb.gae(MASK, layout, **call).targets, tb.summarize(MASK, layout, **call)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "entry", "kind", "message"),
    [
        ("next_segment", 6, "next_segment_out_of_range", "row 0, segment 2 is out of range"),
        ("next_segment", 5, "next_segment_empty", "row 0, segment 2 names a segment that has no"),
        ("next_segment", 2, "next_segment_named_twice", "row 0, segment 1 names a segment that"),
        ("next_segment", 1, "next_segment_loops", "row 0, segment 2 leads into a loop"),
        ("truncated", 1, "truncated_without_bootstrap", "row 0, segment 2, whose last position"),
        ("truncated", 2, "mask_not_binary", "truncated has an entry other than 0 or 1"),
        ("outcome", 7, "outcome_on_earlier_part", "row 0, segment 1 would be lost"),
    ],
)
def test_a_fault_spoils_its_row_and_its_episodes_other_parts(name, entry, kind, message):
    ids, mask = IDS.copy(), MASK.copy()
    ids[2, 4:], mask[2, 4:], mask[0, -1] = 0, 0, entry == 1
    tables = dict(next_segment=LINKS.copy(), truncated=0 * LINKS, outcome=np.ones((3, 2)))
    tables[name][0, int(name != "outcome")] = entry
    outcome = tables.pop("outcome")
    layout = tb.Layout(mask, segment_ids=ids, **tables)
    with pytest.raises(ValueError, match=message):
        tb.gae(MASK, layout, outcome=outcome, **CALL)
    targets, summary = traced(layout, outcome)
    spoiled = np.array([[1] * 8, [1] * 4 + [0] * 4, [0] * 8])
    np.testing.assert_array_equal(np.isnan(targets), mask & spoiled)
    assert {name for name, x in summary.items() if "/" in name and x} == {f"faults/{kind}"}


@pytest.mark.parametrize("earlier", [0.0, np.nan, 2.0, 1.0])
def test_an_outcome_on_an_earlier_row(earlier):
    def call():
        return tb.chained_gae(
            [[0.0]] * 2, [[1]] * 2, next_row=[1, -1], outcome=[earlier, 2], **CALL
        )

    if earlier == 1:
        with pytest.raises(ValueError, match="outcome at row 0 would be lost"):
            call()
    else:
        assert call().targets.tolist() == [[1], [2]]


ONE_EPISODE = tb.collate([[("prompt", 2), ("generated", 14)]], length=16)
TWO_EPISODES = tb.collate([[("prompt", 1), ("generated", 7)]] * 2, length=16, pack=True)
ORDERS = {
    "zigzag": oracle.zigzag(np.arange(16), 2),
    "striped": np.arange(16).reshape(8, 2).T.ravel(),
    "per document": np.array([0, 1, 6, 7, 8, 9, 14, 15, 2, 3, 4, 5, 10, 11, 12, 13]),
    "contiguous": np.arange(16),
}


@pytest.mark.slow
@pytest.mark.parametrize("stated", ["contiguous", "zigzag", "positions"])
@pytest.mark.parametrize("batch", [ONE_EPISODE, TWO_EPISODES], ids=["one", "two"])
def test_any_order_is_right_or_a_fault(batch, stated):
    values = np.random.default_rng(0).random((1, 16), np.float32)
    call = dict(outcome=np.ones((1, 2)), **CALL)
    want = oracle.gae(values, batch["action_mask"], segment_ids=batch["segment_ids"], **call)
    shifted = np.roll(values, 1) * (batch["positions"] > 0)
    for actual, order in ORDERS.items():
        moved = {name: x[:, order] for name, x in batch.items() if name != "episode_index"}
        layout = tb.Layout.from_batch(moved, mesh=make_mesh((1, 2)), time_axis="time", order=stated)
        if stated in (actual, "positions"):
            assert_close(tb.gae(values[:, order], layout, **call), tuple(x[:, order] for x in want))
            assert_close(tb.shift_values(values[:, order], layout=layout), shifted[:, order])
            continue
        with pytest.raises(ValueError, match="order"):
            tb.gae(values, layout, **call)
        with pytest.raises(ValueError, match="order"):
            tb.shift_values(values, layout=layout)


@pytest.mark.parametrize(
    ("ids", "positions", "sorts"),
    [
        ([2, 2, 2, 0, 1, 1, 0, 1], [5, 6, 7, 0, -1, 0, 0, 1], False),
        ([2, 2, 2, 0, 1, 1, 0, 1], [5, 6, 9, 0, 0, 1, 0, 2], True),
        ([9, 9, 9, 0, 1, 1, 0, 1], [0, 1, 2, 0, 0, 1, 0, 2], True),
    ],
)
def test_only_rows_whose_positions_skip_are_sorted(ids, positions, sorts, monkeypatch):
    ids, positions = (jnp.pad(jnp.array(x), (0, 88)) for x in (ids, positions))
    order, calls, sort = jax.random.permutation(jax.random.key(0), 96), [], jax.lax.sort

    def counted_sort(operands, **options):
        jax.debug.callback(lambda: calls.append(1))
        return sort(operands, **options)

    monkeypatch.setattr(jax.lax, "sort", counted_sort)
    time_order, inverse = find_time_order(positions[order], ids[order], 4, None)
    keys = ids * 100 + positions
    assert permute(keys[order], time_order, None).tolist() == sorted(keys.tolist())
    assert permute(permute(order, time_order, None), inverse, None).tolist() == order.tolist()
    assert bool(calls) == sorts


def test_positions_without_segment_ids_are_read_only_within_the_episode():
    mask = [0, 0, 0, 1, 0, 1, 0, 0]
    assert tb.turn_index(tb.Layout(mask, positions=[1, 1, 0, 1, 2, 3, 0, 0]))[5] == 1
    with pytest.raises(
        ValueError, match="positions does not rise within its episode at position 5"
    ):
        tb.turn_index(tb.Layout(mask, positions=[0, 1, 2, 3, 7, 4, 5, 6]))


def test_a_fault_in_shuffled_order_is_placed_in_the_callers_array():
    layout = tb.Layout(
        [1, 0, 1, 1], turn_ends=[0, 1, 0, 0], positions=[2, 3, 0, 1], order="positions"
    )
    with pytest.raises(ValueError, match="turn_ends is set at position 1"):
        tb.turn_index(layout)


@pytest.mark.parametrize(
    "fields",
    [
        dict(positions=[0, 1, 6, 7, 2, 3, 4, 5], valid=[1] * 8),
        dict(positions=[0, 1, 2, 3, 4, 5, 0, 0], order="positions"),
    ],
)
def test_order_faults_outside_the_span(fields):
    with pytest.raises(ValueError, match="positions does not rise"):
        tb.turn_index(tb.Layout([0, 1, 1, 1, 0, 0, 0, 0], **fields))


def test_linked_rows_cannot_be_mapped_over():
    with pytest.raises(ValueError, match="Do not vmap"):
        jax.vmap(tb.turn_index)(tb.Layout(MASK, turn_ends=MASK, next_segment=[1, -1, -1]))


def test_rows_of_no_tokens_need_no_columns():
    empty = np.zeros((2, 0), np.int32)
    assert tb.gae(empty, empty, segment_ids=empty, outcome=empty, **CALL).targets.shape == (2, 0)
