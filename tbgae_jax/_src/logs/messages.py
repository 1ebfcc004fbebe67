"""OpenAI chat messages as they are logged, checked and put in one form."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tbgae_jax._src.data.responses import REQUEST_KEYS, check_reward

type Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_REASONING_LISTS = ("reasoning_details", "thinking_blocks")
_SPEAKERS = ("system", "developer", "user", "assistant")
_RESULTS = ("tool", "function", "ipython", "observation", "environment")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "reasoning.text")
_UNSAMPLED_PARTS = ("redacted_thinking", "reasoning.encrypted", "reasoning.summary", "summary_text")
_KNOWN_KEYS = {"role", "name", "id", "type", "status", "tool_call_id", "tool_call_ids"}
_KNOWN_KEYS |= {"annotations", "train", "step_loss_mask", "is_copied_context", "is_demo"}
_KNOWN_KEYS |= {"stop_reason", *REQUEST_KEYS}


def is_sampled(message: Mapping[str, Any]) -> bool:
    """Whether the policy wrote this message in this episode."""
    is_left_out = any(message.get(key) == 0 for key in ("weight", "train", "step_loss_mask"))
    is_given = message.get("is_copied_context") or message.get("is_demo")
    return message.get("role") == "assistant" and not is_left_out and not is_given


def read_messages(
    messages: Sequence[Mapping[str, Any]], ignore_keys: Collection[str]
) -> list[Message]:
    """Checked copies, with `content` as a string and no empty `tool_calls` or reasoning."""
    messages = check_messages(messages, ignore_keys)
    if is_sampled(messages[0]):
        raise ValueError("Message 0 is the assistant's; messages must open with a prompt.")
    return [_read_message(message, f"Message {i}") for i, message in enumerate(messages)]


def check_messages(
    messages: Sequence[Mapping[str, Any]], ignore_keys: Collection[str]
) -> list[Message]:
    """Copies without null or ignored keys. Roles and rewards are checked, also beside token ids."""
    for name, x in {"messages": messages, "ignore_keys": ignore_keys}.items():
        if isinstance(x, str | Mapping):
            raise TypeError(f"{name} is a {type(x).__name__}; expected a list.")
    copies = []
    for index, message in enumerate(messages):
        where = f"Message {index}"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"{where} is {message!r:.60}; expected a role and content.")
        copy = {k: x for k, x in message.items() if x is not None and k not in ignore_keys}
        if check_reward(f"{where}'s reward", copy.get("reward", 0)) and not is_sampled(copy):
            raise ValueError(f"{where}'s reward is not on a turn. Move it to its turn.")
        copies.append(copy)
    problems = [
        f"Message {index} has the role {role!r}; expected one of {(*_SPEAKERS, 'tool')}."
        for index, x in enumerate(copies)
        if (role := x["role"]) not in _SPEAKERS + _RESULTS
        or (role != "assistant" and x.get("tool_calls"))
    ][:1]
    if "assistant" not in (roles := {x["role"] for x in copies}):
        problems.append(f"No message is the assistant's: the roles are {sorted(roles)}.")
    if problems:
        raise ValueError(f"{' '.join(problems)} Give the model's messages the role 'assistant'.")
    if not any(map(is_sampled, copies)):
        raise ValueError("Every assistant message is marked as not sampled, so none takes credit.")
    return copies


def _read_message(others: Message, where: str) -> Message:
    role, content = others["role"], others.pop("content", "")
    if role in _RESULTS and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False)  # A tool's result, logged as data.
    texts, thoughts = _read_parts(content, where)
    # A server joins the parts that it is sent with newlines. Those that it sampled had none.
    message = {"content": ("" if role == "assistant" else "\n").join(texts)}
    message["content"] += "".join(_read_parts(others.pop("refusal", ""), where)[0])
    versions = ["\n".join(thoughts)]
    for key in (*REASONING_KEYS, *_REASONING_LISTS):
        texts, thoughts = _read_parts(others.pop(key, ""), where)
        versions.append("".join(texts) + "\n".join(thoughts))
    # Providers often give the same reasoning under several keys.
    if reasoning := "\n".join({"".join(x.split()): x for x in versions if x}.values()):
        message["reasoning_content"] = reasoning
    calls = others.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise ValueError(f"{where} has the tool_calls {calls!r:.60}; expected a list.")
    calls = [*calls, others.pop("function_call")] if "function_call" in others else calls
    has_content = calls or message["content"].strip()
    for key, x in others.items():
        holds_objects = isinstance(x, list | tuple) and any(isinstance(y, Mapping) for y in x)
        if key not in _KNOWN_KEYS and (not has_content or (holds_objects and role == "assistant")):
            raise ValueError(
                f"{where} has {x!r:.40} under {key!r}, which is not read. Move it to content or "
                "tool_calls, or if it is metadata, add the key to ignore_keys."
            )
    if role == "tool" and len(ids := others.get("tool_call_ids", ())) == 1:
        others.setdefault("tool_call_id", ids[0])
    if calls:
        others["tool_calls"] = [_read_call(x, where) for x in calls]
    return others | message


def _is_text(content: Any) -> bool:
    """Whether content is a string or a list of typed parts, and not other data."""
    if isinstance(content, list | tuple):
        kinds = [part.get("type") if isinstance(part, Mapping) else None for part in content]
        return any(
            kind in (*_TEXT_PARTS[1:], "image", "image_url", "input_image") for kind in kinds
        )
    return isinstance(content, str)


def _read_parts(content: Any, where: str) -> tuple[list[str], list[str]]:
    """The texts and the reasoning. Encrypted or summarized reasoning is not the sampled text."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content if isinstance(content, list | tuple) else [content]:
        kind, text = None, part
        if isinstance(part, Mapping):
            keys = "text", "refusal", "thinking", "reasoning"
            kind, text = part.get("type"), next((part[x] for x in keys if x in part), None)
        if kind in _UNSAMPLED_PARTS:
            continue
        if not isinstance(text, str) or kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise ValueError(
                f"{where} holds {part!r:.60}; expected a string, None or a list of text parts. "
                "Replace it with the text that the model saw."
            )
        (thoughts if kind in _REASONING_PARTS else texts).append(text)
    return texts, thoughts


def _read_call(call: Any, where: str) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(
            f"{where} has the tool call {call!r:.60}; expected "
            "{'function': {'name': ..., 'arguments': ...}}."
        )
    if "arguments" not in function and (unread := function.keys() - {"name", "id", "type"}):
        raise ValueError(f"{where} has a tool call with {min(unread)!r}; expected 'arguments'.")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str | Mapping):
        arguments = json.dumps(arguments, ensure_ascii=False)
    rest = {k: x for k, x in call.items() if k not in ("name", "arguments") and x is not None}
    function = {**call.get("function", {"name": function["name"]}), "arguments": arguments}
    return {**rest, "type": "function", "function": function}


def parse_arguments(arguments: Any) -> Any:
    """A call's arguments as a dict, or as the string that the model wrote if that is not one."""
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else dict(arguments)
    except ValueError:
        return arguments
    return parsed if isinstance(parsed, dict) else arguments
