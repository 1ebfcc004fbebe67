"""What a chat template does, learned by rendering a few small conversations."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tbgae_jax._src.logs.dialect import Dialect, restore_arguments
from tbgae_jax._src.logs.markers import THINK_TAG, Marked, mark
from tbgae_jax._src.logs.messages import REASONING_KEYS, Message

_ID = "call_with_a_long_id"
_FUNCTION = {"name": "look_up", "arguments": {"query": "a"}}
_CALLS = [{"id": _ID, "type": "function", "function": _FUNCTION}]
_SYSTEM = mark({"role": "system", "content": "a"}, 0)
_USER = mark({"role": "user", "content": "a"}, 1)
_REPLY = mark({"role": "assistant", "content": "a"}, 2)
_CALL = mark({"role": "assistant", "content": "", "tool_calls": _CALLS}, 2)
_NEXT_USER = mark({"role": "user", "content": "a"}, 3)
_RESULT = mark({"role": "tool", "content": "a", "name": "look_up", "tool_call_id": _ID}, 3)


class RenderError(ValueError):
    """The template raised an error."""


class Ending(NamedTuple):
    """What the template writes after a turn's last piece.

    Attributes:
        own: When the turn is the last message.
        followed: When another message follows, up to that message's text.
    """

    own: str
    followed: str


class Template:
    """A tokenizer's chat template, with its options.

    Attributes:
        dialect: The form in which it takes messages.
        header: The role header, if the template ignores `add_generation_prompt` and has one.
    """

    def __init__(
        self, tokenizer: Any, stop_tokens: Sequence[str] | None, options: Mapping[str, Any]
    ) -> None:
        self.tokenizer, self._options, self._stop_tokens = tokenizer, dict(options), stop_tokens
        self._source = self._options.pop("chat_template", None)
        sanitizes = self._options.pop("sanitize_control_tokens", None)
        self._sanitizes = (
            getattr(tokenizer, "sanitize_control_tokens", False) if sanitizes is None else sanitizes
        )
        self._eos = getattr(tokenizer, "eos_token", None)
        added = getattr(tokenizer, "added_tokens_encoder", ())
        self._special = _any_of(token for token in (*added, self._eos) if token and token.strip())
        self._opening, self.dialect = [_USER], Dialect()
        if not self._probe(self.dialect, _USER) and self._probe(self.dialect, _SYSTEM, _USER):
            self._opening = [_SYSTEM, _USER]
        self._learn_dialect()
        self._endings = {
            False: self._ending(_REPLY, _NEXT_USER),
            True: self._ending(_CALL, _RESULT),
        }
        self._base = [self.dialect.translate(x.message) for x in self._opening]
        self._reply = self._probe(self.dialect, *self._opening, _REPLY)
        self.header = self._find_header()

    def render(self, messages: list[Message], *, prompt: bool = False) -> str:
        """The text of messages that are in its dialect."""
        options = self._options
        if self._sanitizes:  # transformers marks quoted control tokens only when it also tokenizes.
            source = self.tokenizer.get_chat_template(self._source, options.get("tools"))
            (messages,), *_, options = self.tokenizer._mark_chat_inputs(
                source, [messages], None, None, options, True, False
            )
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=prompt,
                **options,
            )
        except ImportError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise RenderError(f"{type(error).__name__}: {error}") from error
        return restore_arguments(text)

    def encode(self, text: str) -> list[int]:
        """The ids of text from `render`."""
        # A log that was truncated inside an emoji holds half a surrogate pair, which has no id.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        options = {"sanitize_control_tokens": True} if self._sanitizes else {}
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)

    def missing_tools(self, text: str) -> list[str]:
        """The names of the tools that `text` does not show."""
        tools = (
            x.get("function", x) for x in self._options.get("tools") or () if isinstance(x, dict)
        )
        return [x["name"] for x in tools if "name" in x and x["name"] not in text]

    def render_alone(self, message: Message) -> str:
        """A turn's text, for when the history before it does not render as its prompt did."""
        text = self.render([*self._base, message])
        prompt = self.render(self._base, prompt=True)
        text = text[self._shared_tokens(text, prompt, self._reply) :]
        # The prompt may have put more before the role header, and still ends with it.
        ends = [x.end() for x in self._special.finditer(text) if prompt.endswith(text[: x.end()])]
        return text[max(ends, default=0) :]

    def cut(self, turn: str, ending: str, *, calls: bool) -> tuple[str, str]:
        """A turn up to and including its stop token, and that token.

        `ending` is what follows the turn's last piece. A stop token before that is only quoted.
        """
        shown = self._shown_stop(calls)
        stops = _any_of(self._stop_tokens or filter(None, [shown]))
        found, count = list(stops.finditer(turn)), len(stops.findall(ending))
        if 0 < count <= len(found):
            return turn[: found[-count].end()], found[-count].group()
        own, followed = self._endings[calls]
        if followed.startswith(own) and (stop := stops.search(followed, len(own))):
            return turn + followed[len(own) : stop.end()], stop.group()
        if not self._stop_tokens:
            return turn.rstrip(), ""
        if shown and shown in ending:
            raise RenderError(
                f"it ends the turn with {shown!r}, which is not in stop_tokens. Add it there"
            )
        return turn.rstrip() + self._stop_tokens[0], self._stop_tokens[0]

    def end_of_turn(self, text: str, stop: str) -> int:
        """Where a past turn ends in the text after its last piece. Its stop may be rewritten."""
        found = (stop and _any_of([stop]).search(text)) or self._special.search(text)
        return found.end() if found else 0

    def _shown_stop(self, calls: bool) -> str:
        """The token that the template ends a turn with, or else opens the next message with."""
        own, followed = self._endings[calls]
        if self._eos and self._eos in followed and self._eos in own:
            return self._eos
        if calls and (usual := self._shown_stop(False)) and usual in own:
            return usual
        if self._endings[False].own.strip():
            tokens = self._special.findall(own)
            return tokens[-1 if calls else 0] if tokens else "" if calls else own.strip()
        found = self._special.match(followed.removeprefix(own).lstrip())
        return found.group() if found else ""

    def _probe(self, dialect: Dialect, *messages: Marked) -> str:
        """The messages' text, or "" if the template fails or leaves a piece out."""
        try:
            text = self.render([dialect.translate(x.message) for x in messages])
        except RenderError:
            return ""
        printed_a_dict = "{'query': " in text or "{'type': 'text'" in text
        return "" if printed_a_dict or any(x.missing(text) for x in messages) else text

    def _learn_dialect(self) -> None:
        def choose(conversations: list[list[Marked]], **choices: Sequence[Any]) -> None:
            for messages, *values in itertools.product(conversations, *choices.values()):
                dialect = self.dialect._replace(**dict(zip(choices, values, strict=True)))
                if self._probe(dialect, *messages):
                    self.dialect = dialect
                    return

        either = (False, True)
        choose([self._opening], text_parts=either)
        choose(
            [[*self._opening, _CALL]],
            short_ids=either,
            none_beside_calls=either,
            json_arguments=either,
        )
        thinking = [mark(x.message | {"reasoning_content": "a"}, 4) for x in (_REPLY, _CALL)]
        choose([[*self._opening, x] for x in thinking], reasoning_key=REASONING_KEYS)
        developer, unknown = (mark({"role": x, "content": "a"}, 0) for x in ("developer", "other"))
        if not self._probe(self.dialect, unknown, _USER):  # Else it prints any role it is given.
            choose([[developer, _USER]], developer_role=("developer", "system"))

    def _ending(self, turn: Marked, follower: Marked) -> Ending:
        alone = self._probe(self.dialect, *self._opening, turn)
        both = self._probe(self.dialect, *self._opening, turn, follower)
        own = turn.after(alone) if alone else ""
        return Ending(own, turn.after(both[: follower.start(both)]) if both else own)

    def _find_header(self) -> str:
        if not self._reply:
            return ""
        prompt = self.render(self._base, prompt=True)
        start = self._shared_tokens(prompt, self._reply)
        ignored = prompt == self._probe(self.dialect, *self._opening)
        if not ignored or prompt[start:].strip() not in ("", self._eos):
            return ""
        header = self._reply[start : _REPLY.start(self._reply)]
        return THINK_TAG.split(header)[0].rstrip(" ")  # A space joins the word after it.

    def _shared_tokens(self, *texts: str) -> int:
        """The length of the texts' common start, without half of a special token."""
        length = shared_length(*texts)
        spans = (x.span() for text in texts for x in self._special.finditer(text))
        return min((start for start, end in spans if start < length < end), default=length)


def shared_length(*texts: str) -> int:
    """The length of the prefix that the texts have in common."""
    differing = (i for i, letters in enumerate(zip(*texts, strict=False)) if len(set(letters)) > 1)
    return next(differing, min(map(len, texts)))


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the strings, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")
