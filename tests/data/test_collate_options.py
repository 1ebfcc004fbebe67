"""Labels, truncation, chains and fixed shapes in `collate`, and `shard_batch`."""

import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.support import make_mesh


def test_every_option_at_once():
    first = [("prompt", [1]), ("generated", {"token_ids": [2, 3], "rewards": 0.5})]
    first += [("context", [1, 3]), ("tool", [4]), ("unfinished", [5])]
    batch = tb.collate(
        [first, [("prompt", [6]), ("generated", [7])]],
        per_episode={"outcome": [1.0, 2.0]},
        truncated=[True, False],
        fill={"token_ids": 9},
        **dict(labels=True, chains=True, pack=True, length=7, segments=3),
    )
    ids = batch.pop("episode_ids")
    assert ids[0, 0] == ids[0, 1] != ids[1, 0]
    assert {name: x.tolist() for name, x in batch.items()} == {
        "token_ids": [[1, 3, 4, 5, 1, 2, 3], [6, 7, 9, 9, 9, 9, 9]],
        "labels": [[3, 4, 5, 9, 2, 3, 9], [7, 9, 9, 9, 9, 9, 9]],
        "positions": [[0, 1, 2, 3, 0, 1, 2], [0, 1, 0, 0, 0, 0, 0]],
        "segment_ids": [[1, 1, 1, 1, 2, 2, 2], [1, 1, 0, 0, 0, 0, 0]],
        "action_mask": [[0, 0, 1, 0, 1, 1, 0], [1, 0, 0, 0, 0, 0, 0]],
        "turn_ends": [[0, 0, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, 0, 0]],
        "valid": [[0, 1, 1, 1, 1, 1, 0], [1, 0, 0, 0, 0, 0, 0]],
        "rewards": [[0, 0, 0, 0, 0, 0.5, 0], [0] * 7],
        "episode_index": [[0, 0, -1], [1, -1, -1]],
        "part_index": [[1, 0, 0], [0, 0, 0]],
        "part_count": [[2, 2, 1], [1, 1, 1]],
        "outcome": [[1, 1, 0], [2, 0, 0]],
        "truncated": [[1, 1, 0], [0, 0, 0]],
    }


def test_an_empty_generated_span_ends_the_turn():
    batch = tb.collate([[("unfinished", 2), ("generated", 0)], [("generated", 0)]], length=3)
    assert batch["turn_ends"].tolist() == [[0, 1, 0], [0, 0, 0]]


def test_segments_limits_the_parts_per_row():
    batch = tb.collate([[("generated", 1)]] * 5, pack=True, segments=2)
    assert batch["episode_index"].tolist() == [[0, 1], [2, 3], [4, -1]]


def test_a_fixed_shape_leaves_slots_for_short_parts():
    episodes = [[("generated", n)] for n in [50] * 8 + [1] * 24]
    batch = tb.collate(episodes, length=100, rows=8, segments=4, pack=True)
    assert batch["action_mask"].sum(-1).tolist() == [53] * 8


def test_fixed_rows_share_the_tokens_evenly():
    batch = tb.collate([[("generated", 4)]] * 4, rows=4, length=8, pack=True)
    assert batch["action_mask"].sum(-1).tolist() == [4] * 4


TURN = [("prompt", [1]), ("generated", [2])]


@pytest.mark.parametrize(
    ("episodes", "options", "message"),
    [
        ([[*TURN, ("context", [1])]], {}, "chains=True"),
        ([[*TURN, ("context", [])]], {"chains": True}, "empty 'context'"),
        ([TURN[1:]], {"labels": True}, "opens with a generated token"),
        ([TURN], {"truncated": [1]}, "without labels=True"),
        ([TURN], {"truncated": [2], "labels": True}, "expected 0 or 1"),
        ([TURN] * 3, {"rows": 2}, "needs rows=3"),
        ([TURN] * 5, {"rows": 2, "segments": 2, "pack": True}, "rows=3, or segments=5"),
        ([TURN], {"rows": 3, "row_multiple": 2}, "multiple of row_multiple"),
        ([TURN], {"fill": {"token_ids": None}}, "expected an integer"),
        ([TURN], {"fill": {"token_ids": 0.5}}, "expected an integer"),
        ([[("generated", {"x": [1]}), ("unfinished", 1)]], {}, "has no x"),
        ([[("generated", {"x": [1]})], [("assistant", 1)]], {}, "episode 1 has no x"),
        (
            [[("generated", {"token_ids": [], "reward": 1.0})]],
            {},
            "no new token to hold its reward",
        ),
        (
            [[*TURN, ("context", {"token_ids": [1], "reward": 1.0})]],
            {"chains": True},
            "no new token",
        ),
        ([[("prompt", {"token_ids": [1], "reward": 1.0})]], {"labels": True}, "on its first token"),
        ([[("prompt", {"token_ids": [1], "labels": [1]})]], {"labels": True}, "each name once"),
    ],
)
def test_refusals(episodes, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tb.collate(episodes, **options)


@pytest.mark.parametrize("explicit", [False, True])
def test_shard_batch(explicit):
    batch = tb.collate([[("prompt", np.arange(8))]] * 2, per_episode={"rewards": [1, 2]}, length=8)
    batch |= {"features": np.arange(48.0).reshape(2, 8, 3), "step": 7}
    axes = dict(batch_axis="data", time_axis="time", order="zigzag")
    got, layout = tb.shard_batch(batch, mesh=make_mesh((2, 2), explicit=explicit), **axes)
    order = oracle.zigzag(np.arange(8), 2)
    for name in ("token_ids", "features"):
        np.testing.assert_array_equal(got[name], batch[name][:, order])
        assert got[name].sharding.spec == P("data", "time")
    assert (got["rewards"].tolist(), got["step"]) == ([[1], [2]], 7)
    assert (layout.order, layout.positions.tolist()) == ("zigzag", [order.tolist()] * 2)


@pytest.mark.parametrize(("segments", "shape"), [(8, (1, 8)), (1, (1, 7)), (1, (3, 8))])
def test_shard_batch_refuses_an_array_that_it_cannot_place(segments, shape):
    batch = tb.collate([TURN], length=8, segments=segments) | {"x": np.zeros(shape)}
    with pytest.raises(ValueError, match=r"batch\['x'\] has shape"):
        tb.shard_batch(batch, mesh=make_mesh((1, 2)), time_axis="time", order="zigzag")


@pytest.mark.parametrize("shape", [(1, 3, 8), (1, 1, 8, 8), (1, 8, 8), (1, 1, 8), (1, 3, 7)])
def test_zigzag_refuses_time_on_a_later_axis(shape):
    batch = tb.collate([TURN], length=8) | {"x": np.zeros(shape)}
    with pytest.raises(ValueError, match=r"batch\['x'\] .* a later axis may be time"):
        tb.shard_batch(batch, mesh=make_mesh((1, 2)), time_axis="time", order="zigzag")
