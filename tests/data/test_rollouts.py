"""Retries, sub-agents and branches, from requests to a batch."""

import itertools

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import trees
from tests.helpers.support import assert_close, make_mesh
from tests.helpers.trees import build_request as request
from tests.helpers.trees import collate_requests, list_sampled_tokens


def compute_targets(batch, clock="turn", gamma=1.0):
    call = dict(clock=clock, gamma=gamma, lambda_=1.0, rewards=batch.get("rewards"))
    values, layout = np.zeros(batch["action_mask"].shape), tb.Layout.from_batch(batch)
    return np.asarray(tb.gae(values, layout, outcome=batch["outcome"], **call).targets)


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_a_repeated_prompt(reason):
    requests = [request([1, 2], [3, 4], finish_reason=reason, reward=0.5), request([1, 2], [5, 6])]
    for call in (collate_requests, tb.request_spans):
        with pytest.raises(
            ValueError, match=r"1 repeats the prompt of request 0.*retry.*continue.*parent_index"
        ):
            call(requests)
    assert tb.request_spans(requests, on_repeated_prompt="retry") == [
        ("prompt", [1, 2]),
        ("generated", [5, 6]),
    ]
    batch = collate_requests(requests, on_repeated_prompt="continue")
    assert batch["labels"][batch["turn_ends"]].tolist() == [4, 6]
    assert compute_targets(batch, gamma=0.5)[batch["action_mask"]].tolist() == [1, 1, 1, 1]
    assert batch["labels"][batch["rewards"] != 0].tolist() == [4]


def test_a_retry_removes_what_followed_the_first_attempt():
    requests = [
        ([1], [2]),
        ([1, 2, 3], [4]),
        ([1, 2, 3, 4, 5], [6]),
        ([1, 2, 3], [7]),
        ([1, 2, 3], [8]),
    ]
    assert list_sampled_tokens(collate_requests(requests, on_repeated_prompt="retry")) == [[2, 8]]


def test_an_environment_that_returns_to_a_state():
    requests = [request([s, 9], [a], finish_reason="length") for s, a in [(1, 3), (2, 4), (1, 5)]]
    batch = collate_requests(requests, on_repeated_prompt="continue")
    assert list_sampled_tokens(batch) == [[3, 4, 5]]
    assert batch["turn_ends"].sum() == 2


def test_a_parent_and_a_sub_agent_alternate():
    token_ids, prompts, requests = itertools.count(10), [[1, 2], [1, 3]], []
    for _, agent in itertools.product(range(20), range(2)):
        completion, observation = (list(itertools.islice(token_ids, n)) for n in (5, 3))
        requests.append(request(prompts[agent], completion))
        prompts[agent] = prompts[agent] + completion + observation
    batch = collate_requests(requests)
    assert (batch["segment_ids"] > 0).sum() == 2 * (2 + 20 * 5 + 19 * 3)
    expected = [[t for x in requests[i::2] for t in x["completion_token_ids"]] for i in range(2)]
    assert list_sampled_tokens(batch) == expected
    assert batch["outcome"].tolist() == [[1], [1]]
    with pytest.raises(ValueError, match=r"2 episodes.*collate_rollouts"):
        tb.request_spans(requests)


def test_agent_id_separates_histories_that_are_rewritten():
    pairs = [([1], [2, 3]), ([5], [6, 7]), ([1, 3, 4], [8]), ([5, 7, 4], [9])]
    requests = [request(*x, agent_id=name) for x, name in zip(pairs, "abab", strict=True)]
    assert list_sampled_tokens(collate_requests(requests)) == [[2, 3, 8], [6, 7, 9]]


def test_only_the_last_episode_is_truncated():
    requests = [([1], [2]), request([5], [6], outcome=0.25), ([1, 2, 3], [4])]
    rollouts = [{"requests": requests, "outcome": 1, "truncated": True, "group_id": ("x", 1)}]
    rollouts += [
        {"requests": requests[:1], "outcome": 0, "group_id": x} for x in (None, None, ("x", 1))
    ]
    batch = tb.collate_rollouts(rollouts, per_episode={"step": [7, 8, 9, 10]}, rows=6)
    names = "outcome", "truncated", "rollout_index", "group_ids", "step"
    assert [batch[name][:, 0].tolist() for name in names] == [
        [0.25, 1, 0, 0, 0, 0],
        [0, 1, 0, 0, 0, 0],
        [0, 0, 1, 2, 3, -1],
        [0, 0, 1, 2, 0, -1],
        [7, 7, 8, 9, 10, 0],
    ]
    assert batch["rollout_index"].dtype == batch["group_ids"].dtype == np.int32


