"""Chooses the size of a batch, and a row for each part."""

import bisect
import heapq
import math
import operator
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tbgae_jax._src.data.spans import Part
from tbgae_jax._src.inputs.arrays import MAX_LENGTH

_MANY_PARTS = 16
"""From here on a packed batch has its shape rounded, so that a model seldom compiles again."""

_MOST_SLOTS = 1.29
"""Per token, in a steady shape. Rounding T alone may cost 1.25."""


class Plan(NamedTuple):
    """The indices of the parts in each row, in order, and the batch's T and S."""

    rows: list[list[int]]
    length: int
    segments: int


def plan_rows(
    parts: list[Part],
    *,
    pack: bool,
    length: int | None,
    rows: int | None,
    segments: int | None,
    row_multiple: int,
) -> Plan:
    """Follows `collate`'s options, or refuses with the size that the batch needs."""
    for name, x in dict(rows=rows, segments=segments, row_multiple=row_multiple).items():
        if x is not None and operator.index(x) < 1:
            raise ValueError(f"{name} is {x}; expected 1 or more.")
    if rows is not None and rows % row_multiple:
        raise ValueError(f"rows is {rows}; expected a multiple of row_multiple, {row_multiple}.")
    sizes, is_free = [part.size for part in parts], length is None and segments is None
    length = _row_length(parts, length)
    members = _best_fit(sizes, length, segments) if pack else [[i] for i in range(len(parts))]
    least_segments = 1
    if rows is None and pack and len(parts) >= _MANY_PARTS:
        rows = _round_up(len(members), row_multiple)
        if is_free:
            rows, length = _steady_shape(sizes, rows, length, row_multiple)
            members = _best_fit(sizes, length, None)
        least_segments = -(-3 * len(parts) // rows)
    needed = len(members) + -len(members) % row_multiple
    if rows is not None and pack and (even := _spread(sizes, length, rows, segments)):
        members = even
    elif rows is not None and needed > rows:
        fixes = f"rows={needed}"
        if pack and len(unlimited := _best_fit(sizes, length, None)) <= rows:
            fixes += f", or segments={max(map(len, unlimited))}"
        raise ValueError(f"The batch does not fit in rows={rows} of {length:,}; it needs {fixes}.")
    members += [[]] * ((rows or needed) - len(members))
    most = max([least_segments, *map(len, members)])
    return Plan(members, length, segments or 1 << (most - 1).bit_length())


def _steady_shape(sizes: list[int], rows: int, length: int, row_multiple: int) -> tuple[int, int]:
    """A B and a T that other batches of such episodes will share, or else `rows` and `length`.

    B is a power of two, so small changes in the batch leave it alone. It keeps room in a row for a
    part four standard deviations above the mean, since the longest part varies too much.
    """
    longest = max(max(sizes), statistics.fmean(sizes) + 4 * statistics.pstdev(sizes), 1)
    most = 1 << max(int(1.25 * sum(sizes) / longest), 1).bit_length() - 1
    step = math.gcd(length, 1024)  # A mesh that divides `length` divides the new one too.
    for steady in (_round_up(x, row_multiple) for x in (most, max(most // 2, 1))):
        longer = _round_up(max(*sizes, sum(sizes) // steady, 1), step)
        while len(_best_fit(sizes, longer, None)) > steady:
            longer = _round_up(longer + 1, step)
        if steady * longer <= _MOST_SLOTS * sum(sizes) and longer <= min(3 * length, MAX_LENGTH):
            return steady, longer
    return rows, length


def _round_up(size: int, multiple: int) -> int:
    """To 8, 10, 12, 14, 16, 20, 24 and so on, and then to a multiple."""
    size += -size % (1 << max(size.bit_length() - 3, 0))
    return size + -size % multiple


def _row_length(parts: list[Part], length: int | None) -> int:
    longest = max(parts, key=lambda part: part.size, default=Part(0, [], 0))
    if length is None:
        power = 1 << (max(longest.size, 32) - 1).bit_length()
        length = min(power * 3 // 4 if 32 < longest.size <= power * 3 // 4 else power, MAX_LENGTH)
    if not 0 <= operator.index(length) <= MAX_LENGTH:
        raise ValueError(f"length is {length:,}; expected 0 to {MAX_LENGTH:,}.")
    if longest.size > length:
        fix = (
            "Raise length, or split"
            if longest.size <= MAX_LENGTH
            else f"The limit is {MAX_LENGTH:,}, so split"
        )
        raise ValueError(
            f"Episode {longest.episode} has {longest.size:,} tokens in one part, and rows have "
            f"{length:,}. {fix} it with 'context' spans and chains=True."
        )
    return length


def _sort_longest_first(sizes: list[int]) -> Iterator[tuple[int, int]]:
    """Each index and its size. Equal sizes keep their order."""
    array = np.array(sizes, int)
    order = np.argsort(-array, kind="stable")
    return zip(order.tolist(), array[order].tolist(), strict=True)


def _best_fit(sizes: list[int], length: int, most: int | None) -> list[list[int]]:
    """Longest first, each where it fits most tightly, with at most `most` parts per row."""
    rows: list[list[int]] = []
    open_rows: dict[int, list[int]] = {}  # A heap of rows for each number of free positions.
    free_sizes: list[int] = []  # Its keys, in order.
    for i, size in _sort_longest_first(sizes):
        index = bisect.bisect_left(free_sizes, size)
        if index < len(free_sizes):
            free = free_sizes[index]
            row = heapq.heappop(open_rows[free])
            if not open_rows[free]:
                del open_rows[free], free_sizes[index]
        else:
            free, row = length, len(rows)
            rows.append([])
        rows[row].append(i)
        if len(rows[row]) != most:
            if (free := free - size) not in open_rows:
                bisect.insort(free_sizes, free)
            heapq.heappush(open_rows.setdefault(free, []), row)
    return rows


def _spread(sizes: list[int], length: int, rows: int, most: int | None) -> list[list[int]] | None:
    """Longest first, each into the emptiest row. That evens out the work of devices."""
    members: list[list[int]] = [[] for _ in range(rows)]
    loads = [(0, row) for row in range(rows)]
    for i, size in _sort_longest_first(sizes):
        if not loads or loads[0][0] + size > length:
            return None
        load, row = heapq.heappop(loads)
        members[row].append(i)
        if len(members[row]) != most:
            heapq.heappush(loads, (load + size, row))
    return members
