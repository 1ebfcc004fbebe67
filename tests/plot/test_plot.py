"""What the pictures show."""

import html.parser
import re
import subprocess
import sys
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_rgb

import tbgae_jax as tb
from tbgae_jax import plot
from tbgae_jax._src.analysis.recommendation import Setting
from tests.helpers import oracle, real
from tests.helpers.chat import byte_tokenizer, sentencepiece_tokenizer
from tests.helpers.support import CLOCKS, assert_close

RATES = {"gamma": 0.9, "lambda_": 0.8}
MASK = np.array([[1, 1, 1, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0, 1]])


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_diagram(ax):
    assert plot.diagram(ax=ax) is ax
    assert {"0.1393", "0.3732", "0.7200", "0.61", "0.41", "Under the turn clock"} <= set(texts(ax))
    assert texts(ax).count("0.81") == 1
    assert texts(ax).count("γλ") == 6 + 3 + 1


def test_diagram_folds_observations_and_refuses_long_episodes(ax):
    plot.diagram(observations=1000, ax=ax)
    assert {"o1000", f"{0.72**1003:.1e}".replace(".0", "")} <= set(texts(ax))
    with pytest.raises(ValueError, match="50 cells"):
        plot.diagram(np.zeros(50), np.ones(50), outcome=1.0, ax=ax)


@pytest.mark.parametrize("observations", [0, 3])
def test_diagram_is_legible_on_a_dark_style(observations):
    with plt.style.context("dark_background"):
        ax = plot.diagram(observations=observations)
        ax.figure.draw_without_rendering()
    plt.close(ax.figure)
    assert all(to_rgb(text.get_color()) == (1, 1, 1) for text in ax.texts)
    arcs = [
        x.get_path().transformed(ax.transData) for x in ax.patches if hasattr(x, "get_arrowstyle")
    ]
    for box in (text.get_window_extent() for text in ax.texts):
        assert box.x0 > 0
        assert not any(arc.get_extents().overlaps(box) for arc in arcs)


def test_terminal_weights(ax):
    plot.terminal_weights(MASK, **RATES, row=1, ax=ax)
    for line, clock in zip(ax.lines, CLOCKS, strict=True):
        want = oracle.terminal_weights(MASK[1], clock=clock, **RATES)
        assert_close(10 ** line.get_ydata(), want[line.get_xdata().astype(int)])
        assert line.get_color() == plot.COLORS[clock]
    with pytest.raises(ValueError, match="row is 2"):
        plot.terminal_weights(MASK, **RATES, row=2, ax=ax)


def test_a_long_row_is_thinned_but_keeps_its_range(ax):
    mask = np.arange(262_144) % 524 > 330
    plot.terminal_weights(mask, **RATES, ax=ax)
    assert all(len(line.get_xdata()) < 5000 for line in ax.lines)
    assert_close(ax.lines[2].get_ydata()[[0, -1]], [499 * np.log10(0.72), 0], 1e-4)


def test_estimate_breaks_between_episodes(ax):
    case = {"values": np.arange(7) / 7, "action_mask": MASK[1], "clock": "turn", **RATES}
    case |= {"segment_ids": np.array([1, 1, 1, 1, 2, 2, 2]), "outcome": [1.0, 2.0]}
    lines = {line.get_label(): line.get_ydata() for line in plot.estimate(**case, ax=ax).lines}
    for name, want in zip(("Advantage A", "Target U"), oracle.gae(**case), strict=True):
        np.testing.assert_allclose(lines[name], np.insert(want[MASK[1] > 0], 2, np.nan), atol=1e-6)


def test_heatmap_does_not_underflow(ax):
    mask = real.padded("right")["action_mask"]
    plot.heatmap(mask, clock="all_token", gammas=[1], lambdas=[0, 0.95, 1], ax=ax)
    hops = np.mean([np.ptp(np.flatnonzero(row)) for row in mask])
    assert_close(ax.images[0].get_array().data, [[-100, hops * np.log10(0.95), 0]])
    assert texts(ax) == ["0", f"{0.95**hops:.1e}", "1"]


def test_a_fine_heatmap_keeps_two_digits_inside_each_cell(ax):
    rates = [0.0041, *np.linspace(0.9, 1, 13)]
    plot.heatmap(MASK[1], clock="turn", gammas=rates, lambdas=np.sqrt(rates), ax=ax)
    want = np.outer(rates, np.sqrt(rates)).ravel() ** 2
    assert [float(x) for x in texts(ax)] == [float(f"{x:.1e}") for x in want]
    ax.figure.draw_without_rendering()
    assert max(x.get_window_extent().width for x in ax.texts) < ax.bbox.width / len(rates)


@pytest.mark.parametrize("lambda_", [0.99, 0.1, 1e-30])
def test_log_axes_have_ticks_between_a_tenth_and_one(ax, lambda_):
    plot.terminal_weights(MASK, gamma=1, lambda_=lambda_, ax=ax)
    labels = np.array([float(x.get_text()) for x in ax.get_yticklabels()])
    np.testing.assert_allclose(labels, 10 ** ax.get_yticks())
    assert ((labels > 0.1) & (labels < 1)).any()


