"""Ragged episodes to padded or packed arrays, on the host."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from tbgae_jax._src.data.bootstrap import check_truncated, write_bootstraps
from tbgae_jax._src.data.packing import Plan, plan_rows
from tbgae_jax._src.data.spans import (
    ROLES,
    Episode,
    Field,
    Part,
    find_fields,
    read_parts,
    scalars_in,
)
from tbgae_jax._src.inputs.arrays import ArrayLike, validate_unmasked
from tbgae_jax._src.layout.layout import PARTS

type Arrays = dict[str, np.ndarray]

_ZERO_FILLED = ("logprobs", "rewards")
"""The per-token float arrays that are 0, and not NaN, where the spans give no data."""


def collate(
    episodes: Iterable[Episode],
    *,
    per_episode: Mapping[str, ArrayLike] | None = None,
    truncated: ArrayLike | None = None,
    bootstrap: Mapping[str, ArrayLike] | None = None,
    labels: bool = False,
    input_aligned: Collection[str] = (),
    chains: bool = False,
    pack: bool = False,
    length: int | None = None,
    rows: int | None = None,
    segments: int | None = None,
    row_multiple: int = 1,
    fill: Mapping[str, float] | None = None,
) -> dict[str, np.ndarray]:
    """Lays episodes out in rows, as NumPy arrays. No episode is ever cut.

    Args:
        episodes: Each is a list of `(role, tokens)` spans. A `"generated"` or `"assistant"`
            span is one turn, and an `"unfinished"` one is a turn that goes on or was cut off.
            The other roles are `"prompt"`, `"observation"`, `"system"`, `"user"` and `"tool"`.
            `tokens` is a count, a list of token ids, or a dict of per-token arrays. A scalar in
            that dict, such as a turn's reward, goes on the span's last token.
        per_episode: Arrays with an entry for each episode, such as `{"outcome": [...]}`.
        truncated: A flag for each episode that was cut off. It needs `labels=True`, which leaves
            the bootstrap value at the episode's last position.
        bootstrap: For values that the spans carry, each episode's value after its last token,
            such as `{"values": [...]}`. Without it that position has no data.
        labels: Adds `labels`, the next token. Every per-token array but `token_ids`, `positions`
            and `segment_ids` then describes the label, so model outputs need no shift. A
            segment's last position has no label, and is off the action mask.
        input_aligned: The spans' arrays that `labels=True` does not shift, such as the routing of
            a mixture of experts.
        chains: Allows `"context"` spans. Each starts a new part of its episode, and holds the
            history that the part repeats or rewrites. Adds `valid`, `episode_ids`, `part_index`
            and `part_count`. Rows may then be shuffled, and different batches joined.
        pack: Puts several episodes or parts in a row. With `rows`, it evens out their tokens.
        length: The number of positions in a row. By default the longest part's, rounded up to 32,
            48, 64, 96, 128 and so on. A packed batch of 16 or more parts gets a rounder shape,
            which may have fewer and longer rows, so that a model seldom compiles again.
        rows: The number of rows. With `length`, `rows` and `segments` the shape is fixed.
        segments: The most parts per row, which is S in `[B, S]`. By default a power of two,
            and 1 without packing.
        row_multiple: Adds empty rows until this divides their number, as for a mesh.
        fill: The entry of each array where it has no data, such as `{"token_ids": pad_id}`.
            The default is NaN for a per-token float array other than `logprobs` and `rewards`, so
            that a missing value is never read as a number. Otherwise, and for scalars, it is 0.

    Returns:
        A dict. `action_mask`, `turn_ends`, `segment_ids`, `positions` within the segment and the
        spans' arrays are `[B, T]`. The per-episode arrays are `[B, S]`, repeated on each part, and
        so is `episode_index`: the index in `episodes`, or −1.

    Example:
        >>> import tbgae_jax as tb
        >>> episode = [("prompt", [7]), ("generated", [8, 9]), ("generated", [5])]
        >>> batch = tb.collate([episode], per_episode={"outcome": [1.0]}, length=5)
        >>> print(batch["token_ids"], batch["turn_ends"].astype(int), batch["outcome"])
        [[7 8 9 5 0]] [[0 0 1 1 0]] [[1.]]
    """
    fill, per_episode = dict(fill or {}), dict(per_episode or {})
    if truncated is not None and "truncated" in per_episode:
        raise ValueError("Got truncated both as an argument and in per_episode; expected it once.")
    truncated = per_episode.pop("truncated", truncated)
    parts = read_parts(episodes, chains=chains, fill=fill)
    count = parts[-1].episode + 1 if parts else 0
    tables = {
        name: read_per_episode(f"per_episode[{name!r}]", x, count, "episodes")
        for name, x in per_episode.items()
    }
    if truncated is not None:
        tables["truncated"] = check_truncated(truncated, count, labels)
    fields = find_fields(parts)
    if not any(part.size for part in parts):  # Nothing shows which arrays other batches have.
        names = [
            x for x in (*fill, *(bootstrap or ()), *input_aligned) if x not in (*tables, "labels")
        ]
        fields = {x: Field({np.dtype(float)}, {()}, {1}) for x in names} | fields
        fields["token_ids"] = Field({np.dtype(np.int32)}, {()}, {1})
    has_labels = labels and "token_ids" in fields
    flags = ["action_mask", "turn_ends", *["valid"] * chains]
    added = ["segment_ids", "positions", "episode_index", *PARTS * chains]
    _validate_names([*flags, *added], [*fields, *tables, *["labels"] * has_labels], fill)
    if isinstance(input_aligned, str) or not set(input_aligned) <= set(fields):
        raise ValueError(
            f"input_aligned is {input_aligned!r}; expected a list of names from {list(fields)}."
        )
    shifted = [name for name in fields if name not in ("token_ids", *input_aligned)]
    if labels:
        _check_openings(parts, shifted, fill)
    plan = plan_rows(
        parts, pack=pack, length=length, rows=rows, segments=segments, row_multiple=row_multiple
    )

    shape = len(plan.rows), plan.length
    defaults = {name: np.nan for name, x in fields.items() if _has_nan_default(name, x)} | fill
    batch: Arrays = {name: np.zeros(shape, bool) for name in flags}
    batch |= {name: np.zeros(shape, np.int32) for name in ("segment_ids", "positions")}
    batch |= {
        name: _make_padding(name, x.dtypes, (*shape, *min(x.entry_shapes)), defaults)
        for name, x in fields.items()
    }
    starts = _write_tokens(batch, parts, plan, fill)
    if has_labels:
        defaults.setdefault("labels", fill.get("token_ids", 0))
    if labels:
        batch |= _shift_to_labels(
            batch, [*flags, *shifted, *["labels"] * has_labels], parts, starts, defaults
        )
    last_indices = np.full(count, -1)
    for part, start in zip(parts, starts, strict=True):
        last_indices[part.episode] = start + part.size - 1 if part.size else -1
    write_bootstraps(batch, bootstrap or {}, shifted, tables.get("truncated"), last_indices)

    batch |= {name: x for name, x in _index_segments(parts, plan).items() if name in added}
    is_used = batch["episode_index"] >= 0
    for name, x in tables.items():
        batch[name] = _make_padding(name, {x.dtype}, (*is_used.shape, *x.shape[1:]), fill)
        batch[name][is_used] = x[batch["episode_index"][is_used]]
    return batch | ({"episode_ids": _episode_ids(batch)} if chains else {})


def read_per_episode(name: str, x: Any, count: int, unit: str) -> np.ndarray:
    """An array of numbers with an entry for each of `count` episodes or rollouts."""
    x = np.asarray(validate_unmasked(name, x))
    if x.shape[:1] != (count,) or x.dtype.kind in "OSUc":
        raise ValueError(
            f"{name} is {x.dtype}{list(x.shape)}; expected a number for each of the {count} {unit}."
        )
    return x


def _validate_names(reserved: list[str], names: list[str], fill: Mapping[str, Any]) -> None:
    if len({*reserved, *names}) < len(reserved + names) or not set(fill) <= set(names):
        raise ValueError(
            f"The arrays would be {reserved + names} and fill has {list(fill)}; expected each "
            "name once, and fill only for your own arrays."
        )


def _has_nan_default(name: str, field: Field) -> bool:
    is_float = any(jnp.issubdtype(x, jnp.floating) for x in field.dtypes)
    return is_float and field.ranks != {0} and name not in _ZERO_FILLED


def _write_tokens(
    batch: Arrays, parts: list[Part], plan: Plan, fill: Mapping[str, Any]
) -> list[int]:
    """Writes the spans, and returns the flat index of each part's first position."""
    flat = {name: _flatten_rows(x) for name, x in batch.items()}
    positions, starts = np.arange(plan.length, dtype=np.int32), [0] * len(parts)
    sizes = [part.size for part in parts]
    for row, members in enumerate(plan.rows):
        start = row * plan.length
        for column, index in enumerate(members):
            size, starts[index] = sizes[index], start
            flat["segment_ids"][start : start + size] = column + 1
            flat["positions"][start : start + size] = positions[:size]
            start += size
    last_generated: dict[int, int] = {}
    for index, part in enumerate(parts):
        start, is_later_part = starts[index], index > 0 and parts[index - 1].episode == part.episode
        for role_name, size, arrays in part.spans:
            role, end = ROLES[role_name], start + size
            for name, x in arrays.items() if size else ():
                flat[name][start:end] = x if x.ndim else fill.get(name, 0)
                if not x.ndim:
                    flat[name][end - 1] = x
            if "valid" in flat and not (role.starts_part and is_later_part):
                flat["valid"][start:end] = True
            if role.generated and size:
                flat["action_mask"][start:end], last_generated[part.episode] = True, end - 1
            if role.ends_turn and part.episode in last_generated:  # An empty span ends one too.
                flat["turn_ends"][last_generated[part.episode]] = True
            start = end
    return starts


