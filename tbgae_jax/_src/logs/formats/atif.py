"""Harbor's Agent Trajectory Interchange Format."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from tbgae_jax._src.data.responses import has_token_ids
from tbgae_jax._src.logs.files import read_values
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

_METADATA_KEYS = ("step_id", "timestamp", "model_name", "reasoning_effort")
_METRICS_KEYS = ("prompt_token_ids", "completion_token_ids", "logprobs")


class _Call(Struct, kw_only=True):
    tool_call_id: str | None = None
    function_name: str
    arguments: Any = None


class _Step(Struct):
    source: Literal["system", "user", "agent"]
    message: Content = None
    tool_calls: list[_Call] | None = None
    observation: dict[str, list[Object]] | None = None
    metrics: Object | None = None
    llm_call_count: int | None = None
    extra: Object | None = None


class _Trajectory(Struct):
    steps: list[Object]
    agent: Object = field(default_factory=dict)
    continued_trajectory_ref: str | None = None
    subagent_trajectories: list[Object] | None = None


def read_atif(record: Object, directory: Path) -> list[Transcript]:
    """The trajectory with its continuations, and then each embedded sub-agent's."""
    parts, paths = [validate(record, _Trajectory, "The ATIF trajectory")], []
    while name := parts[-1].continued_trajectory_ref:
        path = (directory / name).resolve()
        if path in paths or not path.is_relative_to(directory.resolve()) or not path.is_file():
            raise ValueError(
                f"continued_trajectory_ref is {name!r}; expected a file beside the log."
            )
        paths.append(path)
        parts.append(validate([x for _, x in read_values(path)], tuple[_Trajectory], name)[0])
    contexts = [context for part in parts for context in _convert_steps(part)]
    tools = convert_tools(parts[0].agent.get("tool_definitions"), is_bare=True)
    sub_agents = (x for part in parts for x in part.subagent_trajectories or ())
    return [Transcript(contexts, tools), *(y for x in sub_agents for y in read_atif(x, directory))]


def _convert_steps(trajectory: _Trajectory) -> list[list[Object]]:
    contexts: list[list[Object]] = [[]]
    for index, logged in enumerate(trajectory.steps):
        step = validate(logged, _Step, f"Step {index}")
        calls = [make_call(*astuple(x)) for x in step.tool_calls or ()]
        message = omit_keys(logged, (*_Step.__struct_fields__, *_METADATA_KEYS))
        message |= {key: (step.metrics or {}).get(key) for key in _METRICS_KEYS}
        message |= {"role": step.source.replace("agent", "assistant"), "content": step.message}
        message |= {"tool_calls": calls} | ({"weight": 0} if step.llm_call_count == 0 else {})
        if calls and trajectory.agent.get("name") == "terminus-2" and not has_token_ids(message):
            raise ValueError(f"Step {index} is a paraphrase. Log token ids, or set raw_content.")
        if ((step.extra or {}).get("context_management") or {}).get("boundary") == "replace":
            contexts.append([x for x in contexts[0][:1] if x["role"] == "system"])
        else:
            contexts[-1].append(message)
        names = {x["id"]: x["name"] for x in calls}
        for result in (step.observation or {}).get("results", ()):
            call_id = result.get("source_call_id") or next(iter(names), None)
            if (content := result.get("content")) is not None:  # Or it only names a sub-agent.
                reply = make_result(call_id, content, names.get(call_id))
                contexts[-1].append(reply if calls else {"role": "user", "content": content})
    return contexts
