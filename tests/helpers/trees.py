"""Random trees of requests, and their targets from a recursion that uses nothing of the library."""

import itertools

import numpy as np

import tbgae_jax as tb


def sample_rollout(rng, token_ids, request_count):
    """A forest with explicit parents. `token_ids` is an iterator, so that tokens can be traced."""

    def take(low, high):
        return list(itertools.islice(token_ids, rng.integers(low, high)))

    requests = []
    for index in range(request_count):
        parent = None if not index or rng.random() < 0.1 else int(rng.integers(index))
        history = []
        if parent is not None:
            history = (
                requests[parent]["prompt_token_ids"] + requests[parent]["completion_token_ids"]
            )
            history = history[int(rng.random() < 0.3) :]  # A sliding window starts a new part.
        request = {"prompt_token_ids": history + take(parent is None, 3), "parent_index": parent}
        requests.append(request | {"completion_token_ids": take(1, 4), "reward": rng.normal() / 4})
    parents = {x["parent_index"] for x in requests}
    for index, request in enumerate(requests):
        if index not in parents and rng.random() < 0.7:
            request["outcome"] = rng.normal()
    return {"requests": requests, "outcome": rng.normal()}


def compute_targets(rollout, get_value, gamma, lambda_):
    """Each request's target under the turn clock. `get_value(request)` is V at its first token."""
    requests = rollout["requests"]

    def compute_target(index):
        request = requests[index]
        children = [i for i, x in enumerate(requests) if x["parent_index"] == index]
        if not children:
            return request.get("reward", 0) + request.get("outcome", rollout["outcome"])
        returns = [
            (1 - lambda_) * get_value(requests[i]) + lambda_ * compute_target(i) for i in children
        ]
        return request.get("reward", 0) + gamma * np.mean(returns)

    return [compute_target(index) for index in range(len(requests))]


def build_request(prompt, completion, **keys):
    return {"prompt_token_ids": prompt, "completion_token_ids": completion, **keys}


def collate_requests(requests, outcome=1.0, **options):
    return tb.collate_rollouts([{"requests": requests, "outcome": outcome}], **options)


def list_sampled_tokens(batch):
    """Each episode's sampled ids, in order."""
    episodes = {}
    slots = np.argwhere(batch["episode_index"] >= 0)
    for row, column in sorted(
        slots, key=lambda x: (batch["episode_index"][*x], batch["part_index"][*x])
    ):
        is_sampled = batch["action_mask"][row] & (batch["segment_ids"][row] == column + 1)
        episodes.setdefault(batch["episode_index"][row, column], []).extend(
            batch["labels"][row, is_sampled].tolist()
        )
    return list(episodes.values())
