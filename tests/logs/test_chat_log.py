"""Logs from files, and the notebooks' sample."""

import gzip
import json
import zipfile

import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers.chat import say
from tests.helpers.support import ROOT

DATA = ROOT / "notebooks" / "data"
LINE = {"messages": [say("user", "東京\u2028?"), say("assistant", "✅")], "reward": 0.5}


def test_the_sample_keeps_every_text_call_and_thought(tokenizer):
    logged = [json.loads(x) for x in (DATA / "sample_log.jsonl").read_bytes().splitlines()]
    episodes, outcomes = tb.read_chat_log(DATA / "sample_log.jsonl", tokenizer)
    assert outcomes.tolist() == [x["reward"] for x in logged]
    assert set(outcomes) == {0, 1}
    for spans, line in zip(episodes, logged, strict=True):
        want = []
        for m in (m for m in line["messages"] if m["role"] == "assistant"):
            why = f"<think>{m['reasoning_content']}</think>\n" if "reasoning_content" in m else ""
            calls = [
                "<call>{name} {arguments}</call>".format(**x["function"])
                for x in m.get("tool_calls", [])
            ]
            want.append(why + "\n".join(filter(None, [m["content"], *calls])) + "<|im_end|>")
        assert [tokenizer.decode(ids) for role, ids in spans if role == "generated"] == want
    assert (tb.collate(episodes, chains=True)["part_count"] > 1).any()


def test_a_file_from_windows(tokenizer, tmp_path):
    lines = [LINE, LINE | {"reward": True, "tools": [{"name": "add"}]}]
    text = "\r\n\r\n".join(json.dumps(x, ensure_ascii=False) for x in lines)
    (path := tmp_path / "log.jsonl").write_bytes(text.encode("utf-8-sig"))
    (first, second), outcomes = tb.read_chat_log(path, tokenizer)
    assert outcomes.tolist() == [0.5, 1]
    assert first == tb.chat_spans(LINE["messages"], tokenizer)
    assert '[{"name": "add"}]' in tokenizer.decode(second[0][1])


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (b'{"messages": [', "Not JSON"),
        (b'{"messages": "caf\xe9"}', "Not UTF-8"),
        ([LINE], "Got a list"),
        (
            {"a": {"b": LINE["messages"]}},
            r"Got the keys \['a'\].* one of \['a.b'\] as messages_key",
        ),
        (LINE | {"reward": "1,5"}, "reward is '1,5'"),
        (LINE | {"reward": float("nan")}, "reward is nan"),
        (LINE | {"messages": "hi"}, "messages is 'hi'"),
        (LINE | {"messages": [say("gpt", "")]}, "Message 0 has the role 'gpt'"),
    ],
)
def test_a_bad_line_is_named(tokenizer, tmp_path, line, error):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    (path := tmp_path / "log.jsonl").write_bytes(json.dumps(LINE).encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=f"log.jsonl, line 3: {error}"):
        tb.read_chat_log(path, tokenizer)


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (json.dumps([LINE, LINE], indent=2).encode(), 2),
        (json.dumps(LINE, indent=2).encode(), 1),
        (json.dumps(LINE["messages"]).encode(), 1),
        ("\n".join(map(json.dumps, LINE["messages"])).encode(), 1),
        ("\r".join([json.dumps(LINE["messages"])] * 3).encode(), 3),
        (gzip.compress(json.dumps(LINE).encode()), 1),
        (json.dumps(LINE, ensure_ascii=False).encode("utf-16"), 1),
    ],
    ids=["array", "one", "bare", "a message a line", "lists", "gzip", "UTF-16"],
)
def test_each_kind_of_file(tokenizer, tmp_path, data, count):
    (path := tmp_path / "log").write_bytes(data)
    want = tb.chat_spans(LINE["messages"], tokenizer)
    assert tb.read_chat_log(path, tokenizer).episodes == [want] * count


def test_other_keys_and_a_missing_reward(tokenizer, tmp_path):
    records = [{"run": {"history": LINE["messages"]}, "info": {"score": x}} for x in (2, None)]
    (path := tmp_path / "log.json").write_text(json.dumps(records))
    _, outcomes = tb.read_chat_log(
        path, tokenizer, messages_key="run.history", reward_key="info.score"
    )
    np.testing.assert_array_equal(outcomes, [2, np.nan])
    with pytest.raises(ValueError, match=r"no 'score'. Pass one of \['info.score'\]"):
        tb.read_chat_log(path, tokenizer, messages_key="run.history", reward_key="score")


def test_skipping_warns_once_with_each_cause(tokenizer, tmp_path):
    lines = [LINE, LINE | {"messages": [say("llm", "x")]}, LINE | {"reward": 2}]
    first, second, third = map(json.dumps, lines)
    (path := tmp_path / "log.jsonl").write_text("\n".join([first[:30], first, second, third]))
    with pytest.warns(UserWarning, match="(?s)2 of 4 .*line 1: Not JSON.*line 3: .*'llm'") as seen:
        assert tb.read_chat_log(path, tokenizer, on_error="skip").outcomes.tolist() == [0.5, 2]
    assert len(seen) == 1


def test_growth_from_rewritten_history_is_reported(tokenizer, tmp_path):
    turn = [say("user", "a" * 50), say("assistant", "b", reasoning_content="c")]
    (path := tmp_path / "log.json").write_text(json.dumps(turn * 12))
    with pytest.warns(UserWarning, match="grows from") as seen:
        (spans,), _ = tb.read_chat_log(path, tokenizer)
    assert f"to {sum(len(ids) for _, ids in spans):,} tokens" in str(seen[0].message)


def test_errors_name_the_real_cause(tokenizer, tmp_path):
    (path := tmp_path / "log.jsonl").write_text(json.dumps(LINE))
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as archive:
        archive.write(path)
    (tmp_path / "log.gz").write_bytes(gzip.compress(path.read_bytes())[:-9])
    (tmp_path / "empty").touch()
    for arguments, options, error in [
        ((tmp_path / "log.zip", tokenizer), {}, "is a zip file"),
        ((tmp_path / "log.gz", tokenizer), {}, "damaged gzip"),
        ((tmp_path / "empty", tokenizer), {}, "is empty"),
        ((path,), {}, "needs a tokenizer"),
        ((path, "Qwen/Qwen3-8B"), {}, "AutoTokenizer.from_pretrained"),
        ((path, tokenizer), {"chat_template": "chat.jinja"}, "looks like a path"),
        ((path, tokenizer), {"chat_template": DATA / "tool_calls.jinja"}, "looks like a path"),
        ((path, tokenizer), {"stop_token": "<end>"}, "the option 'stop_token'"),
        ((path, tokenizer), {"on_error": "ignore"}, "on_error"),
    ]:
        with pytest.raises(ValueError, match=error):
            tb.read_chat_log(*arguments, **options)
