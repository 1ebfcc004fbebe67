"""Chat messages to the spans that `collate` takes."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tbgae_jax._src.data.requests import Spans
from tbgae_jax._src.data.responses import is_truncated
from tbgae_jax._src.logs.conversation import Conversation
from tbgae_jax._src.logs.messages import Message, is_sampled, read_messages
from tbgae_jax._src.logs.template import Template

_USUAL_OPTIONS = ("tools", "chat_template", "enable_thinking", "sanitize_control_tokens")


def chat_spans(
    messages: Sequence[Mapping[str, Any]],
    tokenizer: Any,
    *,
    stop_tokens: Sequence[str] | None = None,
    ignore_keys: Collection[str] = (),
    **template_options: Any,
) -> Spans:
    """One episode for `collate`, from chat messages and a Hugging Face tokenizer.

    Each assistant message gives one `"generated"` span: what the model would have sampled, up to
    and including its stop token. The tokens before it decode to the template's prompt for that
    turn. Where that prompt does not extend the text so far, as when a template drops earlier
    reasoning, a `"context"` span starts a new part, and `collate` needs `chains=True`.

    A message with `weight: 0` is part of a prompt or an observation, one with `finish_reason:
    "length"` has no stop token, and a `reward` lands on its turn's last token, as `rewards`.

    It is for reading logs. In training, give `request_spans` the ids that were sampled: tokenizing
    their text again may give others.

    Args:
        messages: As the OpenAI API logs them. `content` may be missing, None or a list of text
            parts, and a call's arguments a JSON string or a dict.
        tokenizer: Its chat template needs no `{% generation %}` tags.
        stop_tokens: The strings at which sampling stops. By default, the token that the template
            ends a turn with, or else the special token that opens the next message.
        ignore_keys: Keys of messages that are metadata.
        **template_options: For `apply_chat_template`, such as `tools` or `chat_template`.

    Raises:
        ValueError: The template drops or cannot render a message's text, call or reasoning, a
            message may have them under an unknown key, or a role or an option is unknown.
    """
    stops = check_options(tokenizer, stop_tokens, template_options)
    messages = read_messages(messages, ignore_keys)
    return tokenize_messages(messages, Template(tokenizer, stops, template_options))


def check_options(tokenizer: Any, stop_tokens: Any, options: Mapping[str, Any]) -> list[str] | None:
    """Raises for what is wrong for every conversation, and gives the stop tokens as a list."""
    if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
        raise ValueError(
            f"tokenizer is {tokenizer!r:.60}; expected a Hugging Face tokenizer. Load one by its "
            "name with transformers.AutoTokenizer.from_pretrained(name)."
        )
    own, given = getattr(tokenizer, "chat_template", None), options.get("chat_template")
    source = (
        (own.get(given, given) if given else str(own)) if isinstance(own, dict) else given or own
    )
    if isinstance(source, os.PathLike) or (source and not re.search("{[{%]", str(source))):
        raise ValueError(
            f"chat_template is {str(source)!r:.80}, which looks like a path or a name; expected "
            "the template's text. Read the file first: Path(path).read_text()."
        )
    for name in options:
        if name not in _USUAL_OPTIONS and not re.search(rf"\b{re.escape(name)}\b", source or ""):
            raise ValueError(
                f"Got the option {name!r}, which the chat template does not read. Check its "
                "spelling: the others are stop_tokens, tools and the template's own variables."
            )
    if stop_tokens is not None:
        stop_tokens = [stop_tokens] if isinstance(stop_tokens, str) else list(stop_tokens)
        if not stop_tokens or not all(isinstance(x, str) and x for x in stop_tokens):
            raise ValueError(
                f"stop_tokens is {stop_tokens}; expected strings, such as ['<|im_end|>'], or None."
            )
    return stop_tokens


def tokenize_messages(messages: list[Message], template: Template) -> Spans:
    """The spans of messages from `read_messages`."""
    if template.tokenizer is None:
        raise ValueError("Not every turn has its token ids, so the text needs a tokenizer.")
    steps = Conversation(messages, template).render_steps()
    turns, encode, newline = (
        list(filter(is_sampled, messages)),
        template.encode,
        template.encode("\n"),
    )

    def encode_continuation(text: str) -> list[int]:
        """SentencePiece puts a space before a text's first word, so a newline goes first."""
        ids = encode("\n" + text)
        return ids[len(newline) :] if ids[: len(newline)] == newline else encode(text)

    spans: Spans = [("prompt", encode(steps[0].observation))]
    for index, step in enumerate(steps):
        observation = encode_continuation(step.observation) if index else []
        if step.new_prompt is not None:
            ids = encode(step.new_prompt)
            repeated = max(1, len(ids) - len(observation))
            spans.append(("context", ids[:repeated]))
            observation = ids[repeated:]
        if index:
            spans.append(("observation", observation))
        if index < len(turns):
            turn, tokens = turns[index], encode_continuation(step.generated)
            is_open = is_truncated(turn, "A message") and index + 1 == len(steps)
            arrays = {"token_ids": tokens, "rewards": float(turn.get("reward", 0))}
            spans.append(
                ("unfinished" if is_open else "generated", arrays if "reward" in turn else tokens)
            )
    return spans
