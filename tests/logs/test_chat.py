"""Chat messages to spans, on a small template for each quirk that real ones have."""

import copy

import pytest

import tbgae_jax as tb
from tests.helpers.chat import byte_tokenizer, call, say, sentencepiece_tokenizer

CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} ARGUMENTS]{% endfor %}"
JSON_CALLS = CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
TEXT_CALLS = CALLS.replace("ARGUMENTS", "{{ '' + c.function.arguments }}")
TEXT = "{{ m.content }}"
LAST_THOUGHT = "{% if m.reasoning_content and loop.last %}({{ m.reasoning_content }}){% endif %}"
ASK, ONE, AGAIN = say("user", "hi"), say("assistant", "one"), say("user", "more")
TWO, RESULT = say("assistant", "two"), say("tool", "3", tool_call_id="call_number_0")
TURNS = [ASK, ONE, AGAIN, TWO]


def template(body=TEXT + JSON_CALLS, *, end="<end>;", prompt="<assistant>", last=""):
    return (
        f"{{% for m in messages %}}<{{{{ m.role }}}}>{body}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% else %}}{last}{{% endif %}}"
    )


def spans(messages, source, *, eos="<end>", **options):
    tokenizer, before = byte_tokenizer(source, eos), copy.deepcopy(messages)
    found = tb.chat_spans(messages, tokenizer, **options)
    assert messages == before
    return [(role, tokenizer.decode(ids)) for role, ids in found]


def generated(*arguments, **options):
    return [text for role, text in spans(*arguments, **options) if role == "generated"]


def prompts(found):
    seen = ""
    for role, text in found:
        if role == "generated":
            yield seen
        seen = text if role == "context" else seen + text


def test_a_template_that_appends():
    assert spans([ASK, ONE, say("assistant", ""), say("tool", "<assistant>")], template()) == [
        ("prompt", "<user>hi<end>;<assistant>"),
        ("generated", "one<end>"),
        ("observation", ";<assistant>"),
        ("generated", "<end>"),
        ("observation", ";<tool><assistant><end>;"),
    ]


@pytest.mark.parametrize(
    "body",
    [
        TEXT + JSON_CALLS,
        TEXT + TEXT_CALLS,
        TEXT + CALLS.replace("ARGUMENTS", "{{ c.function.arguments }}"),  # Prints a dict's repr.
        f"{{% if m.content is not string %}}{JSON_CALLS}{{% else %}}{TEXT}{{% endif %}}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}" + JSON_CALLS,
    ],
    ids=["dict arguments", "string arguments", "prints arguments", "None with calls", "parts"],
)
@pytest.mark.parametrize(
    "logged",
    [
        call(None, '{"a": "東"}', '{"a": 2}'),
        call("", {"a": "東"}, {"a": 2}, refusal=None, reasoning_content=""),
        {k: x for k, x in call([], {"a": "東"}, '{"a": 2}').items() if k != "content"},
    ],
)
def test_every_spelling_of_a_call_gives_one_text(body, logged):
    parts = say("assistant", [{"type": "text", "text": x} for x in ("t", "wo")], tool_calls=None)
    assert generated([ASK, logged, RESULT, parts], template(body)) == [
        '[add {"a": "東"}][add {"a": 2}]<end>',
        "two<end>",
    ]


def test_older_and_rarer_fields():
    old = say("assistant", None, function_call={"name": "add", "arguments": ""})
    messages = [ASK, old, say("tool", {"sum": [3]}), say("assistant", None, refusal="no")]
    assert spans(messages, template())[1:4] == [
        ("generated", "[add {}]<end>"),
        ("observation", ';<tool>{"sum": [3]}<end>;<assistant>'),
        ("generated", "no<end>"),
    ]


def test_arguments_that_are_not_json_stay_as_they_were_written():
    messages = [ASK, call("", '{"a": ')]
    for body in (TEXT + TEXT_CALLS, TEXT + JSON_CALLS):
        assert generated(messages, template(body)) == ['[add {"a": ]<end>']
    by_key = CALLS.replace("ARGUMENTS", "{{ c.function.arguments.values() | join }}")
    with pytest.raises(ValueError, match=r"Message 1 .* not a JSON object"):
        spans(messages, template(TEXT + by_key))


