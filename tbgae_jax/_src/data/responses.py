"""Reads one call to an inference server: the library's own keys, or a vLLM or SGLang response."""

import array
import contextlib
import difflib
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tbgae_jax._src.inputs.arrays import as_integers, read_array, validate_unmasked

FINISHED_REASONS = (
    *("stop", "eos", "eos_token", "stop_sequence", "end_turn", "completed"),
    *("tool_calls", "tool_use", "function_call"),
)
TRUNCATED_REASONS = (
    *("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
    *("abort", "aborted", "cancelled", "incomplete", "pause_turn", "error", "repetition"),
    *("content_filter", "refusal", "safety", "recitation"),
)
_COMPLETION_KEYS = (
    "completion_token_ids",
    "response_token_ids",
    "output_ids",
    "generation_token_ids",
)
_OPTIONAL_KEYS = (
    *("logprobs", "finish_reason", "reward", "weight", "continues_turn"),
    *("parent_index", "agent_id", "outcome"),
)
REQUEST_KEYS = {
    "prompt_token_ids",
    "token_ids",
    "generation_log_probs",
    *_COMPLETION_KEYS,
    *_OPTIONAL_KEYS,
}


class Request(NamedTuple):
    """A validated request. `name` is for error messages.

    Attributes:
        arrays: `logprobs`, `extra_keys`, and every other list of numbers, whatever its length.
        is_sampled: Whether the policy sampled at least one token in it.
        has_parent_index: False if `parent_index` is to be inferred.
    """

    name: str
    prompt: np.ndarray
    completion: np.ndarray
    arrays: dict[str, np.ndarray]
    is_sampled: bool
    is_truncated: bool
    continues_turn: bool | None
    reward: float | None
    outcome: float | None
    agent_id: Hashable
    parent_index: Any
    has_parent_index: bool


def read_request(request: Any, name: str, extra_keys: Collection[str]) -> Request:
    """Validates a mapping, or a pair of prompt and completion ids."""
    if isinstance(request, list | tuple) and len(request) == 2:
        request = {"prompt_token_ids": request[0], "completion_token_ids": request[1]}
    if not isinstance(request, Mapping):
        raise ValueError(
            f"{name} is {request!r:.60}; expected a dict with prompt_token_ids and "
            "completion_token_ids. Convert a client's response object with .model_dump()."
        )
    choice_count = len(_get_choices(request))
    if choice_count > 1 and request.get("completion_token_ids") is None:
        raise ValueError(
            f"{name} has {choice_count} choices; expected one. Make a rollout of each, or a "
            "request of each with the same parent_index."
        )
    fields = flatten_response(request)
    prompt, completion = (_read_ids(fields, name, x) for x in ("prompt", "completion"))
    arrays = {
        key: x
        for key in request.keys() - REQUEST_KEYS
        if (x := _read_list(request, key)) is not None
    }
    _validate_spelling(fields, name, [x for x in request if x not in (*arrays, *extra_keys)])

    weight = (
        1 if fields.get("weight") is None else check_reward(f"{name}'s weight", fields["weight"])
    )
    if weight not in (0, 1) and "weight" not in extra_keys:
        raise ValueError(
            f"{name}'s weight is {weight}; expected 0 or 1, or 'weight' in extra_keys."
        )
    if is_sampled := bool(weight and len(completion)):
        for key in extra_keys:
            check_reward(f"{name}'s {key}, which is in extra_keys,", fields.get(key))
            arrays[key] = np.full(len(completion), fields[key])
        if fields.get("logprobs") is not None:
            arrays["logprobs"] = _read_logprobs(fields["logprobs"], completion, name)
    if (continues_turn := fields.get("continues_turn")) not in (None, True, False):
        raise ValueError(f"{name}'s continues_turn is {continues_turn!r}; expected True or False.")
    reward, outcome = (
        None if fields.get(key) is None else check_reward(f"{name}'s {key}", fields[key])
        for key in ("reward", "outcome")
    )
    return Request(
        name,
        prompt,
        completion,
        arrays=dict(sorted(arrays.items())) if is_sampled else {},
        is_sampled=is_sampled,
        is_truncated=is_truncated(fields, name),
        continues_turn=continues_turn,
        reward=reward,
        outcome=outcome,
        agent_id=fields.get("agent_id"),
        parent_index=fields.get("parent_index"),
        has_parent_index="parent_index" in fields,
    )


def is_truncated(fields: Mapping[str, Any], name: str) -> bool:
    """Whether sampling stopped before the stop token. An unknown reason raises."""
    # Beside a `finish_reason`, vLLM's `stop_reason` is the stop string or token id that matched.
    key = "finish_reason" if fields.get("finish_reason") else "stop_reason"
    reason = fields.get(key)
    reason = reason.get("type", reason) if isinstance(reason, Mapping) else reason  # SGLang's form.
    if not reason or (key == "stop_reason" and isinstance(reason, int)):
        return False
    if not isinstance(reason, str) or reason.lower() not in FINISHED_REASONS + TRUNCATED_REASONS:
        raise ValueError(
            f"{name} has the unknown {key} {reason!r:.60}. Replace it with 'stop' if the turn was "
            "finished, or with 'length' if it was truncated."
        )
    return reason.lower() in TRUNCATED_REASONS


def check_reward(name: str, x: Any) -> float:
    """A finite number."""
    is_number = (
        not isinstance(x, list | dict) and np.ndim(x) == 0 and np.asarray(x).dtype.kind in "biuf"
    )
    if not is_number or not math.isfinite(x):
        raise ValueError(f"{name} is {x!r:.60}; expected a finite number.")
    return float(x)


def has_token_ids(request: Mapping[str, Any]) -> bool:
    """Whether a request has both its prompt's ids and its completion's."""
    fields = flatten_response(request)
    return (
        fields["prompt_token_ids"] not in (None, []) and fields["completion_token_ids"] is not None
    )


def _get_choices(response: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    choices = response.get("choices") or response.get("outputs") or [{}]
    is_nested = isinstance(choices, list) and all(isinstance(x, Mapping) for x in choices)
    return choices if is_nested else [{}]


def flatten_response(response: Mapping[str, Any]) -> dict[str, Any]:
    """A server's nested fields under the library's keys. Keys at the top take precedence."""
    choice = _get_choices(response)[0]
    metadata = response.get("meta_info") or choice.get("meta_info") or {}
    extension, triples = response.get("sglext") or {}, metadata.get("output_token_logprobs")
    sources = {
        "prompt_token_ids": [choice.get("prompt_token_ids"), extension.get("input_ids")],
        "completion_token_ids": [
            *(x.get(key) for x in (response, choice) for key in _COMPLETION_KEYS),
            choice.get("token_ids"),
            (extension.get("output_ids") or [None])[0],
            triples and [x[1] for x in triples],
        ],
        "logprobs": [
            response.get("generation_log_probs"),
            choice.get("logprobs"),
            [x[0] for x in triples] if triples else None,
        ],
        "finish_reason": [choice.get("finish_reason"), metadata.get("finish_reason")],
    }
    fields = dict(response)
    for key, candidates in sources.items():
        fields[key] = next((x for x in (response.get(key), *candidates) if x is not None), None)
    return fields


def _read_ids(fields: Mapping[str, Any], name: str, kind: str) -> np.ndarray:
    key = f"{kind}_token_ids"
    if (ids := fields[key]) is None:
        raise ValueError(
            f"{name} has no {key}. Its keys are {[x for x, y in fields.items() if y is not None]}. "
            "A server gives ids only if asked, as with return_token_ids."
        )
    with contextlib.suppress(TypeError, OverflowError):  # `array` reads a list five times as fast.
        ids = np.asarray(array.array("i", ids)) if isinstance(ids, list) else ids
    ids = np.ascontiguousarray(as_integers(f"{name}'s {key}", ids), np.int32)
    if ids.ndim != 1 or np.isscalar(fields[key]):
        raise ValueError(f"{name}'s {key} has shape {np.shape(fields[key])}; expected a flat list.")
    return ids


def _read_logprobs(logprobs: Any, completion: np.ndarray, name: str) -> np.ndarray:
    """From a list of numbers, a chat or completions object, or vLLM's dicts by token id."""
    if isinstance(logprobs, Mapping):
        logprobs = logprobs.get("token_logprobs") or [
            x["logprob"] for x in logprobs.get("content") or ()
        ]
    if np.ndim(logprobs) and len(logprobs) == len(completion) and isinstance(logprobs[0], Mapping):
        entries = zip(logprobs, completion.tolist(), strict=True)
        logprobs = [(x.get(token) or x.get(str(token)) or x).get("logprob") for x, token in entries]
    logprobs = np.asarray(read_array(f"{name}'s logprobs", logprobs), float)
    if logprobs.shape != completion.shape:
        raise ValueError(
            f"{name} has logprobs of shape {logprobs.shape}; expected one for each of its "
            f"{len(completion)} sampled tokens."
        )
    return logprobs


def _read_list(request: Mapping[str, Any], key: str) -> np.ndarray | None:
    """The entry under `key` as an array, or None if it is not a list of numbers."""
    x = request[key]
    if not isinstance(x, list | tuple) and not getattr(x, "ndim", 0):
        return None
    try:
        x = np.asarray(validate_unmasked(key, x))
    except ValueError:  # It is ragged.
        return None
    return None if x.dtype.kind in "OSUc" else x


def _validate_spelling(fields: Mapping[str, Any], name: str, unused_keys: list[Any]) -> None:
    """Raises for a key that would be ignored and that is nearly the name of a missing one."""
    unused_keys = [str(x) for x in unused_keys if x not in REQUEST_KEYS]
    for key in _OPTIONAL_KEYS if unused_keys else ():
        if fields.get(key) is None and (
            similar := difflib.get_close_matches(key, unused_keys, 1, 0.9)
        ):
            raise ValueError(
                f"{name} has no {key}, and {similar[0]} is not read. Rename or remove it."
            )
