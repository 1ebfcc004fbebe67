"""A transcript's spans, from its token ids or from its text."""

import itertools
import json
from collections.abc import Callable, Collection

import numpy as np

from tbgae_jax._src.data.history import count_shared_prefix
from tbgae_jax._src.data.requests import Spans, request_spans
from tbgae_jax._src.data.responses import flatten_response, has_token_ids
from tbgae_jax._src.data.tree import OnRepeatedPrompt
from tbgae_jax._src.logs.chat import tokenize_messages
from tbgae_jax._src.logs.formats.common import Transcript, omit_keys
from tbgae_jax._src.logs.messages import Message, check_messages, is_sampled, read_messages
from tbgae_jax._src.logs.template import Template


def build_episode(
    transcript: Transcript,
    get_template: Callable[[str], Template],
    ignore_keys: Collection[str],
    on_repeated_prompt: OnRepeatedPrompt,
) -> Spans:
    """`get_template` takes the tools as JSON."""
    requests = [
        omit_keys(x, ignore_keys) if isinstance(x, dict) else x for x in transcript.requests
    ]
    if transcript.contexts:
        requests = _find_requests(
            check_messages([*itertools.chain(*transcript.contexts)], ignore_keys)
        )
    if requests or not transcript.contexts:
        return request_spans(requests, on_repeated_prompt=on_repeated_prompt)
    spans: Spans = []
    for context in (x for x in transcript.contexts if any(map(is_sampled, x))):
        messages = read_messages(context, ignore_keys)
        (_, prompt), *rest = tokenize_messages(messages, get_template(json.dumps(transcript.tools)))
        if spans:  # A new part, whose history is what it shares with the first prompt.
            shared = count_shared_prefix(np.array(spans[0][1]), np.array(prompt))
            spans += [("context", prompt[:shared]), ("observation", prompt[shared:]), *rest]
        else:
            spans = [("prompt", prompt), *rest]
    return spans


def _find_requests(messages: list[Message]) -> list[Message]:
    """The turns as requests, if each has its token ids."""
    requests: list[Message] = []
    for previous, turn in itertools.pairwise([{}, *messages]):
        if is_sampled(turn):
            request = flatten_response({"completion_token_ids": turn.get("token_ids")} | turn)
            if "agent_id" not in turn:
                request.setdefault("parent_index", len(requests) - 1 if requests else None)
            if not is_sampled(previous):  # Another message shows that the previous turn is over.
                request.setdefault("continues_turn", False)
            requests.append(request)
    if not all(map(has_token_ids, requests)):
        return []
    is_logged = any(x["logprobs"] for x in requests)
    for x in (x for x in requests if not x["logprobs"]):
        x["logprobs"] = [np.nan] * len(x["completion_token_ids"]) if is_logged else None
    return requests
