"""A rollout's calls to an inference server, as spans for `collate`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from tbgae_jax._src.data.history import count_shared_prefix, find_surviving_suffix
from tbgae_jax._src.data.responses import Request, read_request
from tbgae_jax._src.data.tree import OnRepeatedPrompt, Parents, find_parents, find_paths, get_tokens
from tbgae_jax._src.inputs.arrays import check_choice

type Spans = list[tuple[str, Any]]


class Node(NamedTuple):
    """A request in its tree.

    Attributes:
        inputs: The spans between the parent's completion and this one.
        continues_turn: Whether the parent's turn goes on in this request.
    """

    request: Request
    parent: int | None
    inputs: list[tuple[str, np.ndarray]]
    continues_turn: bool


def request_spans(
    requests: Iterable[Mapping[str, Any]],
    *,
    on_repeated_prompt: OnRepeatedPrompt = "raise",
    extra_keys: Sequence[str] = (),
) -> Spans:
    """One episode for `collate(chains=True)`, from the ids that a server saw and sampled.

    If a prompt extends the previous prompt and completion, the rest of it is an observation.
    Otherwise a new part starts, as when a template drops reasoning or a window slides. Its history
    is a `"context"` span, up to the end of the longest surviving suffix of the previous prompt and
    completion, or else of the shared prefix. The rest is an observation.

    The arguments are those of one rollout in `collate_rollouts`. Requests that form several
    episodes, as those of a sub-agent do, raise `ValueError`.

    Example:
        >>> import tbgae_jax as tb
        >>> first = {"prompt_token_ids": [1], "completion_token_ids": [2, 3]}
        >>> second = {"prompt_token_ids": [1, 3, 4], "completion_token_ids": [5]}
        >>> tb.request_spans([first, second])[2:]
        [('context', [1, 3]), ('observation', [4]), ('generated', [5])]
    """
    nodes, paths = build_tree(requests, "Request", on_repeated_prompt, extra_keys)
    if len(paths) > 1:
        raise ValueError(
            f"The requests form {len(paths)} episodes, which end at the requests "
            f"{[path[-1] for path in paths]!s:.60}, as with sub-agents or branches; expected one. "
            "Use tb.collate_rollouts, or give each request a parent_index."
        )
    array_names = find_array_names([node.request for node in nodes.values()])
    spans = []
    for role, arrays, _ in build_spans(nodes, paths[0], array_names):
        lists = {
            name: x.tolist() if name in ("token_ids", "logprobs") else x
            for name, x in arrays.items()
        }
        spans.append((role, lists if len(lists) > 1 else lists["token_ids"]))
    return spans


def build_tree(
    requests: Any, name: str, on_repeated_prompt: OnRepeatedPrompt, extra_keys: Sequence[str]
) -> tuple[dict[int, Node], list[list[int]]]:
    """One rollout's nodes by request index, and its paths. `name` starts a request's name."""
    check_choice("on_repeated_prompt", on_repeated_prompt, get_args(OnRepeatedPrompt))
    if isinstance(extra_keys, str):
        raise TypeError(f"extra_keys is {extra_keys!r}; expected a list of keys.")
    if isinstance(requests, Mapping | str) or not isinstance(requests, Iterable):
        raise TypeError(f"{name}s are a {type(requests).__name__}; expected a list of requests.")
    requests = [read_request(x, f"{name} {i}", extra_keys) for i, x in enumerate(requests)]
    if not requests:
        raise ValueError(f"{name} 0 is missing: requests is empty; expected at least one.")
    parents = find_parents(requests, on_repeated_prompt)
    return _build_nodes(requests, parents, on_repeated_prompt), find_paths(parents)


def find_array_names(requests: Iterable[Request]) -> list[str]:
    """The keys that have an entry per sampled token. That must hold for all requests, or none."""
    sampled = [x for x in requests if x.is_sampled]
    examples = {n: x for x in sampled for n, y in x.arrays.items() if len(y) == len(x.completion)}
    for name, example in examples.items():
        for request in sampled:
            x = request.arrays.get(name)
            if x is None and name != "rewards":
                raise ValueError(f"{request.name} and {example.name} differ in having {name}.")
            if x is not None and len(x) != len(request.completion):
                raise ValueError(
                    f"{request.name} has {len(x)} entries in {name} for {len(request.completion)} "
                    f"sampled tokens, and {example.name} has one per token. Give one per token in "
                    "every request, or remove the key."
                )
    return list(examples)


def build_spans(
    nodes: dict[int, Node], path: list[int], array_names: list[str]
) -> list[tuple[str, dict[str, Any], int]]:
    """One path's spans, each with the index of its request."""
    spans: list[tuple[str, dict[str, Any], int]] = []
    last_sampled: dict[str, Any] | None = None  # The arrays of the span that takes a reward.
    is_open = False  # Whether its turn is unfinished.
    for index, child in zip(path, [*path[1:], None], strict=True):
        request, _, inputs, continues_turn = nodes[index]
        spans += [(role, {"token_ids": ids}, index) for role, ids in inputs]
        arrays: dict[str, Any] = {"token_ids": request.completion}
        is_open &= continues_turn
        if request.is_sampled:
            if is_open and last_sampled and "reward" in last_sampled:  # It moves to the turn's end.
                arrays["reward"] = last_sampled.pop("reward")
            last_sampled, is_open = arrays, True
        if request.reward is not None and last_sampled is not None:
            last_sampled["reward"] = last_sampled.get("reward", 0.0) + request.reward
        elif request.reward:
            raise ValueError(f"{request.name} has a reward, and no token was sampled to take it.")
        is_unfinished = request.is_truncated if child is None else nodes[child].continues_turn
        role = "unfinished" if is_unfinished else "generated"
        is_given = len(request.completion) and not request.is_sampled
        spans.append(("observation" if is_given else role, arrays, index))
    for role, arrays, index in spans:
        if role in ("generated", "unfinished") and nodes[index].request.is_sampled:
            _add_arrays(arrays, nodes[index].request, array_names)
    return spans


