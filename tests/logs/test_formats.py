"""One conversation in each format, and messages whose text could be lost."""

import json

import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers.chat import byte_tokenizer, say

SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}}}
ADD = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": ADD}]
ARGUMENTS = [{"a": 1}, {"a": 2}]
CALLS = [{"id": f"c{x['a']}", "function": {"name": "add", "arguments": x}} for x in ARGUMENTS]
ASK, REPLY = say("user", "Sum?"), say("assistant", "Three.")
MESSAGES = [
    say("system", "Be brief."),
    ASK,
    say("assistant", "", reasoning_content="Add them.", tool_calls=CALLS),
    say("tool", "one", tool_call_id="c1"),
    say("tool", "three", tool_call_id="c2"),
    REPLY,
]
ITEMS = [
    {
        "type": "reasoning",
        "id": "r",
        "summary": [{"type": "summary_text", "text": "A summary."}],
        "content": [{"type": "reasoning_text", "text": "Add them."}],
    },
    *(
        {"type": "function_call", "call_id": f"c{i}", "name": "add", "arguments": json.dumps(x)}
        for i, x in enumerate(ARGUMENTS, 1)
    ),
    {"type": "function_call_output", "call_id": "c1", "output": "one", "status": "completed"},
    {"type": "function_call_output", "call_id": "c2", "output": "three"},
    say(
        "assistant", [{"type": "output_text", "text": "Three.", "annotations": []}], type="message"
    ),
]
COMPLETION = {"choices": [{"message": REPLY, "finish_reason": "stop"}]}
FORMATS = {
    "OpenAI": {"messages": MESSAGES, "tools": TOOLS},
    "OpenAI, older": {"system": "Be brief.", "messages": MESSAGES[1:], "functions": [ADD]},
    "Responses items": {"messages": [*MESSAGES[:2], *ITEMS], "tools": TOOLS},
    "NeMo Gym": {
        "responses_create_params": {
            "instructions": "Be brief.",
            "input": [say("user", [{"type": "input_text", "text": "Sum?"}])],
            "tools": [{"type": "function", **ADD}],
        },
        "response": {"id": "x", "output": ITEMS},
    },
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}],
        "messages": [
            ASK,
            say(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Add them.", "signature": "abc"},
                    {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}},
                    {"type": "tool_use", "id": "c2", "name": "add", "input": {"a": 2}},
                ],
                stop_reason="tool_use",
            ),
            say(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "c1", "content": "one"},
                    {
                        "type": "tool_result",
                        "tool_use_id": "c2",
                        "content": [{"type": "text", "text": "three"}],
                    },
                ],
            ),
            say("assistant", [{"type": "text", "text": "Three."}]),
        ],
    },
    "ShareGPT": {
        "system": "Be brief.",
        "tools": json.dumps([ADD]),
        "conversations": [
            {"from": "human", "value": "Sum?"},
            {
                "from": "function_call",
                "value": "<think>Add them.</think>" + json.dumps([x["function"] for x in CALLS]),
            },
            {"from": "observation", "value": "one"},
            {"from": "observation", "value": "three"},
            {"from": "gpt", "value": "Three."},
        ],
    },
    "verifiers": {
        "prompt": MESSAGES[:2],
        "completion": [MESSAGES[2] | {"tool_calls": list(map(json.dumps, CALLS))}, *MESSAGES[3:]],
        "info": {"oai_tools": TOOLS},
        "reward": 1,
    },
    "OpenHands": {
        "messages": MESSAGES[:-1],
        "kwargs": {"tools": TOOLS},
        "response": COMPLETION,
        "cost": 0.1,
    },
    "A completion that the messages hold": {"messages": MESSAGES, "tools": TOOLS} | COMPLETION,
    "LiteLLM": {"request": {"messages": MESSAGES[:-1], "tools": TOOLS}, "response": COMPLETION},
    "Inspect": {
        "eval": {"task": "add"},
        "samples": [
            {
                "id": 1,
                "epoch": 1,
                "target": "3",
                "messages": [
                    say("system", "attachment://a1"),
                    ASK | {"source": "input"},
                    say(
                        "assistant",
                        [
                            {"type": "reasoning", "reasoning": "Add them."},
                            {"type": "reasoning", "reasoning": "x", "redacted": True},
                        ],
                        id="m",
                        tool_calls=[
                            {
                                "id": x["id"],
                                "function": "add",
                                "arguments": x["function"]["arguments"],
                            }
                            for x in CALLS
                        ],
                    ),
                    *MESSAGES[3:],
                ],
                "events": [
                    {
                        "event": "model",
                        "tools": [ADD],
                        "output": {"choices": [{"message": {"id": "m"}, "stop_reason": "unknown"}]},
                    }
                ],
                "attachments": {"a1": "Be brief."},
                "scores": {"match": {"value": "C"}},
            }
        ],
    },
    "ATIF": {
        "schema_version": "ATIF-v1.5",
        "agent": {"name": "adder", "version": "1", "tool_definitions": TOOLS},
        "steps": [
            {"step_id": 1, "source": "system", "message": "Be brief."},
            {"step_id": 2, "source": "user", "message": "Sum?"},
            {
                "step_id": 3,
                "source": "agent",
                "message": "",
                "reasoning_content": "Add them.",
                "tool_calls": [
                    {"tool_call_id": f"c{i}", "function_name": "add", "arguments": x}
                    for i, x in enumerate(ARGUMENTS, 1)
                ],
                "observation": {
                    "results": [
                        {"source_call_id": "c1", "content": "one"},
                        {"source_call_id": "c2", "content": "three"},
                    ]
                },
                "metrics": {"prompt_tokens": 9},
            },
            {"step_id": 4, "source": "agent", "message": "Three.", "model_name": "m"},
        ],
    },
}


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(record, tokenizer=tokenizer, **options):
        (path := tmp_path / "log.json").write_text(json.dumps(record))
        return tb.read_chat_log(path, tokenizer, **options).episodes[0]

    return read


