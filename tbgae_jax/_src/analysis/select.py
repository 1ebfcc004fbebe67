"""Takes one row, or one whole episode, out of a batch, on the host."""

from typing import Any, NamedTuple

import jax
import numpy as np

from tbgae_jax._src.analysis.locate import Chain, Index, find_chains, find_tokens, in_row
from tbgae_jax._src.estimators.terminal import EpisodeArguments
from tbgae_jax._src.inputs.arrays import as_numbers
from tbgae_jax._src.inputs.host import to_host
from tbgae_jax._src.layout.layout import Layout, as_layout, check_episodes, check_tokens
from tbgae_jax._src.training.turns import find_turn_ends

type Row = int | tuple[int, ...]


class Selection(NamedTuple):
    """One row in time order, padded to a power of two so that the next seldom needs compiling.

    Attributes:
        layout: Its layout, which always has `turn_ends`.
        arrays: The other arguments of `gae` that were given.
        where: Where its tokens lie in the batch, as an index into a per-token array.
        row_length: The batch's T.
    """

    layout: Layout
    arrays: dict[str, Any]
    where: Index
    row_length: int

    @property
    def length(self) -> int:
        """The number of positions before the padding."""
        return len(self.where[-1])


def select(action_mask: Any, row: Row, segment: int | None = None, /, **arrays: Any) -> Selection:
    """A row of array arguments, or with a `Layout` the episode that has a part in that row.

    `segment` is that part's id, and by default the row's lowest. `arrays` are those of `gae`.
    """
    fields = {name: arrays.pop(name, None) for name in ("turn_ends", "segment_ids")}
    layout = as_layout(action_mask, **fields)
    default_ends = find_turn_ends(layout)  # Also refuses faults, such as a loop of links.
    if unknown := arrays.keys() - {"values", "rewards", *EpisodeArguments._fields}:
        raise TypeError(f"Got the argument {min(unknown)}; expected only the arrays of tb.gae.")
    given: dict[str, Any] = {
        name: to_host(as_numbers(name, x)) for name, x in arrays.items() if x is not None
    }
    for name, x in given.items():
        (check_episodes if name in EpisodeArguments._fields else check_tokens)(layout, name, x)
    layout = jax.tree.map(to_host, layout)
    rows = _check_row(row, layout.action_mask.shape[:-1])

    if isinstance(action_mask, Layout) or segment is not None:
        chain = _chain(layout, rows, segment)
        index = find_tokens(layout, chain)
        slot = chain[-1][:-1] if layout.segment_ids is None else chain[-1]
        ids = None if layout.truncated is None else np.ones(len(index[-1]), np.int32)
    else:
        index, slot = in_row(rows, np.arange(layout.action_mask.shape[-1])), rows
        ids = None if layout.segment_ids is None else layout.segment_ids[index]

    def padded(x: Any) -> np.ndarray:
        return np.pad(x, (0, max(1024, 1 << (len(x) - 1).bit_length()) - len(x)))

    def per_episode(x: Any) -> np.ndarray:
        x = x[slot] if x.ndim else x
        return x if ids is None else np.atleast_1d(x)

    ends = to_host(default_ends) if layout.turn_ends is None else layout.turn_ends
    chosen = Layout(
        padded(layout.action_mask[index]),
        turn_ends=padded(ends[index]),
        segment_ids=None if ids is None else padded(ids),
        truncated=None if layout.truncated is None else per_episode(layout.truncated),
    )
    given = {
        n: per_episode(x) if n in EpisodeArguments._fields else padded(x[index])
        for n, x in given.items()
    }
    return Selection(chosen, given, index, layout.action_mask.shape[-1])


def _check_row(row: Row, shape: tuple[int, ...]) -> tuple[int, ...]:
    index = () if not shape and row in (0, -1) else row if isinstance(row, tuple) else (row,)
    if len(index) != len(shape) or not all(-n <= i < n for i, n in zip(index, shape, strict=True)):
        raise ValueError(f"row is {row}; expected an index into batch axes of shape {shape}.")
    return tuple(i % n for i, n in zip(index, shape, strict=True))


def _chain(layout: Layout, rows: tuple[int, ...], segment: int | None) -> Chain:
    """The episode that a segment of a row belongs to."""
    here = {x[-1] + 1: chain for chain in find_chains(layout) for x in chain if x[:-1] == rows}
    if not here or (segment is not None and segment not in here):
        raise ValueError(f"segment is {segment}, and the row has the segments {sorted(here)}.")
    return here[segment or min(here)]