def _shift_to_labels(
    batch: Arrays, names: list[str], parts: list[Part], starts: list[int], fill: Mapping[str, Any]
) -> Arrays:
    """Each named array, moved one position earlier within its episode."""
    ids, result = batch["segment_ids"], {}
    ends_segment = np.nonzero(ids[:, :-1] != ids[:, 1:])
    # If a later part has no history, its first token is new, and the previous part's last
    # position describes it.
    sources, targets = [], []
    for index, (previous, part) in enumerate(itertools.pairwise(parts)):
        if previous.episode == part.episode and batch["valid"].flat[starts[index + 1]]:
            sources.append(starts[index + 1])
            targets.append(starts[index] + previous.size - 1)
    for name in names:
        is_labels = name == "labels" and name not in batch
        source = batch["token_ids" if is_labels else name]
        result[name] = x = np.roll(source, -1, 1)
        x[ends_segment] = x[:, -1:] = fill.get(name, 0)
        if is_labels:
            x[ids == 0] = _make_padding(name, {x.dtype}, (), fill)
        else:
            _flatten_rows(x)[targets] = _flatten_rows(source)[sources]
    return result


def _flatten_rows(x: np.ndarray) -> np.ndarray:
    """A view of `[B, T, ...]` as `[B * T, ...]`."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _index_segments(parts: list[Part], plan: Plan) -> Arrays:
    """For each slot, its episode, and its index among that episode's parts."""
    shape = len(plan.rows), plan.segments
    homes, episodes = np.zeros(len(parts), int), np.array([x.episode for x in parts], int)
    for row, members in enumerate(plan.rows):
        homes[members] = row * plan.segments + np.arange(len(members))
    index, counts = np.arange(len(parts)) - episodes.searchsorted(episodes), np.bincount(episodes)

    def table(x: np.ndarray, unused: int) -> np.ndarray:
        flat = np.full(math.prod(shape), unused, np.int32)
        flat[homes] = x
        return flat.reshape(shape)

    return {
        "episode_index": table(episodes, -1),
        "part_index": table(index, 0),
        "part_count": table(counts[episodes], 1),
    }


