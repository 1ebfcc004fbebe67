"""What the readers of all formats share."""

import json
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import msgspec

type Object = dict[str, Any]
type Content = str | list[Object] | None


class Transcript(NamedTuple):
    """One episode: requests, or chat messages in a list for each time that the history restarts."""

    contexts: Sequence[list[Object]] = ()
    tools: Any = None
    requests: Sequence[Any] = ()
    outcome: Any = None


def validate[Schema](x: Any, schema: type[Schema], name: str) -> Schema:
    """`x` as an instance of `schema`. An error starts with `name`."""
    try:
        return msgspec.convert(x, schema)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} does not fit its format: {error}.") from None


def omit_keys(x: Object, keys: Container[str]) -> Object:
    return {key: value for key, value in x.items() if key not in keys}


def make_call(call_id: Any, name: str | None, arguments: Any) -> Object:
    return {"id": call_id, "name": name, "arguments": arguments}


def make_result(call_id: Any, content: Any, name: str | None = None) -> Object:
    return {"role": "tool", "content": content, "tool_call_id": call_id, "name": name}


def convert_tools(tools: Any, *, is_bare: bool = False) -> list[Any]:
    """In the form of OpenAI's chat API, which templates expect. Bare tools have no `type`."""

    def convert_tool(tool: Object) -> Object:
        if "input_schema" in tool:
            tool = omit_keys(tool, ["input_schema"]) | {"parameters": tool["input_schema"]}
        elif "function" in tool or not (is_bare or tool.get("type") == "function"):
            return tool
        return {"type": "function", "function": omit_keys(tool, ["type"])}

    if isinstance(tools, str):
        tools, is_bare = json.loads(tools or "[]"), True
    return list(map(convert_tool, validate(tools or [], list[Object], "The list of tools")))
