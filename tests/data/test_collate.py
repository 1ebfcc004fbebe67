"""From ragged episodes to arrays."""

import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle, real
from tests.helpers.support import assert_close, load


def test_arrays_come_along():
    def turn(*ids):
        return "generated", {"token_ids": ids, "logprobs": [-0.5] * len(ids)}

    episodes = [
        [("prompt", [1, 2]), turn(3), turn(4, 5), ("observation", []), ("observation", [6])],
        [("prompt", [7]), ("unfinished", turn(8)[1])],
        [("prompt", [9]), turn(), turn(10)],
    ]
    batch = tb.collate(
        iter(episodes),
        per_episode={"outcome": [0.5, 1, 2]},
        pack=True,
        length=8,
        row_multiple=3,
        fill={"token_ids": -1},
    )
    assert {name: x[:2].tolist() for name, x in batch.items()} == {
        "token_ids": [[1, 2, 3, 4, 5, 6, 7, 8], [9, 10, -1, -1, -1, -1, -1, -1]],
        "action_mask": [[0, 0, 1, 1, 1, 0, 0, 1], [0, 1, 0, 0, 0, 0, 0, 0]],
        "turn_ends": [[0, 0, 1, 0, 1, 0, 0, 0], [0, 1, 0, 0, 0, 0, 0, 0]],
        "segment_ids": [[1, 1, 1, 1, 1, 1, 2, 2], [1, 1, 0, 0, 0, 0, 0, 0]],
        "positions": [[0, 1, 2, 3, 4, 5, 0, 1], [0, 1, 0, 0, 0, 0, 0, 0]],
        "logprobs": [[0, 0, -0.5, -0.5, -0.5, 0, 0, -0.5], [0, -0.5, 0, 0, 0, 0, 0, 0]],
        "episode_index": [[0, 1], [2, -1]],
        "outcome": [[0.5, 1], [2, 0]],
    }
    assert batch["segment_ids"][2].tolist() == [0] * 8


@pytest.mark.slow
@pytest.mark.parametrize("pack", [False, True])
def test_real_episodes_keep_their_advantages(pack):
    spans, outcomes = [x["spans"] for x in load("episodes")], real.real_outcomes()
    batch = tb.collate(spans, per_episode={"outcome": outcomes}, pack=pack)
    assert batch["action_mask"].shape == ((16, 32_768) if pack else (111, 24_576))
    rates = {"clock": "turn", "gamma": 0.99, "lambda_": 0.9}
    arrays = {name: batch[name] for name in ("action_mask", "turn_ends", "segment_ids", "outcome")}
    got = np.asarray(tb.gae(np.sin(batch["positions"]), **arrays, **rates).advantages)
    for i, mask in enumerate(real.real_masks()):
        ((row, slot),) = np.argwhere(batch["episode_index"] == i)
        want, _ = oracle.gae(np.sin(np.arange(len(mask))), mask, outcome=outcomes[i], **rates)
        assert_close(got[row, batch["segment_ids"][row] == slot + 1], want)


def test_lengths_round_up_to_few_shapes():
    lengths = {tb.collate([[("generated", n)]])["action_mask"].shape[1] for n in range(300)}
    assert lengths == {32, 48, 64, 96, 128, 192, 256, 384}


@pytest.mark.parametrize("replace", [False, True])
def test_steps_of_real_episodes_share_their_shapes(replace):
    rng, lengths = np.random.default_rng(0), list(map(len, real.real_masks()))
    shapes, tokens, slots = set(), 0, 0
    for _ in range(100):
        batch = tb.collate(
            [[("generated", n)] for n in rng.choice(lengths, 64, replace)], pack=True
        )
        shapes.add((batch["segment_ids"].shape, batch["episode_index"].shape))
        tokens, slots = tokens + batch["action_mask"].sum(), slots + batch["action_mask"].size
    assert len(shapes) <= 4
    assert slots <= 1.15 * tokens


def test_a_rounded_shape_holds_every_episode():
    rng = np.random.default_rng(0)
    for _ in range(200):
        sizes = rng.integers(rng.integers(2), rng.choice([2, 40, 900]), rng.integers(16, 80))
        options = {"row_multiple": int(rng.choice([1, 3, 8]))}
        options |= [{}, {"length": 900}, {"segments": 3}][rng.integers(3)]
        batch = tb.collate([[("generated", n)] for n in sizes], pack=True, **options)
        index, ids = batch["episode_index"], batch["segment_ids"]
        found = {index[r, s]: (ids[r] == s + 1).sum() for r, s in np.argwhere(index >= 0)}
        assert found == dict(enumerate(sizes))
        assert len(ids) % options["row_multiple"] == 0


def test_no_episodes():
    assert tb.collate([], per_episode={"outcome": []})["outcome"].shape == (0, 1)


@pytest.mark.parametrize(
    ("spans", "options", "message"),
    [
        ([("prompt", 5), ("generated", 4)], {"length": 8}, "Episode 0 has 9 tokens"),
        ([("prompt", 2**24 + 1)], {}, "16,777,217 tokens.*The limit is 16,777,216, so split"),
        ([("model", 1)], {}, "role in episode 0 is 'model'"),
        ([("prompt", "hello")], {}, "Tokenize text first"),
        ([("prompt", [[1, 2]])], {}, "Drop the batch axis"),
        ([("prompt", {"x": [[1, 2]]}), ("generated", {"x": [1]})], {}, "expected one shape"),
        ([("prompt", {"x": np.uint8([1])})], {"fill": {"x": -1}}, "does not fit"),
        ([("prompt", -1)], {}, "expected a count"),
        ([{"role": "user", "content": "hi"}], {}, r"expected \(role, tokens\)"),
        ([("generated", {"a": [1], "b": [1, 2]})], {}, "one length"),
        ([("generated", {"a": [1]}), ("generated", {"b": [1]})], {}, "the same arrays"),
        ([("prompt", [1]), ("generated", {"ids": [1]})], {}, "generated spans have no token_ids"),
        ([("prompt", [1])], {"fill": {"ids": 1}}, "fill"),
        ([("prompt", {"positions": [1]})], {}, "each name once"),
        ([("prompt", 1)], {"per_episode": {"outcome": [1, 2]}}, "each of the 1 episodes"),
        ([("prompt", 1)], {"per_episode": {"outcome": [None]}}, "expected a number"),
    ],
)
def test_refusals(spans, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tb.collate([spans], **options)
