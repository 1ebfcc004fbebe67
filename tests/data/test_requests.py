"""Requests to an inference server, against the same episodes laid out by hand."""

import itertools

import numpy as np
import pytest

import tbgae_jax as tb
from notebooks.sample import sample_tokenizer
from tests.helpers.chat import say
from tests.helpers.support import CLOCKS, assert_close


def request(prompt, completion, **rest):
    return {"prompt_token_ids": prompt, "completion_token_ids": completion, **rest}


def advantages(episode, clock="all_token", lambda_=0.5, **options):
    batch = tb.collate(
        [episode], per_episode={"outcome": [1.0]}, chains=True, length=256, **options
    )
    layout, values = tb.Layout.from_batch(batch), np.zeros(batch["action_mask"].shape)
    found = tb.gae(
        values, layout, clock=clock, gamma=1.0, lambda_=lambda_, outcome=batch["outcome"]
    )
    return np.asarray(found.advantages)[batch["action_mask"]]


def test_retokenized_history_is_counted_once():
    requests = [([1, 2], [3, 4]), ([1, 2, 3, 4, 5], [6]), ([1, 2, 34, 5, 6, 7], [8])]
    episode = tb.request_spans(itertools.starmap(request, requests))
    assert_close(advantages(episode), [1 / 32, 1 / 16, 1 / 4, 1])


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["dropped reasoning", "retokenized joins"])
def test_a_real_tokenizer_against_one_row_by_hand(cause):
    tokenizer = sample_tokenizer()

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    messages = [say("user", "Where is my order?")]
    requests, by_hand = [], []
    for text in ("Let me check the order.", "It ships today.", "You are welcome."):
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        if cause == "dropped reasoning":
            sampled = encode(f"<think>Look it up.</think>\n{text}<|im_end|>")
        else:  # A sampler may spell a word with other tokens than the tokenizer would.
            sampled = [x for letter in text[:-1] for x in encode(letter)] + encode(".<|im_end|>")
        new = encode("\n<|im_start|>user\nThanks.<|im_end|>\n<|im_start|>assistant\n")
        by_hand += [("observation", new if requests else prompt), ("generated", sampled)]
        requests.append(request(prompt, sampled))
        messages += [say("assistant", text), say("user", "Thanks.")]

    episode = tb.request_spans(requests)
    assert [x for x in episode if x[0] != "context"][1:] == by_hand[1:]
    rows = tb.collate([episode], chains=True)["token_ids"]
    for row, x in zip(rows, requests, strict=True):  # The model sees what the server saw.
        seen = x["prompt_token_ids"] + x["completion_token_ids"]
        assert row[: len(seen)].tolist() == seen
    for clock in CLOCKS:
        assert_close(advantages(episode, clock, 0.98), advantages(by_hand, clock, 0.98))


def test_where_history_ends_against_a_plain_search():
    rng = np.random.default_rng(0)
    for _ in range(500):
        sizes = rng.integers(1, 7, 3) * rng.choice([1, 12])
        first, sampled, second = (rng.choice([1, 129, 2**28 + 1], n).tolist() for n in sizes)
        seen = first + sampled
        shared = max(n for n in range(len(second) + 1) if second[:n] == seen[:n])
        if shared == len(seen) or first == second:
            continue
        ends = (
            end
            for size in range(len(seen), 0, -1)
            for end in range(max(shared, size), len(second) + 1)
            if second[end - size : end] == seen[-size:]
        )
        spans = tb.request_spans([request(first, sampled), request(second, [7])])
        assert spans[2] == ("context", second[: next(ends, shared)])


@pytest.mark.parametrize(
    ("following", "turn_ends"),
    [
        ([request([1, 2], [3])], [0, 0, 1]),
        ([request([1, 2, 9], [3])], [0, 1, 0, 1]),
        ([request([1, 2], [], finish_reason="abort"), request([1, 2], [3])], [0, 0, 1]),
        ([], [0, 0]),
    ],
    ids=["continued", "an observation follows", "aborted at once", "last"],
)
@pytest.mark.parametrize("reason", ["length", "max_tokens", {"type": "length"}])
def test_cut_turns(following, turn_ends, reason):
    episode = tb.request_spans([request([1], [2], finish_reason=reason), *following])
    assert tb.collate([episode])["turn_ends"][0, : len(turn_ends)].tolist() == turn_ends


def test_logprobs_and_rewards_reach_the_batch():
    requests = [
        request([1], [2], logprobs=[-1.0], reward=0.5, finish_reason="length"),
        request([1, 2], [3], logprobs=[-2.0], reward=1),
        request(np.array([1, 2, 3, 4]), np.array([5, 6]), logprobs=np.array([-3, -4])),
    ]
    batch = tb.collate([tb.request_spans(requests)], length=6)
    assert batch["logprobs"].tolist() == [[0, -1, -2, 0, -3, -4]]
    assert batch["rewards"].tolist() == [[0, 0, 1.5, 0, 0, 0]]


@pytest.mark.parametrize("labels", [False, True])
def test_a_prompt_that_shares_nothing_is_all_new(labels):
    episode = tb.request_spans([request([1], [2]), request([5, 6], [7])])
    assert_close(advantages(episode, labels=labels), [1 / 8, 1])


def test_a_sliding_window_in_which_an_action_repeats():
    spans = tb.request_spans([([1, 5, 2, 6], [2]), ([1, 2, 6, 2, 7], [3])])
    assert spans[2:4] == [("context", [1, 2, 6, 2]), ("observation", [7])]


@pytest.mark.parametrize("prompt", [[1, 23], [123], [1, 3, 23]])
@pytest.mark.parametrize(("continues_turn", "turn_count"), [(True, 1), (False, 2)])
def test_a_truncated_turn_that_is_tokenized_again(prompt, continues_turn, turn_count):
    first = request([1], [2, 3], finish_reason="abort")
    with pytest.raises(ValueError, match=r"continues_turn=True.*continues_turn=False"):
        tb.request_spans([first, request(prompt, [4])])
    spans = tb.request_spans([first, request(prompt, [4], continues_turn=continues_turn)])
    assert tb.collate([spans], chains=True)["turn_ends"].sum() == turn_count
    assert (("context", prompt) in spans) == continues_turn


@pytest.mark.parametrize(
    ("requests", "error"),
    [
        ([], "is empty"),
        ([{"prompt_token_ids": [1], "ids": [2]}], "no completion_token_ids.*'ids'"),
        (
            [request([1], [2], log_probs=[0.0, 0.0], finish_reasn="length")],
            "no finish_reason.*reasn",
        ),
        ([request([1], [2], logprobs=[0.0, 0.0])], "one for each of its 1 sampled"),
        ([request([1], [2], logprobs=[0.0]), request([1, 2], [3])], "differ in having logprobs"),
        ([request([[1]], [2])], "expected a flat list"),
        ([request([1], [2], reward="1")], "reward is '1'"),
        ([request([1], [], reward=1)], "no token was sampled"),
    ],
)
def test_refusals(requests, error):
    with pytest.raises(ValueError, match=error):
        tb.request_spans(requests)
