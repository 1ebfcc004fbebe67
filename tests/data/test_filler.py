"""What `collate` writes where the spans give no entry."""

import jax.numpy as jnp
import numpy as np
import pytest

import tbgae_jax as tb

RATES = dict(gamma=0.5, lambda_=1.0)


def rollout(name, **options):
    turn = {"token_ids": [2, 3], name: [0.25, 0.5], "logprobs": [-1.0, -2.0]}
    episodes = [[("prompt", [1]), ("generated", turn)]] * 2
    ends = dict(per_episode={"outcome": [0.0, 1.0]}, truncated=[1, 0])
    return tb.collate(episodes, labels=True, length=4, **ends, **options)


def targets(batch, name, clock="turn"):
    layout = tb.Layout.from_batch(batch)
    return tb.gae(batch[name], layout, clock=clock, outcome=batch["outcome"], **RATES).targets


@pytest.mark.parametrize("options", [{}, {"chains": True, "pack": True}])
@pytest.mark.parametrize("name", ["values", "v", "vpred", "success_prob", "reward_to_go"])
def test_the_bootstrap_value_is_given_or_nan(name, options):
    batch = rollout(name, bootstrap={name: [4.0, np.nan]}, **options)
    assert targets(batch, name).tolist() == [[2, 2, 0, 0], [1, 1, 0, 0]]
    for fill, expected in (({}, np.nan), ({name: 6.0}, 3)):
        batch = rollout(name, fill=fill, **options)
        np.testing.assert_equal(np.asarray(targets(batch, name))[:, 0], [expected, 1])
        assert np.isfinite(batch["logprobs"]).all()


@pytest.mark.parametrize(
    ("name", "value"), [("values", 1), ("vpred", 1.0), ("v", np.ones((), jnp.bfloat16))]
)
def test_values_that_observations_lack_are_not_read_as_0(name, value):
    turn = ("generated", {name: np.array([value])})
    batch = tb.collate([[turn, ("tool", 1), turn]], per_episode={"outcome": [1.0]}, length=4)
    assert np.isnan(targets(batch, name, "all_token")[0, 0])
    assert targets(batch, name).tolist() == [[0.5, 0, 1, 0]]


@pytest.mark.parametrize("bootstrap", [{"other": [1.0, 2.0]}, {"values": [1.0]}])
def test_a_bootstrap_that_does_not_fit(bootstrap):
    with pytest.raises(ValueError, match="bootstrap"):
        rollout("values", bootstrap=bootstrap)


def test_a_scalar_leaves_the_filler_on_its_spans_other_tokens():
    spans = [("generated", {"token_ids": [1, 2, 3], "gamma": 0.5})]
    assert tb.collate([spans], fill={"gamma": 1.0}, length=4)["gamma"].tolist() == [[1, 1, 0.5, 1]]
    with pytest.raises(ValueError, match="no new token to hold its gamma"):
        tb.collate([[("generated", {"token_ids": [], "gamma": 0.0})]], fill={"gamma": 1.0})


def test_arrays_outlive_empty_spans_and_batches():
    spans = [("prompt", [1]), ("generated", {"token_ids": [], "logprobs": [], "rewards": 0.0})]
    batch = tb.collate([spans], length=2)
    assert batch["logprobs"].tolist() == batch["rewards"].tolist() == [[0, 0]]
    for episodes in ([], [[]]):
        batch = tb.collate(episodes, labels=True, rows=1, length=2, fill={"token_ids": 9, "x": 1.0})
        assert batch["token_ids"].tolist() == batch["labels"].tolist() == [[9, 9]]
        assert (batch["labels"].dtype, batch["x"].tolist()) == (np.int32, [[1, 1]])


def test_truncated_in_per_episode_is_the_same_argument():
    episodes, flags = [[("prompt", {"v": [0.5]}), ("generated", {"v": [0.25]})]], {"truncated": [1]}
    options = dict(labels=True, chains=True, bootstrap={"v": [4.0]})
    np.testing.assert_equal(
        tb.collate(episodes, per_episode=flags, **options), tb.collate(episodes, **flags, **options)
    )
    with pytest.raises(ValueError, match="without labels=True"):
        tb.collate(episodes, per_episode=flags)
    with pytest.raises(ValueError, match="expected it once"):
        tb.collate(episodes, per_episode=flags, **flags, labels=True)


def test_input_aligned_arrays_are_not_shifted():
    episode = [
        (role, {"token_ids": [i], "experts": [[i, -i]], "x": [i]})
        for i, role in ((1, "prompt"), (2, "generated"))
    ]
    batch = tb.collate([episode], labels=True, input_aligned=["experts"], length=2)
    assert (batch["experts"].tolist(), batch["x"].tolist()) == ([[[1, -1], [2, -2]]], [[2, 0]])
    with pytest.raises(ValueError, match=r"input_aligned is \['expert'\]"):
        tb.collate([episode], labels=True, input_aligned=["expert"])
