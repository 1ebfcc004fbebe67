"""OpenAI's Responses API, also as NeMo Gym saves it."""

from typing import Any, Literal

from msgspec import Struct

from tbgae_jax._src.data.responses import is_truncated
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
from tbgae_jax._src.logs.messages import is_sampled

ITEM_TYPES = ("function_call", "function_call_output", "reasoning")
_TRUNCATED_STATUSES = ("incomplete", "cancelled", "failed", "in_progress")


class _Call(Struct):
    """The parameters of a call, with its response."""

    output: list[Object]
    input: Content = None
    instructions: Content = None
    tools: list[Object] | None = None
    status: str | None = None
    incomplete_details: Object | None = None
    previous_response_id: str | None = None
    conversation: str | Object | None = None


class _Item(Struct):
    """A reasoning item's `summary` was not sampled, so it is left out."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: str | None = None
    content: Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    output: Any = None
    status: str | None = None
    phase: str | None = None
    summary: Any = None
    encrypted_content: Any = None


def read_responses(parameters: Object, response: Object) -> Transcript:
    """One call. The policy sampled nothing of its input."""
    given = {key: x for key, x in parameters.items() if x and key not in ("status", "output")}
    call = validate(response | given, _Call, "The response")
    if call.previous_response_id or call.conversation:
        raise ValueError(
            "previous_response_id or conversation says that the server holds the history. Put "
            "all the episode's items in order under messages."
        )
    items = [{"role": "user", "content": call.input}] if isinstance(call.input, str) else call.input
    system = [{"role": "system", "content": call.instructions}] if call.instructions else []
    inputs, outputs = convert_items([*system, *(items or ())]), convert_items(call.output)
    if outputs and (call.incomplete_details or call.status in _TRUNCATED_STATUSES):
        outputs[-1]["finish_reason"] = "length"
    return Transcript([[x | {"weight": 0} for x in inputs] + outputs], convert_tools(call.tools))


def convert_items(items: list[Object]) -> list[Object]:
    """Items as chat messages. A turn is its reasoning, its message of one phase, and its calls."""
    messages: list[Object] = []
    names: dict[str | None, str | None] = {}
    turn: Object | None = None  # The one that further items belong to.
    phase = None
    for index, logged in enumerate(items):
        item = validate(logged, _Item, f"Item {index}")
        others = {
            k: x for k, x in omit_keys(logged, _Item.__struct_fields__).items() if x is not None
        }
        if item.type == "function_call_output":
            messages.append(
                others | make_result(item.call_id, item.output, names.get(item.call_id))
            )
            turn = None
        elif item.type == "message" and item.role != "assistant":
            messages.append(logged)
            turn = None
        else:
            if turn is None or (phase and item.phase not in (None, phase)):
                turn, phase = dict(role="assistant", content=[], tool_calls=[]), None
                messages.append(turn)
            phase, names[item.call_id] = item.phase or phase, item.name
            if item.type == "function_call":
                turn["tool_calls"].append(make_call(item.call_id, item.name, item.arguments))
            turn["content"] += (
                [item.content] if isinstance(item.content, str) else item.content or []
            )
            turn |= others | (
                {"finish_reason": "length"} if item.status in _TRUNCATED_STATUSES else {}
            )
            if (
                turn.get("prompt_token_ids")
                or is_truncated(turn, "An item")
                or not is_sampled(turn)
            ):
                turn = None
    return messages
