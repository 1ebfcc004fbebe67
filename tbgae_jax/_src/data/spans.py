"""Reads and checks the spans of the episodes that `collate` takes."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tbgae_jax._src.inputs.arrays import as_integers, check_choice, validate_unmasked

type Episode = Iterable[tuple[str, Any] | Sequence[Any]]
"""`(role, tokens)` pairs."""


class Role(NamedTuple):
    """What a span's role says about its tokens."""

    generated: bool = False
    ends_turn: bool = False
    starts_part: bool = False


ROLES = {
    **dict.fromkeys(("prompt", "observation", "system", "user", "tool"), Role()),
    **dict.fromkeys(("generated", "assistant"), Role(generated=True, ends_turn=True)),
    "unfinished": Role(generated=True),
    "context": Role(starts_part=True),
}


class Span(NamedTuple):
    """A checked span. Its arrays have `size` entries, or are scalars for its last token."""

    role: str
    size: int
    arrays: dict[str, np.ndarray]


class Part(NamedTuple):
    """The spans that go into one segment."""

    episode: int
    spans: list[Span]
    size: int


def read_parts(episodes: Iterable[Episode], *, chains: bool, fill: Mapping[str, Any]) -> list[Part]:
    """The parts of each episode, in order. Every episode has at least one."""
    parts = []
    for index, episode in enumerate(episodes):
        spans: list[Span] = []
        size = 0
        for span in (_read_span(x, index, fill) for x in episode):
            if ROLES[span.role].starts_part:
                if not chains:
                    raise ValueError(
                        f"Episode {index} has a 'context' span, so it is in several parts. Pass "
                        "chains=True, and give the functions tb.Layout.from_batch(batch)."
                    )
                if size:
                    parts.append(Part(index, spans, size))
                    spans, size = [], 0
            spans.append(span)
            size += span.size
        parts.append(Part(index, spans, size))
    for before, part in itertools.pairwise(parts):
        opening = next((span.role for span in part.spans if span.size), "generated")
        if before.episode == part.episode and ROLES[opening].generated:
            raise ValueError(
                f"Episode {part.episode} has an empty 'context' span, and no observation after it; "
                "expected the tokens that the model saw before the rest of that part."
            )
    return parts


def _read_span(span: Any, episode: int, fill: Mapping[str, Any]) -> Span:
    if isinstance(span, str | dict) or not hasattr(span, "__len__") or len(span) != 2:
        raise TypeError(f"Episode {episode} has the span {span!r:.60}; expected (role, tokens).")
    role, tokens = span
    if not isinstance(role, str) or role not in ROLES:
        check_choice(f"A role in episode {episode}", role, ROLES)
    if isinstance(tokens, int | np.integer) and tokens >= 0:
        return Span(role, int(tokens), {})
    named = tokens if isinstance(tokens, Mapping) else {"token_ids": tokens}
    arrays = {name: np.asarray(validate_unmasked(name, x)) for name, x in named.items()}
    sizes = {len(x) for x in arrays.values() if x.ndim}
    where = f"A {role} span of episode {episode}"
    if len(sizes) != 1 or any(x.dtype.kind in "OSUc" for x in arrays.values()):
        got = {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}
        raise ValueError(
            f"{where} has {got}; expected a count, or arrays of numbers with one length. "
            "Tokenize text first."
        )
    if (ids := arrays.get("token_ids")) is not None:
        if ids.ndim != 1:
            raise ValueError(
                f"{where} has token_ids of shape {ids.shape}; expected one axis. Drop the batch "
                "axis that a tokenizer adds."
            )
        if ids.dtype != np.int32:
            arrays["token_ids"] = np.asarray(as_integers("token_ids", ids), np.int32)
    (size,) = sizes
    if (not size or ROLES[role].starts_part) and (lost := scalars_in(arrays, fill)):
        raise ValueError(
            f"{where} has no new token to hold its {lost[0]}. Put that on another span."
        )
    return Span(role, size, arrays)


def scalars_in(arrays: dict[str, np.ndarray], fill: Mapping[str, Any]) -> list[str]:
    """The names of a span's scalars that differ from their filler."""
    return [name for name, x in arrays.items() if not x.ndim and x != fill.get(name, 0)]


class Field(NamedTuple):
    """What the spans' arrays of one name have in common. A rank of 0 is a scalar."""

    dtypes: set[np.dtype]
    entry_shapes: set[tuple[int, ...]]
    ranks: set[int]


def find_fields(parts: list[Part]) -> dict[str, Field]:
    """The per-token arrays that the spans carry.

    An array may skip all the spans of a role, but not some: the gap would be filled in silence.
    The generated roles count as one. A scalar, such as a turn's reward, may skip any span.
    """
    fields: dict[str, Field] = {}
    first_seen: dict[tuple[str, frozenset[str]], int] = {}
    per_token: dict[str, set[str]] = {}
    on_empty_spans: dict[str, Field] = {}
    for part in parts:
        for role, size, arrays in part.spans:
            group = "generated" if ROLES[role].generated else role
            if size:
                first_seen.setdefault((group, frozenset(arrays)), part.episode)
            found = fields if size else on_empty_spans
            for name, x in arrays.items():
                if name not in found:
                    found[name] = Field(set(), set(), set())
                found[name].ranks.add(x.ndim)
                found[name].dtypes.add(x.dtype)
                found[name].entry_shapes.add(x.shape[1:])
                if x.ndim and size:
                    per_token.setdefault(group, set()).add(name)
    for (group, names), episode in first_seen.items():
        if missing := per_token.get(group, set()) - names:
            raise ValueError(
                f"A {group} span of episode {episode} has no {min(missing)}, and others have. "
                f"Give every {group} span the same arrays."
            )
        if "token_ids" in fields and "token_ids" not in names:
            raise ValueError(f"The {group} spans have no token_ids, and others have. Add them.")
    for name, field in fields.items():
        if len(field.entry_shapes) > 1:
            raise ValueError(
                f"{name} has entries of the shapes {field.entry_shapes}; expected one shape."
            )
    if "values" in fields and not any(x.kind == "f" for x in fields["values"].dtypes):
        fields["values"].dtypes.add(np.dtype(np.float32))  # JSON may give 0 and 1 as integers.
    on_empty_spans.pop("token_ids", None)  # The other spans are counts, which have no ids.
    return fields | {name: x for name, x in on_empty_spans.items() if name not in fields}
