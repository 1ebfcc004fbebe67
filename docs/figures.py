"""Draws the pictures of the README and of plots.md: `python -m docs.figures`."""

import matplotlib.pyplot as plt
import numpy as np

import tbgae_jax as tb
from tbgae_jax import plot
from tests.helpers.real import real_masks
from tests.helpers.support import ROOT, run_page

mask, page = real_masks()[2], run_page("choosing.md")
values = np.clip(0.4 + np.random.default_rng(0).normal(0, 0.005, len(mask)).cumsum(), 0, 1)
wide = plt.subplots(figsize=(9, 2.6), layout="constrained")[1]
pictures = {
    "episode": plot.terminal_weights(mask, gamma=1.0, lambda_=0.95, ax=wide),
    "estimate": plot.estimate(values, mask, clock="turn", gamma=1.0, lambda_=0.8, outcome=1.0),
    "heatmap": plot.heatmap(mask, clock="skip_observation"),
    "bias_variance": plot.bias_variance(tb.Layout(mask), gamma=1.0),
    "gradient_error": plot.gradient_error(page["result"]),
}
wide.set_ylabel("The outcome's weight")
for name, ax in pictures.items():
    ax.figure.savefig(ROOT / "docs" / "images" / f"{name}.png", dpi=100)