def _episode_ids(batch: Arrays) -> np.ndarray:
    """Numbers from a checksum of the batch, so that batches can be joined without a clash."""
    checksum = functools.reduce(
        lambda sum_, x: zlib.crc32(x.ravel().view("u1").data, sum_), batch.values(), 0
    )
    return np.where(batch["episode_index"] < 0, -1, batch["episode_index"] + (checksum >> 2))


def _make_padding(
    name: str, dtypes: set[np.dtype], shape: tuple[int, ...], fill: Mapping[str, Any]
) -> np.ndarray:
    """An array that holds only its `fill`."""
    value = fill.get(name, False)
    is_id = name in ("token_ids", "labels") and dtypes == {np.dtype(np.int32)}
    if np.ndim(value) or np.asarray(value).dtype.kind not in ("biu" if is_id else "biuf"):
        expected = "an integer, such as 0 if the tokenizer has no pad id" if is_id else "a number"
        raise TypeError(f"fill[{name!r}] is {value!r}; expected {expected}.")
    dtype = np.result_type(*dtypes)
    if not jnp.issubdtype(dtype, jnp.floating):
        dtype = np.result_type(dtype, np.asarray(value).item())
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise ValueError(f"fill[{name!r}] is {value}, which does not fit in {dtype}.")
    return np.full(shape, value, dtype)


def _check_openings(parts: list[Part], shifted: list[str], fill: Mapping[str, Any]) -> None:
    for episode, episode_parts in itertools.groupby(parts, lambda part: part.episode):
        first = next((span for span in next(episode_parts).spans if span.size), None)
        if first is not None and ROLES[first.role].generated:
            raise ValueError(
                f"Episode {episode} opens with a generated token, which no position has as its "
                "label. With labels=True, start it with a prompt, if only a BOS token."
            )
        scalars = scalars_in(first.arrays, fill) if first and first.size == 1 else []
        if lost := [name for name in scalars if name in shifted]:
            raise ValueError(
                f"Episode {episode} has {lost[0]} on its first token, which no position has as "
                "its label. Put that on another span."
            )
