"""Lists of messages, as OpenAI, Anthropic and ShareGPT write them, and records that hold one."""

import json
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from tbgae_jax._src.logs.formats.common import (
    Content,
    Object,
    Transcript,
    convert_tools,
    make_call,
    make_result,
    omit_keys,
    validate,
)
from tbgae_jax._src.logs.formats.responses import ITEM_TYPES, convert_items

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant"}
_SHAREGPT_ROLES |= dict.fromkeys(("observation", "function_response"), "tool")


class _Chat(Struct):
    """`kwargs` is OpenHands' name for a call's options, and `model_parameters` is LiteLLM's."""

    system: Content = None
    tools: str | list[Object] | None = None
    functions: list[Object] | None = None
    kwargs: Object | None = None
    model_parameters: Object | None = None


class _Choice(Struct):
    message: Object
    finish_reason: str | None = None


class _Completion(Struct):
    choices: tuple[_Choice]


class _VerifiersResult(Struct):
    prompt: list[Object]
    completion: list[Object]
    is_truncated: bool | None = None
    tool_defs: list[Object] | None = None
    oai_tools: list[Object] | None = None
    info: Any = None


def read_chat(record: Object, items: list[Object]) -> Transcript:
    """A record with these messages, and if it is a logged chat completion, its response."""
    chat, messages = validate(record, _Chat, "The record"), convert_messages(items)
    response = record if record.get("choices") else record.get("response")
    if isinstance(response, dict) and "choices" in response:
        (choice,) = validate(response, _Completion, "The response").choices
        fields = "role", "content", "tool_calls"
        if all((messages[-1].get(x) or None) == (choice.message.get(x) or None) for x in fields):
            messages.pop()  # The logger has already appended it.
        messages.append(choice.message | {"finish_reason": choice.finish_reason})
    else:
        known = [None, "", *(x.get("content") for x in messages), *items[-1:], items[-1:]]
        for key in ("system_prompt", "instructions", "completion", "response"):
            if record.get(key) not in known:
                raise ValueError(f"{key!r} is not read. Add it to the messages, or to ignore_keys.")
    if chat.system and [(x.get("role"), x.get("content")) for x in messages[:1]] != [
        ("system", chat.system)
    ]:
        messages.insert(0, {"role": "system", "content": chat.system})
    tools = chat.tools or (chat.kwargs or chat.model_parameters or {}).get("tools")
    return Transcript([messages], convert_tools(tools or chat.functions, is_bare=not tools))


def read_verifiers(record: Object) -> Transcript:
    """A line of verifiers' `results.jsonl`, where a tool call may be a JSON string."""
    result = validate(record, _VerifiersResult, "The verifiers result")
    messages: list[Object] = [x | {"weight": 0} for x in result.prompt] + result.completion
    for message in messages:
        calls = message.get("tool_calls") or ()
        message["tool_calls"] = [json.loads(x) if isinstance(x, str) else x for x in calls]
    for message in [x for x in result.completion if x.get("role") == "assistant"][-1:]:
        message |= {"finish_reason": "length"} if result.is_truncated else {}
    tools = result.info.get("oai_tools") if isinstance(result.info, dict) else None
    return Transcript(
        [messages], convert_tools(result.tool_defs or result.oai_tools or tools, is_bare=True)
    )


def convert_messages(items: list[Object]) -> list[Object]:
    """Items of any of these formats as OpenAI chat messages."""
    if any(x.get("type") in ITEM_TYPES and "role" not in x for x in items):
        return convert_items(items)
    if items and all("role" not in x and "from" in x for x in items):
        return list(map(_convert_sharegpt, items))
    # mini-swe-agent ends with a note on how it exited, which the model never sees.
    items = items[:-1] if items and items[-1].get("role") == "exit" else items
    return [message for item in items for message in _convert_anthropic(item)]


def _convert_sharegpt(item: Object) -> Object:
    role, message = (
        item["from"],
        omit_keys(item, ("from", "value")) | {"content": item.get("value")},
    )
    if role != "function_call":
        return message | {"role": _SHAREGPT_ROLES.get(str(role), role)}
    thought, end, text = str(item.get("value")).rpartition("</think>")
    try:
        calls = json.loads(text)
    except ValueError:  # The model wrote an invalid call, which stays its text.
        return message | {"role": "assistant"}
    calls = calls if isinstance(calls, list) else [calls]
    return message | {"role": "assistant", "content": thought + end, "tool_calls": calls}


def _convert_anthropic(message: Object) -> Iterator[Object]:
    """A message's `tool_use` blocks as calls, and its `tool_result` blocks as messages."""
    blocks, calls, rest = message.get("content"), [], []
    for block in blocks if isinstance(blocks, list) else ():
        match block:
            case {"type": "tool_use", "name": name}:
                calls.append(make_call(block.get("id"), name, block.get("input")))
            case {"type": "tool_result"}:
                yield make_result(block.get("tool_use_id"), block.get("content") or "")
            case _:
                rest.append(block)
    if not isinstance(blocks, list) or rest == blocks:
        yield message
    elif calls or rest:
        yield message | {"content": rest, "tool_calls": message.get("tool_calls") or calls}
