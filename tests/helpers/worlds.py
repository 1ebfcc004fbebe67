"""Simulated agents whose policy gradient is known exactly, under every estimator.

Each generated token is a coin, ±1, that adds its weight to the outcome. Outcomes, values and
advantages are linear in the coins and in some Gaussian noise, so an episode's gradient is a
quadratic form, with a closed form for its mean and variance.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from tests.helpers import oracle
from tests.helpers.support import CLOCKS

TURNS, TOKENS, BATCH_SIZE = 6, 8, 64
MASK = np.tile([True] * TOKENS + [False] * 3, TURNS)
AT = np.flatnonzero(MASK)
LAMBDAS = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98, 1.0)


@functools.cache
def linear_maps():
    """`[clock, λ, token, T + 1]`: each advantage's share of each value, and of the outcome."""
    basis = np.eye(len(MASK) + 1)
    call = dict(action_mask=np.tile(MASK, (len(basis), 1)), outcome=basis[:, -1], gamma=1.0)
    grid = [
        [oracle.gae(basis[:, :-1], clock=c, lambda_=x, **call) for x in LAMBDAS] for c in CLOCKS
    ]
    return np.array(grid)[:, :, 0, :, AT].transpose(1, 2, 0, 3)


class World(NamedTuple):
    """`mixing` maps the coins, then the noise, to the values, then the outcome.

    A token's score along direction k is its coin times `features[k]`.
    """

    mixing: np.ndarray
    features: np.ndarray

    def sample(self, rng, episodes):
        """Values, outcomes and scores."""
        draws = rng.normal(size=(episodes, self.mixing.shape[1]))
        draws[:, : len(AT)] = np.sign(draws[:, : len(AT)])
        scores = np.zeros((len(self.features), episodes, len(MASK)))
        scores[..., AT] = self.features[:, None] * draws[:, : len(AT)]
        mixed = draws @ self.mixing.T
        return mixed[:, :-1], mixed[:, -1], scores

    def compute_moments(self):
        """Each setting's mean gradient and total variance, and the true gradient."""
        forms = self.features[..., None] * (linear_maps() @ self.mixing)[:, :, None]
        coins, noise = np.split(forms, [len(AT)], -1)
        mean, m = np.trace(coins, axis1=-2, axis2=-1), self.features @ self.mixing[-1, : len(AT)]
        pairs = np.triu(coins + coins.swapaxes(-1, -2), 1)
        return mean, (pairs**2).sum((2, 3, 4)) + (noise**2).sum((2, 3, 4)), m

    def truth(self):
        """Signal, noise and error, each `[clock, λ]`."""
        mean, variance, m = self.compute_moments()
        error = ((mean - m) ** 2).sum(-1) + variance / BATCH_SIZE
        return mean @ m / (m @ m), variance / (m @ m), error / (m @ m)

    def compute_misalignment(self, sample_count):
        """1 − cos² of a mean over `sample_count` episodes, `[clock, λ]`."""
        mean, variance, m = self.compute_moments()
        return 1 - (mean @ m) ** 2 / (m @ m) / ((mean**2).sum(-1) + variance / sample_count)


def make_world(matter, seen, critic_noise, directions=4):
    """The last `matter` tokens of each turn count, and the critic sees each when `seen` says."""
    weights = (np.arange(len(AT)) % TOKENS >= TOKENS - matter) / np.sqrt(TURNS * matter)
    turn_end = AT[TOKENS - 1 :: TOKENS].repeat(TOKENS)
    last_blind = {"at once": AT, "after the turn": turn_end, "never": AT + len(MASK)}[seen]
    known = np.arange(len(MASK) + 1)[:, None] > last_blind
    known[-1] = True
    noise = np.diag([critic_noise] * len(MASK) + [0.3])
    features = np.random.default_rng(0).normal(1, 1, (directions, len(AT)))
    return World(np.hstack([known * weights, noise]), features)


WORLDS = {
    x: make_world(*x)
    for x in itertools.product((1, 3, 8), ("at once", "after the turn", "never"), (0.03, 0.3))
}
