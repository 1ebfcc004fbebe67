"""Which lines of a log form an episode, and what the model saw and sampled in it."""

import json

import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers.chat import byte_tokenizer, say

ASK, ONE, TWO = say("user", "q"), say("assistant", "one"), say("assistant", "two")
TOKENIZER = byte_tokenizer(
    "{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


@pytest.fixture
def read(tmp_path):
    def read_lines(*lines, **options):
        (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return tb.read_chat_log(path, TOKENIZER, **options)

    return read_lines


def decode_turns(log):
    """For each episode, each turn's text with its prompt, as `prompt | turn`."""
    episodes = []
    for spans in log.episodes:
        episodes.append([])
        seen = ""
        for role, ids in spans:
            text = TOKENIZER.decode(ids, skip_special_tokens=True)
            if role in ("generated", "unfinished"):
                episodes[-1].append(f"{seen} | {text}" + "…" * (role == "unfinished"))
            seen = text if role == "context" else seen + text
    return episodes


def make_request(prompt, completion, **rest):
    return {"prompt_token_ids": prompt, "completion_token_ids": completion, **rest}


def test_lines_of_requests_or_messages_are_grouped_by_their_ids(read):
    first, second = make_request([1], [2], episode_id=0), make_request([1], [3], episode_id=1)
    last = make_request([1, 2, 4], [5], episode_id=0, outcome=0.5)
    episodes, outcomes = read(first, second, last)
    assert episodes == [tb.request_spans([first, last]), tb.request_spans([second])]
    np.testing.assert_array_equal(outcomes, [0.5, np.nan])
    lines = [x | {"session_id": i} for x, i in zip([ASK, ASK, TWO, ONE], "abba", strict=True)]
    assert decode_turns(read(*lines)) == decode_turns(read(lines)) == [["q | one"], ["q | two"]]
    with pytest.raises(ValueError, match=r"line 2: it has none of \['episode_id'"):
        read(first, make_request([1, 2], [3]))


def test_snapshots_of_one_rollout_raise_or_are_skipped(read):
    lines = [{"messages": [ASK, ONE] * count, "reward": count} for count in (1, 3, 2)]
    with pytest.raises(ValueError, match="line 1: It is an earlier snapshot of line 3"):
        read(*lines)
    with pytest.warns(UserWarning, match="left out 2 of 3"):
        assert read(*lines, on_error="skip").outcomes.tolist() == [3]
    assert len(read(*(x | {"episode_id": i} for i, x in enumerate(lines))).episodes) == 3
    assert len(read(lines[1], lines[1]).episodes) == 2


def test_a_reward_under_another_key_is_named(read):
    with pytest.warns(UserWarning, match=r"no 'reward'.*\['score'\]"):
        read({"messages": [ASK, ONE], "score": 1, "id": 7})


def test_servers_token_ids_and_per_token_arrays_are_read(read):
    choice = {"message": ONE, "prompt_token_ids": [1], "response_token_ids": [2, 3]}
    choice["logprobs"] = {"token_logprobs": [-1, -2]}
    expected = [("prompt", [1]), ("generated", {"token_ids": [2, 3], "logprobs": [-1, -2]})]
    assert read({"messages": [ASK], "response": {"choices": [choice]}}).episodes == [expected]
    turn = ONE | choice | {"rewards": [0.5, 1], "log_probs": [-3, -4]}
    for record in ([ASK, turn], {"requests": [{k: x for k, x in turn.items() if k != "role"}]}):
        batch = tb.collate(read(record).episodes)
        assert [batch[x][0, 1:3].tolist() for x in ("logprobs", "rewards", "log_probs")] == [
            [-1, -2],
            [0.5, 1],
            [-3, -4],
        ]


def test_a_conversation_orders_its_turns_and_unlogged_log_probs_are_nan(read):
    turns = [ONE | make_request([1], [2], logprobs=[-1]), TWO | make_request([1], [3])]
    batch = tb.collate(read([ASK, turns[0], ASK, turns[1]]).episodes, chains=True)
    np.testing.assert_array_equal(batch["logprobs"][batch["action_mask"]], [-1, np.nan])


def test_responses(read):
    items = [ONE | {"phase": "commentary"}, TWO | {"phase": "final_answer"}]
    items.insert(0, {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]})
    assert decode_turns(read({"input": "q", "output": items})) == [["q | one", "qone | two"]]
    assert decode_turns(read({"input": "q", "output": [ONE], "status": "cancelled"})) == [
        ["q | one…"]
    ]
    with pytest.raises(ValueError, match="previous_response_id"):
        read({"input": "q", "output": [ONE], "previous_response_id": "r1"})


def make_trajectory(*texts, **rest):
    steps = [{"source": ["user", "agent"][i % 2], "message": x} for i, x in enumerate(texts)]
    return {"steps": steps, **rest}


def test_atif_continuations_sub_agents_and_compaction(read, tmp_path):
    continuation = make_trajectory("short", "copied", "r", "two")
    continuation["steps"][1]["is_copied_context"] = True
    (tmp_path / "next.json").write_text(json.dumps(continuation, indent=1))
    first = make_trajectory("q", "one", reward=1, subagent_trajectories=[make_trajectory("s", "t")])
    log = read(first | {"continued_trajectory_ref": "next.json"})
    assert decode_turns(log) == [["q | one", "shortcopiedr | two"], ["s | t"]]
    assert log.outcomes.tolist() == [1, 1]
    for name in ("missing.json", "log.jsonl", __file__):
        with pytest.raises(ValueError, match="continued_trajectory_ref is"):
            read(first | {"continued_trajectory_ref": name})

    compacted = make_trajectory("q", "one", "Compacted.", "two")
    compacted["steps"][2] |= {
        "source": "system",
        "extra": {"context_management": {"boundary": "replace"}},
    }
    compacted["steps"][2]["observation"] = {"results": [{"content": "summary"}]}
    assert decode_turns(read(compacted)) == [["q | one", "summary | two"]]

    paraphrased = make_trajectory("q", "Analysis", agent={"name": "terminus-2"})
    paraphrased["steps"][1]["tool_calls"] = [{"function_name": "bash", "arguments": {}}]
    with pytest.raises(ValueError, match=r"Step 1 is a paraphrase.*raw_content"):
        read(paraphrased)


def test_inspect_inputs_errors_stop_reasons_and_grades(read):
    error = say("tool", "", error={"type": "timeout", "message": "late"})
    sample = {
        "epoch": 1,
        "target": "",
        "messages": [ASK, ONE | {"source": "input"}, error, TWO | {"id": "m"}],
    }
    sample["output"] = {"choices": [{"message": {"id": "m"}, "stop_reason": "max_tokens"}]}
    samples = [sample | {"scores": {"a": {"value": x}}} for x in ("C", "I", "P", 3)]
    log = read({"eval": {}, "samples": samples})
    assert decode_turns(log) == [["qoneError: late | two…"]] * 4
    assert log.outcomes.tolist() == [1, 0, 0.5, 3]
    two_scores = {"eval": {}, "samples": [sample | {"scores": dict.fromkeys("ab", {"value": "C"})}]}  # noqa: RUF024
    assert read(two_scores, reward_key="scores.b.value").outcomes.tolist() == [1]
    with pytest.warns(UserWarning, match="scores.a.value"):
        read(two_scores)
    with pytest.raises(ValueError, match="sample 1: The sample was compacted"):
        read({"eval": {}, "samples": [sample | {"events": [{"event": "compaction"}]}]})


def make_event(uuid, parent, role, content, message_id=None, **rest):
    message = {"role": role, "content": content, "id": message_id}
    return {
        "type": role,
        "sessionId": "s",
        "uuid": uuid,
        "parentUuid": parent,
        "message": message,
    } | rest


def test_claude_code_turns_sub_agents_compaction_and_branches(read):
    call = [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]
    result = [{"type": "tool_result", "tool_use_id": "c", "content": "r"}]
    events = [
        {"type": "summary", "summary": "A title", "leafUuid": "x"},
        make_event("1", None, "user", "q"),
        make_event("2", "1", "assistant", "one", "m1"),
        make_event("3", "2", "assistant", call, "m1"),
        make_event("a", None, "user", "s", isSidechain=True),
        make_event("b", "a", "assistant", "t", "m2", isSidechain=True),
        make_event("4", "3", "user", result),
        make_event("5", "4", "assistant", call, "m1"),
        make_event("6", "5", "user", result),
        make_event("7", "6", "assistant", "lost", "m3"),
        make_event("8", "6", "user", "again"),
        make_event("9", "8", "assistant", "two", "m4"),
        make_event("10", None, "system", None, subtype="compact_boundary", logicalParentUuid="9"),
        make_event("11", "10", "user", "summary"),
        make_event("12", "11", "assistant", "three", "m5"),
        make_event("1", None, "user", "new", sessionId="other"),
        make_event("2", "1", "assistant", "four", "m6", sessionId="other"),
    ]
    history = "qone[f {}][f {}]rr"
    assert decode_turns(read(*events)) == [
        ["q | one[f {}][f {}]", f"{history}again | two", "summary | three"],
        ["s | t"],
        [f"{history} | lost"],
        ["new | four"],
    ]
    with pytest.raises(ValueError, match="continues 1, which is not before it"):
        read(*events[2:4])


def test_the_error_for_another_format_shows_a_conversion_that_works(read, tmp_path, monkeypatch):
    record = {
        "turns": [{"speaker": x["role"], "text": x["content"]} for x in (ASK, ONE)],
        "score": 1,
    }
    with pytest.raises(ValueError, match="convert each record") as error:
        read(record)
    monkeypatch.chdir(tmp_path)
    exec("if True:\n" + str(error.value).split("\n", 1)[1], {"json": json, "records": [record]})
    assert decode_turns(tb.read_chat_log("converted.jsonl", TOKENIZER)) == [["q | one"]]
