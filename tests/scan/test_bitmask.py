"""The operations on packed flags, against plain loops."""

import jax
import numpy as np
import pytest

from tbgae_jax._src.scan.bitmask import BitMask

LENGTHS = [1, 8, 32, 33, 63, 96, 2100]
DENSITIES = np.array([[0], [0.002], [0.1], [0.5], [1]])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", LENGTHS)
def test_fill_and_shift(length, reverse):
    on, off = np.random.default_rng(length).random((2, 5, length)) < DENSITIES
    on[0, -1 if reverse else 0] = True  # This state must cross every word.
    filled, shifted, state, previous = np.zeros_like(on), np.zeros_like(on), False, False
    for t in range(length)[:: -1 if reverse else 1]:
        filled[:, t], state = state, on[:, t] | (state & ~off[:, t])
        shifted[:, t], previous = previous, on[:, t]

    @jax.jit
    def run(on, off):
        on, off = BitMask.pack(on), BitMask.pack(off)
        masks = on.fill(off, reverse=reverse), on.shift(reverse=reverse)
        return [(x.unpack(), x.count()[:, 0]) for x in masks]

    expected = [(x, x.sum(-1)) for x in (filled, shifted)]
    np.testing.assert_equal(jax.device_get(run(on, off)), expected)


@pytest.mark.parametrize("length", LENGTHS)
def test_counting_and_finding(length):
    flags = np.random.default_rng(length).random((5, length)) < DENSITIES
    indices = np.tile(np.arange(length + 1, dtype=np.int32), (5, 1))

    @jax.jit
    def run(flags):
        mask = BitMask.pack(flags)
        edges = mask.find_edge(last=False), mask.find_edge(last=True)
        return mask.count_before(indices), mask.count_before(), mask.nonzero(length + 1), *edges

    for row, counts, all_counts, nonzero, first, last in zip(flags, *run(flags), strict=True):
        expected = np.flatnonzero(row).tolist()
        assert counts.tolist() == [*all_counts.tolist(), row.sum()] == [0, *np.cumsum(row)]
        assert nonzero.tolist() == expected + [length] * (length + 1 - row.sum())
        assert (first, last) == (min(expected, default=length), max(expected, default=-1))
