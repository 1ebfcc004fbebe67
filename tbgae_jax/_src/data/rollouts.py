"""`collate_rollouts`: from server requests to a batch."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tbgae_jax._src.data.collate import collate, read_per_episode
from tbgae_jax._src.data.requests import Node, Spans, build_spans, build_tree, find_array_names
from tbgae_jax._src.data.responses import check_reward
from tbgae_jax._src.data.tree import OnRepeatedPrompt


def collate_rollouts(
    rollouts: Iterable[Mapping[str, Any]],
    *,
    on_repeated_prompt: OnRepeatedPrompt = "raise",
    extra_keys: Sequence[str] = (),
    **collate_options: Any,
) -> dict[str, np.ndarray]:
    """A batch, as from `collate(labels=True, chains=True)`, from the calls to an inference server.

    Each rollout's requests form trees, and each path from a root to a leaf is an episode. The
    :doc:`page on rollouts </docs/rollouts>` has a request's keys and how its parent is found.

    Args:
        rollouts: Each has `requests`, in order, and an `outcome`. It may have `truncated`, which
            applies to the last request's episode, and a hashable `group_id`. A request has
            `prompt_token_ids` and `completion_token_ids`, or is a vLLM or SGLang response.
        on_repeated_prompt: For a prompt that an earlier request sampled from. `"retry"` leaves
            that request out, with all that followed from it. `"continue"` keeps it as a finished
            turn.
        extra_keys: The requests' scalars to put on each of their sampled tokens.
        **collate_options: Those of `collate`. `per_episode` and `bootstrap` have an entry per
            rollout.

    Returns:
        The arrays of `collate`, with `outcome` and `truncated`. `rollout_index` and `group_ids` are
        `[B, S]` and count from 0, with −1 in unused columns. `token_weights` is `[B, T]`, and sums
        to 1 over the paths that share a token.

    Example:
        >>> import tbgae_jax as tb
        >>> requests = [([1], [2]), ([1, 2, 3], [4])]
        >>> batch = tb.collate_rollouts([{"requests": requests, "outcome": 1.0}], length=4)
        >>> print(batch["labels"], batch["action_mask"].astype(int), batch["outcome"])
        [[2 3 4 0]] [[1 0 1 0]] [[1.]]
    """
    if isinstance(rollouts, Mapping):
        raise TypeError("rollouts is one mapping; expected a list of them.")
    rollouts = [_validate_rollout(x, index) for index, x in enumerate(rollouts)]
    trees = [
        build_tree(x["requests"], f"Rollout {index}'s request", on_repeated_prompt, extra_keys)
        for index, x in enumerate(rollouts)
    ]
    array_names = find_array_names(x.request for nodes, _ in trees for x in nodes.values())

    episodes: list[Spans] = []
    columns: dict[str, list[Any]] = collections.defaultdict(list)
    groups: dict[Hashable, int] = {}
    for index, (rollout, (nodes, paths)) in enumerate(zip(rollouts, trees, strict=True)):
        group_id = object() if rollout.get("group_id") is None else rollout["group_id"]
        episodes += _build_weighted_episodes(nodes, paths, array_names)
        for path in paths:
            columns["outcome"].append(_get_outcome(rollout, index, nodes[path[-1]]))
            columns["truncated"].append(bool(rollout.get("truncated")) and path is paths[-1])
            columns["rollout_index"].append(index)
            columns["group_ids"].append(groups.setdefault(group_id, len(groups)))

    dtypes = {
        "outcome": "float32",
        "truncated": "bool",
        "rollout_index": "int32",
        "group_ids": "int32",
    }
    per_episode = {name: np.array(columns[name], dtype) for name, dtype in dtypes.items()}
    for option in ("per_episode", "bootstrap"):
        collate_options[option] = {
            name: read_per_episode(f"{option}[{name!r}]", x, len(rollouts), "rollouts")[
                per_episode["rollout_index"]
            ]
            if np.ndim(x)
            else x
            for name, x in (collate_options.get(option) or {}).items()
        }
    if repeated := collate_options["per_episode"].keys() & per_episode.keys():
        raise ValueError(f"per_episode has {min(repeated)}; expected it only in the rollouts.")
    collate_options["per_episode"] |= per_episode
    fill = {"token_weights": np.float32(0), "rollout_index": -1, "group_ids": -1}
    collate_options["fill"] = fill | dict(collate_options.get("fill") or {})
    return collate(episodes, labels=True, chains=True, **collate_options)


def _validate_rollout(rollout: Any, index: int) -> Mapping[str, Any]:
    if not isinstance(rollout, Mapping) or "requests" not in rollout:
        raise ValueError(
            f"Rollout {index} is {rollout!r:.60}; expected a dict with requests and outcome."
        )
    if (truncated := rollout.get("truncated")) not in (None, 0, 1):
        raise ValueError(f"Rollout {index}'s truncated is {truncated!r}; expected True or False.")
    if not isinstance(group_id := rollout.get("group_id"), Hashable):
        raise TypeError(f"Rollout {index}'s group_id is {group_id!r:.60}; expected it hashable.")
    return rollout


def _get_outcome(rollout: Mapping[str, Any], index: int, leaf: Node) -> float:
    if leaf.request.outcome is not None:
        return leaf.request.outcome
    return check_reward(f"Rollout {index}'s outcome", rollout.get("outcome"))


def _build_weighted_episodes(
    nodes: dict[int, Node], paths: list[list[int]], array_names: list[str]
) -> list[Spans]:
    """Each path's spans, with the probability of reaching its leaf as `token_weights`."""
    child_counts = collections.Counter(node.parent for node in nodes.values())
    # Siblings with one prompt also share the observation in it.
    keys = {
        i: (x.parent, x.request.prompt.tobytes())
        for i, x in nodes.items()
        if x.parent is not None and child_counts[x.parent] > 1
    }
    sharing_counts = collections.Counter(keys.values())
    episodes = []
    for path in paths:
        weights, weight = {}, 1.0
        for index in reversed(path):
            weights[index] = weight = weight / max(child_counts[index], 1)
        episode: Spans = []
        for role, arrays, index in build_spans(nodes, path, array_names):
            ids, weight = arrays["token_ids"], 0.0 if role == "context" else weights[index]
            if ids is not nodes[index].request.completion and index in keys:
                weight /= sharing_counts[keys[index]]
            episode.append(
                (role, arrays | {"token_weights": np.full(len(ids), weight, np.float32)})
            )
        episodes.append(episode)
    return episodes
