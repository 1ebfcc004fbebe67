"""The samples of Inspect's JSON logs."""

from typing import Any

from msgspec import Struct

from tbgae_jax._src.logs.formats.common import (
    Object,
    Transcript,
    convert_tools,
    make_call,
    validate,
)

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}


class _Message(Struct):
    role: str
    content: str | list[Object]
    id: str | None = None
    source: str | None = None
    tool_calls: list[Object] | None = None
    tool_call_id: Any = None
    function: str | None = None
    error: Object | None = None


class _Sample(Struct):
    messages: list[_Message]
    output: Object = {}
    events: list[Object] = []
    scores: dict[str, Object] | None = None
    attachments: dict[str, str] = {}


def convert_grades(sample: Object) -> Object:
    """The sample with Inspect's letter grades as numbers."""
    for score in (sample.get("scores") or {}).values():
        score["value"] = _GRADES.get(str(score.get("value")), score.get("value"))
    return sample


def read_sample(record: Object) -> Transcript:
    """The final conversation. Events give its tools and each turn's stop reason."""
    sample = validate(record, _Sample, "The Inspect sample")
    if any(x.get("event") == "compaction" for x in sample.events):
        raise ValueError("The sample was compacted, so its messages are not what the model saw.")
    texts = {f"attachment://{key}": x for key, x in sample.attachments.items()}

    def resolve(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: resolve(value) for key, value in x.items()}
        return list(map(resolve, x)) if isinstance(x, list) else texts.get(str(x), x)

    reasons, tools, ids = {}, None, {x.id for x in sample.messages}
    for event in [*(x for x in sample.events if x.get("event") == "model"), record]:
        for choice in event.get("output", {}).get("choices", ())[:1]:
            if (key := choice["message"].get("id")) in ids:  # Not a grader's or a sub-agent's.
                reasons[key], tools = choice.get("stop_reason"), tools or event.get("tools")
    messages = []
    for x in sample.messages:
        content = f"Error: {x.error['message']}" if x.error else x.content
        if isinstance(content, list):  # Redacted reasoning has only a summary.
            content = [part for part in content if not part.get("redacted")]
        calls = [make_call(y["id"], y["function"], y["arguments"]) for y in x.tool_calls or ()]
        reason = reasons.get(x.id) if x.id and reasons.get(x.id) != "unknown" else None
        message = {"role": x.role, "content": content, "tool_calls": calls, "finish_reason": reason}
        message |= {"tool_call_id": x.tool_call_id, "name": x.function}
        messages.append(message | {"weight": int(x.source in (None, "generate"))})
    tools = [
        {key: x.get(key) for key in ("name", "description", "parameters")} for x in tools or ()
    ]
    scores = [x["value"] for x in (sample.scores or {}).values()]
    outcome = scores[0] if len(scores) == 1 and isinstance(scores[0], int | float) else None
    return Transcript(
        [resolve(messages)], convert_tools(resolve(tools), is_bare=True), outcome=outcome
    )
