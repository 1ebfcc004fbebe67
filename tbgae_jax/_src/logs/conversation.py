"""A conversation as text: what the model saw before each turn, and what it wrote."""

from typing import NamedTuple

from tbgae_jax._src.data.responses import is_truncated
from tbgae_jax._src.logs.markers import MARKER, mark
from tbgae_jax._src.logs.messages import Message, is_sampled, parse_arguments
from tbgae_jax._src.logs.template import RenderError, Template, shared_length

_ADVICE = "Pass chat_template= with a template that renders it"


class Step(NamedTuple):
    """What a turn adds to the text.

    Attributes:
        new_prompt: The whole prompt if it starts a part. It ends with `observation`.
        observation: The text that is new since the turn before.
    """

    new_prompt: str | None
    observation: str
    generated: str


class Conversation:
    """Renders messages, and raises for those that the template does not render whole."""

    def __init__(self, messages: list[Message], template: Template) -> None:
        self._messages, self._template = messages, template
        self._marked = [mark(message, i) for i, message in enumerate(messages)]
        self._plain_copies = [template.dialect.translate(x) for x in messages]
        self._marked_copies = [template.dialect.translate(x.message) for x in self._marked]

    def render_steps(self) -> list[Step]:
        """A step for each turn, and one with nothing generated for what follows the last.

        A template may change any one prompt, so each turn is rendered after its whole history.
        """
        steps, seen, stop, start = [], "", "", 0
        for index in (i for i, message in enumerate(self._messages) if is_sampled(message)):
            prompt, generated, next_stop = self._render_turn(start, index)
            steps.append(Step(*self._split_prompt(prompt, seen, stop, start, index), generated))
            seen, stop, start = prompt + generated, next_stop, index + 1
        text = self._render(end := len(self._messages))
        if missing := self._template.missing_tools(text):
            raise ValueError(
                f"The chat template leaves the tools {missing} out of the prompt. Pass "
                "chat_template= with one that renders them, or remove them if the model never "
                "saw them."
            )
        if start < end:
            self._check_observations(start, end, self._render(end, marked=True))
        elif not text.startswith(seen) or is_truncated(self._messages[-1], "The last message"):
            return steps
        return [*steps, Step(*self._split_prompt(text, seen, stop, start, end), "")]

    def _render_turn(self, start: int, index: int) -> tuple[str, str, str]:
        """A turn's prompt, text and stop token. The messages from `start` are its observations."""
        template, message, marked = self._template, self._messages[index], self._marked[index]
        prompt, text = self._render(index, prompt=True), self._render(index + 1)
        with_markers = self._render(index + 1, marked=True)
        self._check_observations(start, index, with_markers)
        for call in message.get("tool_calls", ()):
            arguments = parse_arguments(call["function"]["arguments"])
            if isinstance(arguments, str) and arguments not in text:
                raise ValueError(
                    f"Message {index} has the tool arguments {arguments!r:.60}, which are not a "
                    f"JSON object, and the chat template would change them. {_ADVICE} as a "
                    "string or as JSON, or move the call's text into content."
                )
        self._check_shown(index, with_markers)
        try:
            if text.startswith(prompt):
                text = text[len(prompt) :]
            else:
                text = template.render_alone(self._plain_copies[index])
            header = text[: shared_length(template.header, text)]
            text = text[len(header) :]
            ending = marked.after(with_markers) if marked.markers else text
            generated, stop = template.cut(text, ending, calls="tool_calls" in message)
        except RenderError as error:
            raise ValueError(f"The chat template cannot end message {index}: {error}.") from error
        if is_truncated(
            message, f"Message {index}"
        ):  # The template wrote all that follows its last piece.
            whole_call = any(
                isinstance(parse_arguments(x["function"]["arguments"]), dict)
                for x in message.get("tool_calls", ())[-1:]
            )
            closes = text.endswith(ending) and not whole_call
            generated = text.removesuffix(ending) if closes else generated.removesuffix(stop)
        elif not generated:
            raise ValueError(
                f"Message {index} is empty, and the chat template shows no stop token. Pass "
                "stop_tokens=."
            )
        return prompt + header, generated, stop

    def _split_prompt(
        self, prompt: str, seen: str, stop: str, start: int, end: int
    ) -> tuple[str | None, str]:
        """`new_prompt` and `observation`, where the messages from `start` to `end` are new."""
        if prompt.startswith(seen):
            return None, prompt[len(seen) :]
        # The observation starts where the turn before it ends, which the markers show.
        is_prompt = end < len(self._messages)
        text = self._render(end, marked=True, prompt=is_prompt) + self._template.header * is_prompt
        markers = [(int(x.group(1)) >= start, *x.span()) for x in MARKER.finditer(text)]
        first = max((after for is_new, _, after in markers if not is_new), default=0)
        limit = min((at for is_new, at, _ in markers if is_new and at >= first), default=len(text))
        first += self._template.end_of_turn(text[first:limit], stop)
        length = shared_length(MARKER.sub("", text[first:])[::-1], prompt[::-1])
        return prompt, prompt[len(prompt) - length :]

    def _check_observations(self, start: int, end: int, with_markers: str) -> None:
        for index in range(start, end):
            if self._marked[index].missing(with_markers):  # Some are only shown in a prompt.
                self._check_shown(index, self._render(end, marked=True, prompt=True))

    def _check_shown(self, index: int, with_markers: str) -> None:
        lost, message = self._marked[index].missing(with_markers), self._messages[index]
        if message["role"] == "assistant" and not is_sampled(message):
            lost = [x for x in lost if x != "reasoning"]  # The model saw it without, as history.
        if lost:
            fix = "rewrite the message as the model saw it"
            if lost == ["reasoning"]:
                fix = "the option that turns thinking on, or remove the reasoning from the log"
            raise ValueError(
                f"The chat template drops the {' and '.join(lost)} of {self._name(index)}. "
                f"{_ADVICE}, or {fix}."
            )

    def _render(self, end: int, *, marked: bool = False, prompt: bool = False) -> str:
        messages = (self._marked_copies if marked else self._plain_copies)[:end]
        try:
            return self._template.render(messages, prompt=prompt)
        except RenderError as error:
            while len(messages) > 1 and self._fails(messages[:-1]):
                messages.pop()
            raise ValueError(
                f"The chat template cannot render {self._name(len(messages) - 1)}: "
                f"{str(error).rstrip('.')}. {_ADVICE}, or rewrite the message as the model saw it."
            ) from error

    def _fails(self, messages: list[Message]) -> bool:
        try:
            self._template.render(messages)
        except RenderError:
            return True
        return False

    def _name(self, index: int) -> str:
        return f"message {index} (role {self._messages[index]['role']!r})"