@pytest.mark.parametrize("has_parent_index", [True, False])
def test_the_weights_of_a_small_tree(has_parent_index):
    requests = [request([1], [2]), request([1, 2, 9], [3], outcome=1), request([1, 2, 8], [4])]
    requests += [request([1, 2, 8, 4, 7], [5], outcome=1), request([1, 2, 8, 4, 7], [6], outcome=0)]
    for x, parent in zip(requests, [None, 0, 0, 2, 2], strict=True):
        x |= {"parent_index": parent} if has_parent_index or x is requests[-1] else {}
    batch = collate_requests(requests, None, length=6)
    assert batch["token_weights"].tolist() == [
        [0.5, 1, 1, 0, 0, 0],
        [0.25, 0.5, 0.5, 0.5, 1, 0],
        [0.25, 0.5, 0.5, 0.5, 1, 0],
    ]
    assert (batch["token_weights"] * compute_targets(batch))[:, 0].sum() == 0.75


@pytest.mark.parametrize(
    "placement", ["packed", "shuffled", pytest.param("sharded", marks=pytest.mark.slow)]
)
def test_random_trees_against_a_recursion(placement):
    rng = np.random.default_rng(0)
    for _ in range(20):
        token_ids, values = itertools.count(1), rng.random(400).astype(np.float32)
        rollouts = [trees.sample_rollout(rng, token_ids, rng.integers(1, 9)) for _ in range(4)]
        batch = tb.collate_rollouts(rollouts, pack=True, length=64, rows=16, segments=8)
        if placement != "packed":
            order = rng.permutation(16)
            batch = jax.tree.map(lambda x, order=order: x[order], batch)
        batch["values"] = values[batch["labels"]]
        layout = tb.Layout.from_batch(batch)
        if placement == "sharded":
            axes = dict(batch_axis="data", time_axis="time", order="zigzag")
            batch, layout = tb.shard_batch(batch, mesh=make_mesh((2, 2)), **axes)
        call = dict(clock="turn", gamma=0.9, lambda_=0.7, outcome=batch["outcome"])
        advantages = tb.gae(batch["values"], layout, rewards=batch["rewards"], **call).advantages

        expected = np.zeros((2, len(values)))
        for rollout in rollouts:
            targets = trees.compute_targets(
                rollout, lambda x, v=values: v[x["completion_token_ids"][0]], 0.9, 0.7
            )
            for x, target in zip(rollout["requests"], targets, strict=True):
                tokens = x["completion_token_ids"]
                expected[0, tokens], expected[1, tokens] = 1, target - values[tokens]
        mask, labels, weights, advantages = jax.device_get(
            (batch["action_mask"], batch["labels"], batch["token_weights"], advantages)
        )
        sums = [
            np.bincount(labels[mask], x[mask], len(values)) for x in (weights, weights * advantages)
        ]
        assert_close(np.array(sums), expected)


def test_a_long_rollout_needs_no_recursion():
    requests = [(np.arange(2 * i + 1), [2 * i + 1]) for i in range(1500)]
    assert list_sampled_tokens(collate_requests(requests)) == [list(range(1, 3000, 2))]


def test_no_rollouts():
    batch = tb.collate_rollouts([], rows=2, length=4, segments=1)
    assert batch["token_weights"].tolist() == [[0] * 4] * 2
    assert batch["group_ids"].tolist() == [[-1], [-1]]


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        ([([1], [2])], "Rollout 0 is .* expected a dict with requests"),
        ({"requests": [([1], [2])]}, "Rollout 0's outcome is None"),
        ({"requests": [], "outcome": 1}, "requests is empty"),
        ({"requests": [([1], [2])], "outcome": 1, "truncated": "no"}, "truncated is 'no'"),
        ({"requests": [([1], [2])], "outcome": 1, "group_id": [1]}, "hashable"),
        ({"requests": [request([1], [2], parent_index=0)]}, "request 0's parent_index is 0"),
        ({"requests": [([1], [2]), request([3], [4], parent_index=-1)]}, "parent_index is -1"),
        (
            {"requests": [request([1], [2], outcome=1), ([1, 2], [3])]},
            "whose outcome ends a branch",
        ),
    ],
)
def test_invalid_rollouts(rollout, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tb.collate_rollouts([rollout])