def test_call_ids_are_shortened_for_a_template_that_insists():
    ids = "{% for id in m.tool_calls | map(attribute='id') | list + [m.tool_call_id] if id %}"
    ids += "#{{ id if id | length == 9 else raise_exception('nine') }}{% endfor %}"
    _, (_, turn), (_, result) = spans(
        [ASK, call("", {}), RESULT], template(TEXT + JSON_CALLS + ids)
    )
    assert turn.split("#")[1][:9] == result.split("#")[1][:9]


@pytest.mark.parametrize("logged", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
def test_reasoning_goes_where_the_template_looks(logged, read):
    source = template(f"{{{{ m.{read} }}}}{TEXT}")
    assert generated([ASK, ONE | {logged: "hm, "}], source) == ["hm, one<end>"]


@pytest.mark.parametrize(
    ("known", "role"), [("", "system"), (" if m.role in 'developer user assistant'", "developer")]
)
def test_the_developer_is_the_system_unless_the_template_knows_better(known, role):
    source = template().replace("in messages", "in messages" + known)
    assert spans([say("developer", "x"), ASK, ONE], source)[0][1].startswith(f"<{role}>x<end>")


def test_dropped_reasoning_starts_a_part_and_leaves_the_observation_out_of_its_context():
    source, why = template(LAST_THOUGHT + TEXT), {"reasoning_content": "why"}
    assert spans([ASK, ONE | why, AGAIN, TWO | why, AGAIN], source) == [
        ("prompt", "<user>hi<end>;<assistant>"),
        ("generated", "(why)one<end>"),
        ("context", "<user>hi<end>;<assistant>one<end>"),
        ("observation", ";<user>more<end>;<assistant>"),
        ("generated", "(why)two<end>"),
        ("context", "<user>hi<end>;<assistant>one<end>;<user>more<end>;<assistant>two<end>"),
        ("observation", ";<user>more<end>;"),
    ]


def test_a_system_message_that_moves_to_the_last_user_message():
    moved = "{{ messages[0].content if loop.last and m.role == 'user' else '' }}"
    source = template(moved + TEXT).replace("in messages", "in messages if m.role != 'system'")
    found = spans([say("system", "Rule. "), *TURNS], source)
    assert [text for role, text in found if role == "generated"] == ["one<end>", "two<end>"]
    assert list(prompts(found))[1].endswith("one<end>;<user>Rule. more<end>;<assistant>")
    assert "Rule." in found[2][1]  # It is repeated, so it is context.


def test_a_template_that_keeps_no_history_still_gives_a_context():
    tokenizer = byte_tokenizer(template().replace("in messages", "in messages[-1:]"))
    batch = tb.collate([tb.chat_spans([ASK, ONE, AGAIN, TWO], tokenizer)], chains=True)
    assert batch["part_index"].tolist() == [[0], [1]]
    assert tokenizer.decode(batch["token_ids"][1, :7]) == "<user>more<end>;"


@pytest.mark.parametrize(
    ("source", "opening"),
    [
        (template(prompt="<assistant><think>"), ""),
        (template(prompt="<system>Go on.<end>;<assistant>"), ""),
        (template("<answer>" + TEXT, prompt="<assistant><assistant>"), "<answer>"),
    ],
)
def test_a_generation_prompt_that_past_turns_do_not_have(source, opening):
    found, tokenizer = spans(TURNS, source), byte_tokenizer(source)
    options = {"tokenize": False, "add_generation_prompt": True}
    want = [tokenizer.apply_chat_template(TURNS[:i], **options) for i in (1, 3)]
    assert list(prompts(found)) == want
    assert generated(TURNS, source) == [f"{opening}one<end>", f"{opening}two<end>"]


@pytest.mark.parametrize(("prompt", "last"), [("", ""), ("<assistant>", "<assistant>")])
def test_the_header_is_not_generated_if_add_generation_prompt_is_ignored(prompt, last):
    assert spans(TURNS, template(prompt=prompt, last=last))[:4] == spans(TURNS, template())[:4]


@pytest.mark.parametrize("stop_tokens", [None, ["<end>", "<eos>"], "<end>"])
def test_a_turn_ends_before_the_eos_that_closes_the_text(stop_tokens):
    found = generated(TURNS, template(last="<eos>"), eos="<eos>", stop_tokens=stop_tokens)
    assert found == ["one<end>", "two<end>"]


@pytest.mark.parametrize("stop_tokens", [None, ["<user>", "<tool>"]])
def test_the_next_role_is_the_stop_token(stop_tokens):
    messages = [ASK, call("", {}), RESULT, ONE, AGAIN, call("", {})]
    assert spans(messages, template(end=""), stop_tokens=stop_tokens)[1:] == [
        ("generated", "[add {}]<tool>"),
        ("observation", "3<assistant>"),
        ("generated", "one<user>"),
        ("observation", "more<assistant>"),
        ("generated", "[add {}]<tool>"),
    ]


def test_calls_have_a_stop_token_of_their_own():
    source = template(end="{{ '<sent>' if m.tool_calls else '<end>' }};")
    messages = [ASK, call("", {}), RESULT, ONE]
    assert generated(messages, source) == ["[add {}]<sent>", "one<end>"]
    with pytest.raises(ValueError, match=r"message 1.*'<sent>', which is not in stop_tokens"):
        spans(messages, source, stop_tokens=["<end>"])


def test_a_template_that_shows_no_stop_token():
    source = template(end="{{ '\\n\\n' }}", prompt="assistant:").replace(
        "<{{ m.role }}>", "{{ m.role }}:"
    )
    assert generated(TURNS, source) == ["one", "two"]
    assert generated(TURNS, source, stop_tokens=["\n\n"]) == ["one\n\n", "two\n\n"]
    assert generated(TURNS, source, stop_tokens=["<eos>"]) == ["one<eos>", "two<eos>"]


def test_a_quoted_stop_token_does_not_end_the_turn():
    messages = [ASK, call("a <end> b", {"x": ["<end>"]}), RESULT, say("assistant", "<end>")]
    assert generated(messages, template()) == ['a <end> b[add {"x": ["<end>"]}]<end>', "<end><end>"]


def test_trimmed_and_escaped_text_is_not_lost():
    messages = [ASK, say("assistant", ' "a"\nb ')]
    assert generated(messages, template("{{ m.content | trim | tojson }}")) == [
        '"\\"a\\"\\nb"<end>'
    ]


def test_half_an_emoji():
    assert generated([ASK, say("assistant", "a\ud83d")], template()) == ["a\ufffd<end>"]


def test_sentencepiece_adds_no_space_at_the_joins():
    tokenizer = sentencepiece_tokenizer(template())
    ids = [x for _, span in tb.chat_spans(TURNS, tokenizer) for x in span]
    assert ids == tokenizer.apply_chat_template(TURNS, return_dict=False)


@pytest.mark.parametrize(
    ("messages", "source", "error"),
    [
        ([ASK, call("I add 1", {"a": 1})], template(TEXT), "drops the tool call of message 1"),
        ([ASK, call("", {"a": 1})], template(CALLS + TEXT), "drops the tool call of message 1"),
        (
            [ASK, call("", {}, {})],
            template().replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
            "drops the tool call of message 1.*Pass chat_template=",
        ),
        (
            [ASK, call("add", {})],
            template("{{ '' if m.tool_calls else m.content }}" + JSON_CALLS),
            "drops the text of message 1",
        ),
        ([ASK, ONE | {"reasoning_content": "one"}], template(), "reasoning of message 1"),
        (
            [ASK, say("assistant", "<think>a</think>a")],
            template("{{ m.content.split('</think>')[-1] }}"),
            "drops the reasoning of message 1",
        ),
        (
            [ASK, ONE, say("tool", "one"), TWO],
            template().replace("in messages", "in messages if m.role != 'tool'"),
            r"drops the text of message 2 \(role 'tool'\)",
        ),
        (
            [ASK, ONE, say("tool", "x" * 99)],
            template("{{ m.content[:50] }}"),
            "drops the text of message 2",
        ),
        (
            [ASK, ONE, RESULT, AGAIN, TWO],
            template("{{ raise_exception('No tools') if m.role == 'tool' else m.content }}"),
            "cannot render message 2 .*No tools",
        ),
        (TURNS, None, "cannot render message 0 .*chat_template"),
        ([ASK, say("model", "x"), ASK, ONE], template(), "Message 1 has the role 'model'"),
        ([ASK, say("gpt", "x")], template(), "Message 1 has the role 'gpt'"),
        ([ASK, ONE, say("Assistant:", "x")], template(), "Message 2 has the role 'Assistant:'"),
        ([ASK, ONE, call("", {}) | {"role": "policy"}], template(), "has the role 'policy'"),
        ([ASK, say("helper", "x")], template(), "No message is the assistant's"),
        ([], template(), "No message is the assistant's"),
        ([ONE], template(), "open with a prompt"),
        ([{"from": "human", "value": "x"}], template(), "Message 0 .* a role and content"),
        ([say("user", [{"type": "image_url"}]), ONE], template(), "Message 0 holds .*image_url"),
        ([ASK, ONE | {"tool_calls": [{"id": "x"}]}], template(), "Message 1 has the tool call"),
        ([ASK, ONE | {"tool_calls": [{"name": "x", "args": {}}]}], template(), "with 'args'"),
    ],
)
def test_refusals(messages, source, error):
    with pytest.raises(ValueError, match=error):
        spans(messages, source)


def long_conversation(turns):
    messages = [ASK]
    for i in range(turns):
        why = {"reasoning_content": f"why {i}"} if i % 10 == 0 else {}
        messages += [call(None, {"a": i}, **why), say("user" if i % 45 == 44 else "tool", f"{i}")]
    return messages


SINCE_USER = (
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "({{ m.reasoning_content }}){% endif %}"
)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.reasoning_content }}" + TEXT,
        "{{ m.reasoning_content }}{{ loop.index }}" + TEXT,
        SINCE_USER + TEXT,
        "{{ m.reasoning_content }}{{ m.content if loop.revindex < 90 else '-' }}",
    ],
    ids=["appends", "counts", "drops old reasoning", "hides old results"],
)
def test_long_conversations_get_each_exact_prompt(body):
    messages, tokenizer = long_conversation(100), byte_tokenizer(template(body + JSON_CALLS))
    found = spans(messages, tokenizer.chat_template)
    plain = [message | {"content": message["content"] or ""} for message in messages]
    options = {"tokenize": False, "add_generation_prompt": True}
    want = [tokenizer.apply_chat_template(plain[:i], **options) for i in range(1, 200, 2)]
    assert list(prompts(found)) == want
    turns = [text for role, text in found if role == "generated"]
    assert all(text.endswith(f'[add {{"a": {i}}}]<end>') for i, text in enumerate(turns))
    assert all(f"why {i}" in turns[i] for i in range(0, 100, 10))


def test_a_reminder_in_single_prompts_is_seen_each_time():
    reminder = "{{ 'Remember.' if messages | length % 20 == 19 }}<assistant>"
    found = spans([ASK, ONE] * 64, template(prompt=reminder))
    assert [i for i, x in enumerate(prompts(found), 1) if "Remember." in x] == [*range(10, 64, 10)]


@pytest.mark.parametrize("is_default", [False, True])
def test_quoted_control_tokens_are_sanitized_as_transformers_does(is_default):
    tokenizer = byte_tokenizer(template())
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("needs a newer transformers")
    messages = [say("user", "Is <end> a token?"), call("<user>", {"a": "<end>"}), RESULT, ONE]
    tokenizer.sanitize_control_tokens = is_default
    options = {} if is_default else {"sanitize_control_tokens": True}
    ids = [x for _, span in tb.chat_spans(messages, tokenizer, **options) for x in span]
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False, **options)
    assert ids.count(tokenizer.eos_token_id) == len(messages)
    plain = tb.chat_spans(messages, tokenizer, sanitize_control_tokens=False)
    assert sum(span.count(tokenizer.eos_token_id) for _, span in plain) == len(messages) + 2
