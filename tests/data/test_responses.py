"""A request's keys, and the responses of vLLM and SGLang."""

import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers.trees import build_request as request
from tests.helpers.trees import collate_requests

PROMPT, IDS, LOGPROBS = [1, 2], [3, 4], [-0.5, -0.25]
CHAT = {"content": [{"token": "x", "logprob": x, "top_logprobs": []} for x in LOGPROBS]}
COMPLETION = {"tokens": ["x", "y"], "token_logprobs": LOGPROBS, "text_offset": [0, 1]}
NATIVE = {"output_token_logprobs": [[-0.5, 3, None], [-0.25, 4, None]]}
NATIVE |= {"finish_reason": {"type": "length", "length": 2}}
BY_ID = [{9: {"logprob": -0.1}, 3: {"logprob": -0.5}}, {"4": {"logprob": -0.25}}]


def build_response(**choice):
    return {
        "choices": [{"index": 0, "finish_reason": "length", **choice}],
        "usage": {"total_tokens": 4},
    }


RESPONSES = {
    "vLLM chat": build_response(token_ids=IDS, logprobs=CHAT) | {"prompt_token_ids": PROMPT},
    "completions": build_response(token_ids=IDS, prompt_token_ids=PROMPT, logprobs=COMPLETION),
    "vLLM offline": {
        "prompt_token_ids": PROMPT,
        "prompt_logprobs": [None, BY_ID[0]],
        "outputs": [{"token_ids": IDS, "logprobs": BY_ID, "finish_reason": "length"}],
    },
    "SGLang chat": build_response(response_token_ids=IDS, prompt_token_ids=PROMPT, logprobs=CHAT),
    "SGLang extension": build_response(logprobs=CHAT)
    | {"sglext": {"input_ids": PROMPT, "output_ids": [IDS]}},
    "SGLang native": {
        "text": "xy",
        "prompt_token_ids": PROMPT,
        "output_ids": IDS,
        "meta_info": NATIVE,
    },
    "SGLang triples": {"text": "xy", "prompt_token_ids": PROMPT, "meta_info": NATIVE},
}


@pytest.mark.parametrize("name", RESPONSES)
def test_server_responses(name):
    arrays = {"token_ids": IDS, "logprobs": LOGPROBS, "rewards": 2.0}
    spans = tb.request_spans([RESPONSES[name] | {"reward": 2}])
    assert spans == [("prompt", PROMPT), ("unfinished", arrays)]


@pytest.mark.parametrize(
    ("keys", "role"),
    [
        *(({"finish_reason": x}, "unfinished") for x in ("aborted", "MAX_TOKENS", "repetition")),
        *(({"finish_reason": x}, "generated") for x in ("STOP", "tool_calls", None)),
        ({"stop_reason": "length"}, "unfinished"),
        ({"stop_reason": 2}, "generated"),
        ({"finish_reason": "stop", "stop_reason": "length"}, "generated"),
        ({"finish_reason": "stop", "stop_reason": "</answer>"}, "generated"),
    ],
)
def test_finish_reasons(keys, role):
    assert tb.request_spans([request([1], [2], **keys)])[1][0] == role


def test_arrays_and_extra_keys_reach_the_batch():
    requests = [
        request(
            [1], [2, 3], loss_mask=[1, 0], values=[0.5, 0.25], version=7, rewards=[1, 2], reward=4
        ),
        request([1, 2, 3, 4], [5], weight=0, reward=8),
        request([1, 2, 3, 4, 5], [6], loss_mask=[1], values=np.ones(1), version=8, tags=["a"]),
    ]
    batch = collate_requests(requests, extra_keys=["version"], length=6)
    expected = {
        "action_mask": [1, 1, 0, 0, 1, 0],
        "loss_mask": [1, 0, 0, 0, 1, 0],
        "values": [0.5, 0.25, np.nan, np.nan, 1, np.nan],
        "version": [7, 7, 0, 0, 8, 0],
        "rewards": [1, 14, 0, 0, 0, 0],
    }
    np.testing.assert_equal({name: batch[name][0].tolist() for name in expected}, expected)


def test_a_list_that_is_not_per_token_is_metadata():
    assert tb.request_spans([request([1], [2, 3], stop_token_ids=[9])])[1] == ("generated", [2, 3])


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([request([1], [2], finish_reason="tired")], "unknown finish_reason 'tired'"),
        ([request([1], [2], stop_reason="</answer>")], "unknown stop_reason"),
        ([request([1], [2], finish_reason=1)], "unknown finish_reason 1"),
        ([request([1], [2], weight=0.5)], "weight is 0.5"),
        ([request([1], [2], rewards=1.0)], "no reward, and rewards is not read"),
        (
            [request([1], [2], x=[0]), request([1, 2], [3], x=[0, 0])],
            "2 entries in x for 1 sampled",
        ),
        ([request([1], [2], x=[0]), request([1, 2], [3])], "differ in having x"),
        ([{"prompt_token_ids": [1], "choices": [{"token_ids": [2]}] * 2}], "2 choices"),
        ([build_response(message={"content": "x"})], "no prompt_token_ids.*return_token_ids"),
    ],
)
def test_invalid_requests(requests, message):
    with pytest.raises(ValueError, match=message):
        tb.request_spans(requests)


def test_a_missing_extra_key():
    with pytest.raises(ValueError, match="Request 0's version, which is in extra_keys, is None"):
        tb.request_spans([([1], [2])], extra_keys=["version"])
