"""The explorer, driven through its controls."""

import re
from unittest import mock

import ipywidgets
import numpy as np
import pytest
from matplotlib.figure import Figure

import tbgae_jax as tb
from tbgae_jax import plot
from tests.helpers import oracle
from tests.helpers.support import CLOCKS, assert_close

SHORT = [("prompt", 2), ("generated", 2), ("tool", 3), ("generated", 1)]
LONG = [("prompt", 5), ("generated", 3), ("context", 4), ("tool", 9), *[("generated", 4)] * 2]
WHOLE = [  # The mask, and each turn's first and last token.
    ([1, 1, 0, 0, 0, 1], [0, 5], [1, 5]),
    ([1] * 3 + [0] * 9 + [1] * 8, [0, 12, 16], [2, 15, 19]),
]
BATCH = tb.collate([SHORT, LONG], chains=True, pack=True)
LAYOUT = tb.Layout.from_batch(BATCH)


@pytest.fixture
def explorer():
    """The widget's children, and the figure that it saves."""
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
        box = plot.explorer(LAYOUT, episode_index=BATCH["episode_index"])
    return *box.children, save.call_args.args[0]


def cells(table):
    """Each clock's credit, bias, variance and matching setting."""
    found = np.reshape(re.findall("<td.*?>(.*?)</td>", table.value), (-1, 5))
    return dict(zip(CLOCKS, found[1:, 1:].tolist(), strict=True))


def test_credit_follows_the_controls(explorer):
    episode, clock, gamma, lambda_, picture, _, figure = explorer
    gamma.value, lambda_.value, firsts = 0.99, 0.9, []
    for episode.value, (mask, starts, lasts) in enumerate(WHOLE):
        ends = np.isin(np.arange(len(mask)), lasts)
        rates = {"gamma": 0.99, "lambda_": 0.9, "turn_ends": ends}
        want = np.array([oracle.terminal_weights(mask, clock=c, **rates)[starts] for c in CLOCKS])
        assert_close([10 ** line.get_ydata() for line in figure.axes[0].lines], want)
        firsts.append(want[:, 0])
    *lines, ring = figure.axes[1].lines
    assert_close([10 ** line.get_ydata() for line in lines], np.sort(firsts, 0).T)
    before, clock.value = picture.value, "all_token"
    assert_close(10 ** np.array(ring.get_ydata()), firsts[1][:1])
    assert picture.value != before
    assert picture.value[:4] == b"\x89PNG"


def test_the_table(explorer):
    _, _, gamma, _, _, table, _ = explorer
    for clock, (_, *numbers, match) in cells(table).items():
        shown = float(match.removeprefix("γ = 1, λ = "))
        each = [
            oracle.terminal_weights(
                x, clock=clock, gamma=1, lambda_=shown, turn_ends=np.isin(range(len(x)), lasts)
            )
            for x, _, lasts in WHOLE
        ]
        assert_close(each[0][0] * each[1][0], 0.95 * 0.95**2)
        want = tb.bias_variance(LAYOUT, clock=clock, gamma=1.0, lambdas=[0.95])
        assert_close(np.float32(numbers), np.ravel(want), 1e-3)
    gamma.value = 0.5
    assert cells(table)["all_token"][-1].startswith("γ = 1, λ = 0.911")


def test_the_controls_reach_the_ends_and_any_value(explorer):
    *_, lambda_, _, table, _ = explorer
    slider, field = lambda_.children
    for end in (0, 1):
        slider.value = end * slider.max
        assert cells(table)["turn"][0] == str(end)
    for field.value in (0.9995, 0.99987):
        assert f"λ = {field.value}</b>" in table.value
        assert 0.6 * slider.max < slider.value < slider.max
    assert field.value == 0.99987


def test_live_draws_any_plot():
    slider = ipywidgets.IntSlider(3)
    _, picture = plot.live(plot.diagram, observations=slider).children
    before, slider.value = picture.value, 0
    assert picture.value != before


def test_joined_batches_show_every_episode():
    batches = [tb.collate([[("generated", n)]], length=4) for n in (1, 3)]
    batch = {name: np.concatenate([x[name] for x in batches]) for name in batches[0]}
    box = plot.explorer(tb.Layout.from_batch(batch), episode_index=batch["episode_index"])
    dropdown = box.children[0]
    labels = [label for label, _ in dropdown.options]
    assert labels == ["0: 1 turn, 1 generated", "0 (2): 1 turn, 3 generated"]


def test_a_matching_lambda_is_rounded_neither_to_0_nor_to_1():
    mask = [1] + [0] * 9999 + [1]
    _, clock, _, lambda_, _, table = plot.explorer(mask, lambda_=0.9999).children
    assert cells(table)["all_token"][-1] == "γ = 1, λ = 0.99999999"
    clock.value, lambda_.value = "all_token", 0.1
    assert cells(table)["turn"][-1] == "γ = 1, λ = 1e-10000"


def test_a_page_with_no_kernel_gets_the_picture_and_the_table():
    page = plot.explorer(LAYOUT, critic_share=0.25)._repr_mimebundle_()["text/html"]
    assert 'src="data:image/png;base64,iVBOR' in page
    assert "Means over all 2 episodes" in page
    assert "critic_share = 0.25" in page
