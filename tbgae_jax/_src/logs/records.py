"""Joins a file's values into records, and selects each record's format by its keys."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tbgae_jax._src.data.responses import has_token_ids
from tbgae_jax._src.logs.files import read_values
from tbgae_jax._src.logs.formats import atif, chat, claude_code, inspect_ai, responses
from tbgae_jax._src.logs.formats.common import Object, Transcript, validate

_EPISODE_KEYS = ["episode_id", "rollout_id", "trajectory_id", "conversation_id"]
_EPISODE_KEYS += ["session_id", "sessionId"]
_LIST_KEYS = ("messages", "conversations", "conversation", "steps", "requests")
_CONVERSION = """Or convert each record to OpenAI chat messages:
    with open("converted.jsonl", "w") as file:
        for record in records:
            messages = [{"role": x["speaker"], "content": x["text"]} for x in record["turns"]]
            print(json.dumps({"messages": messages, "reward": record["score"]}), file=file)"""


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record's location, and the record or a `ValueError`."""
    episodes: dict[str, tuple[str, list[Any]]] = {}
    has_items, is_damaged = None, False
    for location, value in read_values(path):
        if isinstance(value, ValueError):
            is_damaged = True
            yield location, value
        elif has_items := _is_item(value) if has_items is None else has_items:
            key = "" if _is_event(value) else get_episode_id(value)
            episodes.setdefault(key, (location, []))[1].append(value)
        elif isinstance(value, dict) and "eval" in value and isinstance(value.get("samples"), list):
            for number, sample in enumerate(value["samples"], 1):
                yield f"{location}, sample {number}", inspect_ai.convert_grades(sample)
        else:
            yield location, value
    if len(episodes) > 1 and (unnamed := episodes.get("[]")):
        raise ValueError(f"{path}, {unnamed[0]}: it has none of {_EPISODE_KEYS}, but others do.")
    if not is_damaged:  # A damaged line may belong to any of these.
        yield from episodes.values()


def read_transcripts(record: Any, messages_key: str | None, directory: Path) -> list[Transcript]:
    """The episodes of one record."""
    if isinstance(record, list) and any(map(_is_event, record)):
        return claude_code.read_session(record)
    if isinstance(record, list) and any(map(_is_item, record)):
        record, messages_key = {"messages": record}, None
    if not isinstance(record, dict):
        raise ValueError(f"Got a {type(record).__name__}; expected an object or a message list.")
    match record if messages_key is None else {}:
        case {"epoch": _, "target": _, "messages": list()}:
            return [inspect_ai.read_sample(record)]
        case {"response": {"output": list()} as response}:
            parameters = record.get("responses_create_params") or record.get("request") or record
            return [responses.read_responses(parameters, response)]
        case {"output": list(output)} if any(map(_is_item, output)):
            return [responses.read_responses({}, record)]
        case {"prompt": list(), "completion": list()} if "messages" not in record:
            return [chat.read_verifiers(record)]
        case {"response": dict(response)} if has_token_ids(response):
            return [Transcript(requests=[response])]
        case {"request": {"messages": list()} as request}:
            record = request | record
    key = messages_key or next((x for x in _LIST_KEYS if record.get(x) is not None), "messages")
    items = _find_items(record, key)
    if key == "requests" or all(_is_item(x) and "role" not in x and _is_request(x) for x in items):
        items = [_get_response(x) | x if isinstance(x, dict) else x for x in items]
        outcome = get_entry(items[-1], "outcome")
        outcome = record.get("outcome") if outcome is None else outcome
        return [Transcript(requests=items, outcome=outcome)]
    if all("role" not in x and "source" in x for x in validate(items, list[Object], key)):
        return atif.read_atif(record | {"steps": items}, directory)
    return [chat.read_chat(record, items)]


def _find_items(record: Object, key: str) -> list[Any]:
    if (items := get_entry(record, key)) is None:
        lists = ((name, x) for name, x in iterate_entries(record) if isinstance(x, list))
        usable = [name for name, x in lists if any(map(_is_item, x))]
        fix = f"Pass one of {usable} as messages_key." if usable else "None holds messages."
        raise ValueError(f"Got the keys {list(record)}, and no {key!r}. {fix} {_CONVERSION}")
    if not isinstance(items, list) or not items:
        raise ValueError(f"{key} is {items!r:.60}; expected a list with at least one entry.")
    return items


def get_episode_id(x: Any) -> str:
    """The ids that tell a line's episode from others. A list has its first item's."""
    x = x[0] if isinstance(x, list) and x else x
    return repr([y for key in _EPISODE_KEYS if (y := get_entry(x, key)) is not None])


def get_entry(record: Any, key: str) -> Any:
    """The entry under a key that has dots for nesting, or None."""
    if not isinstance(record, dict):
        return None
    first, dot, rest = key.partition(".")
    return record.get(key) if key in record or not dot else get_entry(record.get(first), rest)


def iterate_entries(record: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every key of nested objects, with dots, and its entry."""
    for key, x in record.items() if isinstance(record, dict) else ():
        yield f"{prefix}{key}", x
        yield from iterate_entries(x, f"{prefix}{key}.")


def _is_item(x: Any) -> bool:
    """Whether `x` is a message, a step, an event or a request, and not a whole record."""
    if not isinstance(x, dict):
        return False
    if any(isinstance(x.get(key), list) for key in _LIST_KEYS) or "request" in x:
        return _is_request(x) and get_episode_id(x) != "[]"
    is_step = x.get("source") in ("system", "user", "agent") and "message" in x
    has_role = "role" in x or "from" in x or x.get("type") in responses.ITEM_TYPES
    return has_role or is_step or _is_event(x) or _is_request(x)


def _is_event(x: Any) -> bool:
    keys = "sessionId", "parentUuid", "leafUuid", "messageId"
    return isinstance(x, dict) and "type" in x and "role" not in x and any(k in x for k in keys)


def _is_request(x: Object) -> bool:
    return "prompt_token_ids" in x or has_token_ids(_get_response(x) | x)


def _get_response(x: Object) -> Object:
    return response if isinstance(response := x.get("response"), dict) else {}