def _add_arrays(arrays: dict[str, Any], request: Request, array_names: list[str]) -> None:
    """Adds the request's arrays, and puts the span's `reward` on the last entry of `rewards`."""
    reward = arrays.pop("reward", None)
    arrays |= {name: request.arrays[name] for name in array_names if name in request.arrays}
    if "rewards" in array_names:
        arrays["rewards"] = np.zeros(len(request.completion)) + arrays.get("rewards", 0)
        arrays["rewards"][-1] += reward or 0
    elif reward is not None:
        arrays["rewards"] = reward


def _build_nodes(
    requests: list[Request], parents: Parents, on_repeated_prompt: OnRepeatedPrompt
) -> dict[int, Node]:
    nodes: dict[int, Node] = {}
    for index, parent in parents.items():
        request = requests[index]
        if parent is None:
            nodes[index] = Node(request, None, [("prompt", request.prompt)], False)
        else:
            is_stateless = on_repeated_prompt == "continue"
            nodes[index] = Node(
                request, parent, *_split_prompt(request, nodes[parent], is_stateless)
            )
    return nodes


def _split_prompt(
    request: Request, parent: Node, is_stateless: bool
) -> tuple[list[tuple[str, np.ndarray]], bool]:
    """The history and the observation in a prompt, and whether the parent's turn continues."""
    previous, prompt, history = parent.request, request.prompt, get_tokens(parent.request)
    end = shared = count_shared_prefix(history, prompt)
    is_rewritten, surviving_count = shared < len(history), len(history)
    if is_rewritten:
        end, surviving_count = find_surviving_suffix(history, prompt, shared)
    # A completion that the policy did not sample is an observation, which ends a turn.
    is_open = previous.is_sampled or (parent.continues_turn and not len(previous.completion))
    is_repeat = previous.is_sampled and np.array_equal(prompt, previous.prompt)
    is_new_state = is_repeat or (is_stateless and shared < len(previous.prompt))
    continues_turn = request.continues_turn
    if continues_turn is None and is_open and previous.is_truncated and not is_new_state:
        if end < len(prompt) and surviving_count < max(len(previous.completion), 1):
            raise ValueError(
                f"{request.name} follows a truncated turn, and its prompt does not end that turn "
                "with the ids that were sampled. Set continues_turn=True on it if it resumes the "
                "turn, tokenized again, or continues_turn=False if an observation follows."
            )
        is_given = len(request.completion) and not request.is_sampled
        continues_turn = end == len(prompt) and not is_given
    elif continues_turn and is_rewritten:
        end = len(prompt)
    spans = [("context", prompt[:end])] * is_rewritten
    spans += [("observation", prompt[end:])] * (end < len(prompt))
    return spans, bool(continues_turn and is_open)
