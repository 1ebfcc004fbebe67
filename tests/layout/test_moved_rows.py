"""Collated batches whose rows are shuffled, sliced or joined."""

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers.support import make_mesh

pytestmark = pytest.mark.usefixtures("implementation")

ONE = [("prompt", 1), ("generated", 2)]
TWO = [*ONE, ("context", 1), ("generated", 3)]
THREE = [*TWO, ("context", 2), ("generated", 1)]
CALL = dict(clock="turn", gamma=0.5, lambda_=1.0)


def collate(episodes, outcomes, **options):
    options = dict(chains=True, length=6, segments=2) | options
    return tb.collate(episodes, per_episode={"outcome": np.float32(outcomes)}, **options)


def targets(batch, layout=None):
    layout = layout or tb.Layout.from_batch(batch)
    values = jax.numpy.zeros_like(batch["positions"], np.float32)
    return tb.gae(values, layout, outcome=batch["outcome"], **CALL).targets


def rows(batch, index):
    return jax.tree.map(lambda x: x[np.array(index)], batch)


def join(*batches):
    return jax.tree.map(lambda *x: np.concatenate(x), *batches)


def test_a_slice_that_keeps_episodes_whole():
    batch = collate([ONE, TWO, ONE], [0, 0, 1])
    assert targets(rows(batch, [1, 2, 3]))[:, 1].tolist() == [0, 0, 1]
    sliced_layout = rows(tb.Layout.from_batch(batch), [1, 2, 3])
    assert targets(rows(batch, [1, 2, 3]), sliced_layout)[:, 1].tolist() == [0, 0, 1]


@pytest.mark.parametrize("way", ["plain", "jit", pytest.param("mesh", marks=pytest.mark.slow)])
def test_any_order_of_two_joined_batches(way):
    def on_mesh(batch):
        axes = dict(mesh=make_mesh((2, 2)), batch_axis="data", time_axis="time")
        return targets(*tb.shard_batch(batch, **axes))

    batches = [collate([THREE, ONE, TWO], x, pack=True, rows=4) for x in ([4, 1, 2], [8, 3, 6])]
    want, rng = np.concatenate(list(map(targets, batches))), np.random.default_rng(0)
    assert set(want.ravel()) == {0, 1, 2, 3, 4, 6, 8}
    call = {"plain": targets, "jit": jax.jit(targets), "mesh": on_mesh}[way]
    for order in (rng.permutation(8) for _ in range(10)):
        np.testing.assert_array_equal(call(rows(join(*batches), order)), want[order])


@pytest.mark.parametrize(
    ("index", "kind", "message"),
    [
        *((x, "part_missing", "A part is missing") for x in ([0, 1, 3], [0, 2, 3], [1, 2, 3])),
        ([0, 1, 1, 2, 3], "part_twice", "there twice"),
    ],
)
def test_a_part_that_is_missing_or_repeated(index, kind, message):
    batch = rows(collate([THREE, ONE], [1, 1]), index)
    with pytest.raises(ValueError, match=message):
        targets(batch)
    spoiled = np.isnan(jax.jit(targets)(batch)).any(-1)
    assert spoiled.tolist() == [True] * (len(index) - 1) + [False]
    layout = tb.Layout.from_batch(batch)
    assert tb.summarize(batch["positions"], layout, outcome=batch["outcome"], **CALL)[
        f"faults/{kind}"
    ]


def test_parts_from_different_batches_are_not_linked():
    with pytest.raises(ValueError, match="A part is missing"):
        targets(join(rows(collate([TWO], [1]), [0]), rows(collate([TWO], [2]), [1])))


def test_an_episode_of_one_part_may_be_drawn_twice():
    assert targets(rows(collate([ONE, TWO], [3, 2]), [0, 2, 0, 1]))[:, 1].tolist() == [3, 2, 3, 1]


def test_explicit_links_in_place_of_the_part_fields():
    batch = collate([ONE, ONE, TWO], [0, 2, 4])
    batch |= dict.fromkeys(("episode_ids", "part_index", "part_count"))
    batch["next_segment"] = np.array([[2, -1], [-1, -1], [6, -1], [-1, -1]])
    for call in (targets, jax.jit(targets)):
        assert call(batch)[:, 1].tolist() == [1, 2, 2, 4]


def test_a_batch_with_both_kinds_of_link():
    """Version 0.3 saved batches with these two keys."""
    links = np.array([[-1, -1], [4, -1], [-1, -1]], np.int32)
    batch = collate([ONE, TWO], [1, 4]) | {"next_segment": links, "next_segment_as_collated": links}
    assert targets(*tb.shard_batch(batch, mesh=make_mesh((1, 1))))[:, 1].tolist() == [1, 2, 4]
    moved = rows(batch, [1, 2, 0])
    with pytest.raises(ValueError, match="next_segment at row 0, segment 1 disagrees"):
        targets(moved)
    assert np.isnan(jax.jit(targets)(moved)).any(-1).tolist() == [True, True, False]
    del moved["next_segment"]
    assert targets(moved)[:, 1].tolist() == [2, 4, 1]


def test_a_part_count_of_zero_is_invalid():
    batch = collate([ONE], [1])
    with pytest.raises(ValueError, match="A part is missing"):
        targets(batch | {"part_count": 0 * batch["part_count"]})
