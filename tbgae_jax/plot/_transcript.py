"""Tokens coloured by their advantage, as HTML."""

import dataclasses
import functools
import html
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import tbgae_jax as tb
from tbgae_jax._src.analysis.select import Row, Selection, select
from tbgae_jax._src.inputs.arrays import ArrayLike
from tbgae_jax._src.inputs.host import to_host
from tbgae_jax._src.inputs.scalars import POSITIVE
from tbgae_jax.plot._style import LABELS, setting

_MAX_PENDING_TOKENS = 16
"""Tokens that end inside a character are decoded again with the next one, up to this many."""

# The classes keep a notebook from typesetting the text between two dollar signs.
_PAGE = (
    '<div class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap;overflow-wrap:anywhere;'
    'font-family:monospace;line-height:1.5;background:white;color:#6b6b6b;padding:8px">'
    "<div>{legend}</div><hr><div>{body}</div></div>"
)


@dataclasses.dataclass(frozen=True)
class Transcript:
    """Shows itself in a notebook. `html` is the markup, to save or to embed."""

    html: str = dataclasses.field(repr=False)

    def _repr_html_(self) -> str:
        return self.html


def transcript(
    tokens: Sequence[str] | Sequence[Sequence[str]] | ArrayLike,
    values: ArrayLike,
    action_mask: ArrayLike | tb.Layout,
    *,
    clock: tb.Clock,
    gamma: float,
    lambda_: float | tb.LengthAdaptive,
    tokenizer: Any = None,
    row: Row = 0,
    segment: int | None = None,
    scale: float | None = None,
    **arrays: ArrayLike | None,
) -> Transcript:
    """An episode's text, with generated tokens purple for a positive advantage, else orange.

    `tokens` holds token ids, which `tokenizer` decodes, or else the text of each position. It
    covers the batch or just that row, and may leave out padding at the end. After
    `collate(labels=True)`, pass `labels`. The text is escaped, and a character that spans several
    tokens has the colour of the last. `arrays` are `tb.gae`'s others.

    `scale` is the advantage that gets the full colour, and by default the largest. Give several
    transcripts the same one to compare them.
    """
    chosen = select(action_mask, row, segment, values=values, **arrays)
    mask = np.asarray(chosen.layout.action_mask != 0)
    picked = _pick(tokens, chosen, mask)
    texts = [str(x) for x in picked] if tokenizer is None else _decode(picked, tokenizer)
    result = tb.gae(
        action_mask=chosen.layout, **chosen.arrays, clock=clock, gamma=gamma, lambda_=lambda_
    )
    advantages = np.asarray(result.advantages)
    largest = float(np.abs(advantages[np.isfinite(advantages)]).max(initial=0))
    scale = (largest or 1.0) if scale is None else float(POSITIVE.check("scale", scale))
    body = (
        _span(text, advantage, scale) if generated else html.escape(text)
        for text, advantage, generated in zip(texts, advantages.tolist(), mask, strict=False)
    )
    key = (_span(f" {x * scale:+.3g} ", x * scale, scale) for x in (-1, -0.5, 0, 0.5, 1))
    legend = f"{LABELS[clock]} clock, {setting(gamma, lambda_)}\n"
    legend += f"Advantage {''.join(key)}  Grey text was not generated."
    legend += "" if advantages.any() else " Every advantage is 0."
    return Transcript(_PAGE.format(legend=legend, body="".join(body)))


def _pick(tokens: Any, chosen: Selection, mask: np.ndarray) -> list[Any]:
    """The entry of each chosen position, from those of its row or of the whole batch."""
    if isinstance(tokens, jax.Array):
        tokens = to_host(tokens)
    *rows, positions = chosen.where
    if not len(tokens) or isinstance(tokens[0], str) or not np.ndim(tokens[0]):
        if any(len(set(x)) > 1 for x in rows):
            raise ValueError("The episode spans several rows; give tokens for the whole batch.")
        rows = []
    picked = []
    for *row, position, generated in zip(*rows, positions, mask, strict=False):
        entries = functools.reduce(operator.getitem, row, tokens)
        if (generated and position >= len(entries)) or len(entries) > chosen.row_length:
            raise ValueError(
                f"tokens has {len(entries)} entries and the row {chosen.row_length} positions; "
                "expected one for each position, at least up to the last generated one."
            )
        picked.append(entries[position] if position < len(entries) else "")
    return picked


def _decode(tokens: list[Any], tokenizer: Any) -> list[str]:
    """The text that each id adds. A character that spans several goes whole to the last one."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    if any(isinstance(x, str) and x for x in tokens):
        raise TypeError("Got a tokenizer, and tokens holds text; expected token ids.")
    texts = [""] * len(tokens)
    positions = [at for at, x in enumerate(tokens) if x != "" and x >= 0]
    ids = [int(tokens[at]) for at in positions]
    # A token's text can depend on the one before it, so each window starts with text already shown.
    start = pending = shown = 0
    for end, at in enumerate(positions, 1):
        text = decode(ids[start:end])
        whole = text if end == len(ids) else text.rstrip("\N{REPLACEMENT CHARACTER}")
        texts[at], shown = whole[shown:], max(shown, len(whole))
        if whole == text:
            start, pending = pending, end
            shown = len(decode(ids[start:end]))
        elif end - pending > _MAX_PENDING_TOKENS:  # All but the last few bytes are undecodable.
            withheld_count = min(len(text) - shown, 3)
            texts[at] += text[shown : len(text) - withheld_count]
            start, pending = end - 8, end
            shown = max(len(decode(ids[start:end])) - withheld_count, 0)
    return texts


def _span(text: str, advantage: float, scale: float) -> str:
    paint = "outline:1px solid red"
    if math.isfinite(advantage):
        color = "128,90,200" if advantage > 0 else "213,94,0"
        paint = f"background:rgba({color},{0.7 * min(abs(advantage) / scale, 1):.2f})"
    return f'<span title="{advantage:+.4g}" style="color:black;{paint}">{html.escape(text)}</span>'