def test_bias_variance_labels_each_curve_with_its_own_lambdas(ax):
    lambdas = [0, 0.5, 0.9, 1]
    plot.bias_variance(MASK, gamma=0.99, lambdas=lambdas, ax=ax)
    for line, clock in zip(ax.lines, CLOCKS, strict=True):
        bias, variance = tb.bias_variance(MASK, clock=clock, gamma=0.99, lambdas=lambdas)
        assert_close(line.get_xydata(), np.c_[variance, bias])
        labels = [x for x in ax.texts if x.get_color() == plot.COLORS[clock]]
        assert len(labels) >= 3
        for label in labels:
            assert_close(
                np.array(label.xy), line.get_xydata()[lambdas.index(float(label.get_text()[4:]))]
            )


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_transcript_keeps_characters_whole(make):
    tokenizer, text = make(), "to 東京 ✅ or \N{REPLACEMENT CHARACTER} x."
    ids = np.array([*tokenizer.encode(text), -1])
    setting = {"clock": "turn", "outcome": 1, "tokenizer": tokenizer, **RATES}
    page = plot.transcript(ids, 0.0 * ids, np.arange(len(ids)) > 2, **setting).html
    assert re.sub("<.*?>", "", page.split("<hr>")[1]) == text
    assert ">東</span>" in page


def test_transcript_keeps_text_as_text():
    tokens = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "&amp; {body} $x$"]
    page = plot.transcript(tokens, [0.0] * 4, [0, 1, 1, 0], clock="turn", outcome=1, **RATES)
    tags, text = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(page._repr_html_())
    assert tags == {"div", "span", "hr"}
    assert text[-3:] == tokens
    with pytest.raises(ValueError, match="tokens has 1 entries"):
        plot.transcript(["a"], [0.0] * 2, [1, 1], clock="turn", outcome=1, **RATES)


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['matplotlib'] = None; import tbgae_jax.plot"
    assert (
        "plot extra"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_transcripts_are_labelled_and_can_share_a_scale():
    call = dict(clock="turn", gamma=1.0, lambda_=0.5)
    page = plot.transcript("ab", [0, 0], [1, 1], outcome=1.0, scale=2.0, **call).html
    assert "Turn clock, γ = 1, λ = 0.5" in page
    assert '0.35)">a<' in page
    assert "Every advantage is 0" in plot.transcript("ab", [0, 0], [1, 1], outcome=0.0, **call).html


@pytest.mark.parametrize(("too_few", "title"), [(False, "The error of one"), (True, "Too few")])
def test_the_error_of_one_update_marks_no_setting(too_few, title):
    def make_result(*error):
        return tb.GradientError(0, 0, 0, np.array(error), np.ones(3), np.full(3, too_few))

    results = {"turn": make_result(1, 3, 4), r"_$\mine$": make_result(5, 2, 4)}
    ax = plot.gradient_error(results, lambdas=[0.9, 0.5, 1.0])
    ax.figure.canvas.draw()
    assert ax.get_title().startswith(title)
    assert [x.get_ydata().tolist() for x in ax.lines] == [[3, 1, 4], [2, 5, 4]]
    assert [x.get_text() for x in ax.get_legend().texts] == ["Turn", r"_\$\mine\$"]


@pytest.mark.parametrize("status", ["measured", "too_few_episodes"])
def test_a_recommendation_is_drawn_with_its_verdict_and_its_ties(ax, status):
    rows = [("turn", 0.9, 0.1, True), ("all_token", 0.5, 0.2, True), ("turn", 0.5, 0.3, False)]
    settings = [Setting(*x[:3], 0.01, x[3]) for x in [*rows, ("all_token", 0.9, 0.4, False)]]
    plot.gradient_error(tb.Recommendation("turn", 0.9, status, settings, {}, "Verdict"), ax=ax)
    assert ax.get_title() == "Verdict"
    expected = [[[0, 0.2], [1, 0.4]], [[0, 0.3], [1, 0.1]], [[1, 0.1], [0, 0.2]]]
    assert [x.get_xydata().tolist() for x in ax.lines] == expected[: 2 + (status == "measured")]


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_undecodable_tokens_are_decoded_a_bounded_number_of_times(make):
    tokenizer = make()
    *_, last_byte = east = tokenizer.encode("東")
    setting = {"clock": "turn", "outcome": 1, "tokenizer": tokenizer, **RATES}
    for count in (15, 16, 17, 1000):
        ids = np.array([last_byte] * count + east + tokenizer.encode("x"))
        with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
            page = plot.transcript(ids, 0.0 * ids, ids >= 0, **setting).html
        assert re.sub("<.*?>", "", page.split("<hr>")[1]) == tokenizer.decode(ids)
        assert sum(len(x.args[0]) for x in decode.call_args_list) < 30 * len(ids)
