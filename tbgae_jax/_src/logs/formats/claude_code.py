"""Claude Code's session files, where each line is an event that names its parent."""

from typing import Any

from msgspec import Struct

from tbgae_jax._src.logs.formats.chat import convert_messages
from tbgae_jax._src.logs.formats.common import Object, Transcript, validate
from tbgae_jax._src.logs.messages import is_sampled


class _Message(Struct):
    role: str
    content: str | list[Object]
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None


class _Event(Struct, rename="camel"):
    type: str
    session_id: str | None = None
    uuid: str | None = None
    parent_uuid: str | None = "latest"
    logical_parent_uuid: str | None = None
    subtype: str | None = None
    message: Any = None


def read_session(events: list[Object]) -> list[Transcript]:
    """An episode for each root event, which starts a session or a sub-agent."""
    episodes: list[list[list[Object]]] = []
    nodes: dict[tuple, tuple[list[list[Object]], list[Object], int]] = {}
    for index, logged in enumerate(events):
        event = validate(logged, _Event, f"Event {index}")
        if event.uuid is None and event.type not in ("user", "assistant"):
            continue
        parent = event.session_id, event.parent_uuid or event.logical_parent_uuid
        if parent not in nodes and event.parent_uuid not in (None, "latest"):
            if event.message:
                raise ValueError(f"Event {index} continues {parent[1]}, which is not before it.")
            parent = event.session_id, "latest"  # Attachments may be written before their parent.
        if parent not in nodes:
            episodes.append([[]])
        contexts, context, count = nodes.get(parent, (episodes[-1], episodes[-1][0], 0))
        if context is not contexts[-1] or count > len(context):
            raise ValueError(f"Event {index} returns to a history that was replaced. Remove it.")
        if event.subtype == "compact_boundary":
            contexts.append([])
        elif event.type in ("user", "assistant"):
            message = validate(event.message, _Message, f"Event {index}'s message")
            episodes += _add_message(context, count, message)
        node = contexts, contexts[-1], len(contexts[-1])
        nodes[event.session_id, event.uuid or "latest"] = nodes[event.session_id, "latest"] = node
    used = [x for x in episodes if any(is_sampled(z) for y in x for z in y)] or [[[]]]
    return [Transcript(list(map(convert_messages, contexts))) for contexts in used]


def _add_message(context: list[Object], count: int, x: _Message) -> list[list[list[Object]]]:
    """Adds a message after the first `count`. What it abandons is returned as an episode."""
    content = [{"type": "text", "text": x.content}] if isinstance(x.content, str) else x.content
    message = {"role": x.role, "id": x.id, "content": content, "stop_reason": x.stop_reason}
    turn = next((y for y in reversed(context) if y["role"] == "assistant"), None)
    if turn and x.id and turn["id"] == x.id:  # Events that share a message id are one turn.
        turn |= message | {"content": turn["content"] + content}
        return []
    abandoned = []
    if not _is_result(message) and not all(map(_is_result, context[count:])):
        abandoned = [[[y | {"weight": 0} for y in context[:count]] + context[count:]]]
        del context[count:]
    context.append(message | {"weight": int(x.model != "<synthetic>")})
    return abandoned


def _is_result(message: Object) -> bool:
    return any(block.get("type") == "tool_result" for block in message["content"])
