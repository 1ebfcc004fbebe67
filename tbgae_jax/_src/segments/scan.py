"""`segment_scan`: an affine recurrence along each chain, and its common special cases."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tbgae_jax._src.inputs.masks import nan_where
from tbgae_jax._src.scan import axis
from tbgae_jax._src.scan.affine import Affine, AffineRow
from tbgae_jax._src.scan.backends import Scan, scan_row
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.segments.reduce import propagate_rows
from tbgae_jax._src.segments.table import SegmentTable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurrence:
    """`y[t] = added[t] + map[t - 1](y[t - 1])` along each chain, or from t + 1 if `reverse`.

    Attributes:
        step: Gives a position's map from its `inputs`, as in `AffineRow`. It has no `reset`.
        resets: The positions whose map ignores its input.
        added: `[..., T]`, read only on the booleans `added_mask` if that is given. None is 0.
        inclusive: The result is `map[t](y[t])` instead of `y[t]`.
    """

    step: Callable[..., Affine] = dataclasses.field(metadata={"static": True})
    inputs: tuple[Any, ...]
    resets: Any = None
    added: Any = None
    added_mask: Any = None
    reverse: bool = jax.tree.static(default=False)
    inclusive: bool = jax.tree.static(default=False)

    def get_added(self) -> Any:
        """`added`, with 0 off its mask."""
        return self.added if self.added_mask is None else jnp.where(self.added_mask, self.added, 0)


def segment_scan(
    table: SegmentTable,
    recurrence: Recurrence,
    *,
    initial: Array | None = None,
    mask: BitMask | None = None,
    invalid: Array | None = None,
) -> Array:
    """The result of `recurrence` at each position.

    Args:
        initial: `[..., C, S]`. What enters each chain of a reverse scan, read at its final piece.
        mask: The result is 0 off it.
        invalid: `[..., C, 1]`. The result is NaN in each flagged chunk's row and linked parts.
    """
    carry = None if initial is None else jnp.where(table.ends_chain, initial, 0)
    if table.ids is not None and carry is not None:
        recurrence, carry = _add_at_entries(table, recurrence, carry), None
    scan = _scan_chunks(table, recurrence)

    summaries = _summarize(table, recurrence, scan, carry) if table.has_carries else None
    summaries, invalid = table.chunks.gather((summaries, invalid))
    if summaries is not None:
        incoming = table.compute_carries(summaries, recurrence.reverse)
        if table.ids is not None and table.links is not None:  # There is one for each piece.
            recurrence = _add_at_entries(table, recurrence, incoming)
            scan = _scan_chunks(table, recurrence)
        else:
            carry = incoming if carry is None else carry + incoming
    invalid_mask = None if invalid is None else propagate_rows(table, invalid)
    return scan.solve(carry, _compute_result, *_pack_inputs(table, recurrence), mask, invalid_mask)


def segment_cumsum(
    table: SegmentTable, flags: BitMask, *, reverse: bool = False, inclusive: bool = False
) -> Array:
    """The number of `flags` before each position in its chain, or after it if `reverse`."""
    return segment_scan(table, Recurrence(add_flag, (flags,), reverse=reverse, inclusive=inclusive))


def forward_fill_values(
    table: SegmentTable, x: Array, flags: BitMask, *, reverse: bool = False, inclusive: bool = False
) -> Array:
    """`x` at the nearest flag before each position in its chain, or after it, or else 0."""
    recurrence = Recurrence(add_masked, (x, flags), flags, reverse=reverse, inclusive=inclusive)
    return segment_scan(table, recurrence)


def add_flag(flag: Array) -> Affine:
    """The step that counts flags."""
    return Affine(flag.astype(jnp.int32))


def add_masked(x: Array, flag: Array) -> Affine:
    """The step that sums `x` over the flagged positions."""
    return Affine(jnp.where(flag, x, 0))


def _add_at_entries(table: SegmentTable, recurrence: Recurrence, carries: Array) -> Recurrence:
    """A row takes only one carry, so those of packed pieces become part of `added`."""
    added = recurrence.get_added()
    if added is None:
        added = jnp.zeros_like(carries, shape=(*carries.shape[:-1], table.starts.length))
    added = axis.scatter(added, table.get_entries(recurrence.reverse), carries, "add")
    return dataclasses.replace(recurrence, added=added, added_mask=None)


def _scan_chunks(table: SegmentTable, recurrence: Recurrence) -> Scan:
    inputs = _pack_inputs(table, recurrence)
    row = AffineRow(_build_map, inputs, table.starts.length, recurrence.reverse)
    return scan_row(row, table.implementation)


def _pack_inputs(table: SegmentTable, recurrence: Recurrence) -> tuple[Recurrence, BitMask | None]:
    """The inputs of `_build_map`."""
    added_mask = jax.tree.map(BitMask.pack, recurrence.added_mask)
    boundaries = None if table.ids is None else table.get_boundaries(recurrence.reverse)
    return dataclasses.replace(recurrence, added_mask=added_mask), boundaries


def _summarize(table: SegmentTable, recurrence: Recurrence, scan: Scan, carry: Any) -> Affine:
    """Each chunk as one map, or with links each piece."""
    if table.links is None or table.ids is None:
        return scan.get_total().add_to_input(carry)
    maps = scan.get_prefixes(table.get_entries(not recurrence.reverse))
    has_reset = recurrence.resets and table.count_in_pieces(recurrence.resets) > 0
    return maps._replace(reset=has_reset).keep_where(table.last >= 0)


def _build_map(recurrence: Recurrence, is_boundary: Array | None) -> Affine:
    step = recurrence.step(*recurrence.inputs).add_reset(recurrence.resets)
    return step.add_to_input(recurrence.get_added()).add_reset(is_boundary)


def _compute_result(
    carry: Array, recurrence: Recurrence, is_boundary: Any, mask: Any, invalid_mask: Any
) -> Array:
    if recurrence.inclusive:
        y = _build_map(recurrence, is_boundary)(carry)
    else:
        y = carry if is_boundary is None else jnp.where(is_boundary, 0, carry)
        y = y if recurrence.added is None else y + recurrence.get_added()
    y = y if invalid_mask is None else nan_where(invalid_mask, y)
    return y if mask is None else jnp.where(mask, y, 0)
