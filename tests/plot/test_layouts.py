"""Plots of packed, chained, truncated and reordered layouts show each episode whole."""

import re

import numpy as np
import pytest
from matplotlib.figure import Figure

import tbgae_jax as tb
from tbgae_jax import plot
from tbgae_jax._src.analysis.hop_counts import count_hops
from tests.helpers import oracle, ragged
from tests.helpers.support import CLOCKS, assert_close

RATES = {"gamma": 0.9, "lambda_": 0.8}
EVERYTHING = dict.fromkeys(ragged.OPTIONS, True)
LAYOUTS = {
    "packed": ("one device", EVERYTHING | {"chains": False, "cuts": False, "turns": False}),
    "chained": ("one device", EVERYTHING | {"pack": False, "cuts": False}),
    "zigzag": ("zigzag", EVERYTHING),
    "shuffled": ("shuffled", EVERYTHING),
}


@pytest.fixture
def laid(request):
    placement, options = LAYOUTS[request.param]
    return ragged.lay_out(np.random.default_rng(3), placement, **options)


def parts(laid, episode):
    """The row and the segment of an episode's first token, and of its last."""
    places = (np.argwhere(laid.numbers == x)[0] for x in episode.numbers[[0, -1]])
    ids = np.asarray(laid.layout.segment_ids)
    return [{"row": row, "segment": ids[row, at]} for row, at in places]


@pytest.mark.slow
@pytest.mark.parametrize("laid", LAYOUTS, indirect=True)
@pytest.mark.parametrize("clock", ["all_token", "turn"])
def test_estimate(laid, clock):
    values = laid.table(laid.rng.random)
    for episode in laid.episodes:
        want = ragged.whole_estimate(episode, values, 0 * values, clock, RATES)
        nodes, _ = oracle.hops(range(len(episode.mask)), episode.mask, episode.ends, clock)
        for part in parts(laid, episode):
            given = dict(clock=clock, outcome=laid.outcome, ax=Figure().subplots(), **RATES, **part)
            ax = plot.estimate(laid.spread(values), laid.layout, **given)
            *_, advantages, targets = ax.lines
            assert_close(advantages.get_xdata(), np.flatnonzero(episode.mask))
            assert_close(advantages.get_ydata(), want[0][episode.mask])
            assert_close(targets.get_ydata(), want[1][nodes])
            assert len(episode.mask) - 2 < ax.get_xlim()[1] < len(episode.mask)


@pytest.mark.parametrize("laid", LAYOUTS, indirect=True)
def test_transcript(laid):
    texts = np.char.add(laid.numbers.astype(str), "|")
    for episode in laid.episodes:
        given = dict(clock="turn", outcome=laid.outcome, **RATES, **parts(laid, episode)[1])
        page = plot.transcript(texts, 0.0 * laid.numbers, laid.layout, **given).html
        assert re.findall(r"(\d+)\|</span>", page) == list(map(str, episode.numbers[episode.mask]))
        shown = list(map(int, re.findall(r"(\d+)\|", page)))
        assert shown in (episode.numbers.tolist(), episode.numbers[:-1].tolist())


@pytest.mark.slow
@pytest.mark.parametrize("laid", ["chained", "zigzag"], indirect=True)
def test_hop_counts(laid):
    """What the explorer and the bias are computed from."""

    def describe(x):
        rates = {"gamma": 1, "lambda_": 0.5, "turn_ends": x.ends}
        weights = oracle.terminal_weights(x.mask, clock="all_token", **rates)
        lengths = list(map(len, oracle.groups(x.mask, x.ends, "turn")))
        return lengths, (-np.log2(weights[x.mask])).tolist()

    found = count_hops(laid.layout, ("all_token",))
    found = [(x.turn_lengths.tolist(), x.after["all_token"].tolist()) for x in found]
    assert sorted(found) == sorted(describe(x) for x in laid.episodes if x.mask.any())


def test_rows_that_are_chained_without_segment_ids(ax):
    mask, valid = [[0, 0, 1, 0], [1, 1, 0, 0]], [[0, 1, 1, 0], [1, 1, 1, 0]]
    plot.terminal_weights(tb.Layout(mask, valid=valid, next_segment=[-1, 0]), **RATES, ax=ax)
    for line, clock in zip(ax.lines, CLOCKS, strict=True):
        want = oracle.terminal_weights([1, 1, 0, 0, 1], clock=clock, **RATES)
        assert_close(10 ** line.get_ydata(), want[[0, 1, 4]])
    assert ax.get_xlim() == (-0.5, 4.5)
    with pytest.raises(ValueError, match=r"segment is 2, and the row has the segments \[1\]"):
        plot.terminal_weights(tb.Layout(mask), **RATES, segment=2, ax=ax)