@pytest.fixture
def texts(read, tokenizer):
    def texts(record, wanted=("generated", "unfinished")):
        return [tokenizer.decode(ids) for role, ids in read(record) if role in wanted]

    return texts


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_episode(read, texts, tokenizer, name):
    assert read(FORMATS[name]) == tb.chat_spans(MESSAGES, tokenizer, tools=TOOLS)
    assert texts(FORMATS[name]) == [
        '<think>Add them.</think>\n<call>add {"a": 1}</call>\n<call>add {"a": 2}</call><|im_end|>',
        "Three.<|im_end|>",
    ]


def test_sampled_ids_are_used_and_need_no_tokenizer(read):
    first = {"prompt_token_ids": [1, 2], "generation_token_ids": [3], "generation_log_probs": [-1]}
    last = {"prompt_token_ids": [1, 2, 3, 4], "generation_token_ids": [5]}
    output = [*ITEMS[:2], ITEMS[2] | first, *ITEMS[3:5], ITEMS[5] | last]
    output[-1]["generation_log_probs"] = [-2]
    assert read(FORMATS["NeMo Gym"] | {"response": {"output": output}}, None) == [
        ("prompt", [1, 2]),
        ("generated", {"token_ids": [3], "logprobs": [-1]}),
        ("observation", [4]),
        ("generated", {"token_ids": [5], "logprobs": [-2]}),
    ]


@pytest.mark.parametrize(
    "record",
    [
        *(
            [ASK, say("assistant", "Demo.", **mark), ASK, REPLY]
            for mark in ({"weight": 0}, {"is_copied_context": True}, {"is_demo": True})
        ),
        [ASK, say("assistant", "Demo.", weight=0), ASK, ITEMS[0] | {"content": None}, REPLY],
        {"input": [ASK, say("assistant", "Demo."), ASK], "output": ITEMS[-1:]},
    ],
)
def test_what_the_policy_did_not_sample_takes_no_credit(texts, record):
    assert texts(record) == ["Three.<|im_end|>"]
    assert "Demo." in texts(record, ["prompt"])[0]


def test_one_call_to_the_responses_api_is_one_turn(texts):
    (turn,) = texts({"input": "Sum?", "output": [ITEMS[0], ITEMS[-1], ITEMS[0], ITEMS[1]]})
    assert "Three." in turn
    assert '{"a": 1}' in turn


def test_logged_ids_get_the_same_checks_as_text(read):
    turn = REPLY | {"prompt_token_ids": [1], "completion_token_ids": [2]}
    for other, error in [(say("tool", "", reward=5), "not on a turn"), (say("llm", ""), "'llm'")]:
        with pytest.raises(ValueError, match=error):
            read([ASK, turn, other, turn], None)


def test_a_cut_turn_has_no_stop_token(read, texts):
    cut = say("assistant", "Thr", finish_reason="length")
    assert texts([ASK, cut, ASK, cut]) == ["Thr", "Thr"]
    assert [role for role, _ in read([ASK, cut, ASK, cut])][1::2] == ["generated", "unfinished"]
    broken = {"function": {"name": "add", "arguments": '{"a": '}}
    assert texts([ASK, cut | {"content": "", "tool_calls": [broken]}]) == ['<call>add {"a":']


def test_a_turn_s_reward_lands_on_its_last_token(read):
    batch = tb.collate([read([ASK, REPLY | {"reward": 2}, ASK, REPLY])])
    assert batch["rewards"].sum() == 2
    assert batch["rewards"][0, np.flatnonzero(batch["turn_ends"])].tolist() == [2, 0]


@pytest.mark.parametrize(
    "thought",
    [
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}], "reasoning_content": "Hm."},
        {
            "content": [
                {"type": "reasoning_text", "text": "Hm."},
                {"type": "text", "text": "Three."},
            ]
        },
    ],
)
def test_reasoning_stays_apart_from_the_answer(read, thought):
    assert read([ASK, REPLY | thought]) == read([ASK, REPLY | {"reasoning_content": "Hm."}])


def test_metadata_loads(read):
    extra = {"id": "m1", "createdAt": "1 May 2026", "usage": {"total_tokens": 3}, "audio": None}
    extra |= {"model": "a big model", "metadata": {"trace": "it took two tries"}, "split": "dev"}
    extra |= {"text": "Beside content, a sentence is metadata too."}
    assert read([ASK | extra, REPLY | extra]) == read([ASK, REPLY])


@pytest.mark.parametrize(
    ("message", "named"),
    [
        *(({"role": "assistant", key: "Three."}, key) for key in ("text", "value", "saying")),
        ({"role": "assistant", "message": {"content": "Three."}}, "message"),
        ({"role": "assistant", "parts": [{"text": "Three."}]}, "parts"),
        (say("assistant", None, audio={"id": "a", "transcript": "Three."}), "audio"),
        (REPLY | {"toolCalls": CALLS}, "toolCalls"),
        (REPLY | {"toolUses": [{"id": 1}]}, "toolUses"),
        (say("assistant", "", reasoning_content="Hm.", text="Three."), "text"),
        ({"role": "tool", "output": {"count": 3}}, "output"),
        ({"role": "tool", "result": 42}, "result"),
        (say("tool", "", error="failed"), "error"),
        *((say(role, "x"), role) for role in ("function_call", "tool_call", "llm", "policy")),
    ],
)
def test_text_that_is_not_read_is_refused_by_name(read, message, named):
    with pytest.raises(ValueError, match=f"Message 3 .*'{named}"):
        read([ASK, REPLY, ASK, message])


def test_ignored_keys_are_metadata(read):
    messages = [ASK, REPLY | {"citations": [{"url": "x"}]}, say("user", "", sent="noon")]
    record = {"messages": messages, "response": "An answer."}
    with pytest.raises(ValueError, match="'response' is not read"):
        read(record)
    keys = ["citations", "sent", "response"]
    assert read(record, ignore_keys=keys) == read([ASK, REPLY, say("user", "")])


def test_tools_that_the_template_ignores_are_refused(read):
    source = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    with pytest.raises(ValueError, match=r"leaves the tools \['add'\] out"):
        read({"messages": [ASK, REPLY], "tools": TOOLS}, byte_tokenizer(source))
