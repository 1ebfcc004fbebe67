"""The largest error against float64 on long rows: `python -m benchmarks.accuracy`."""

import jax
import numpy as np
import rlax
from scipy import signal

import tbgae_jax as tb
from benchmarks.measure import row, table

SETTINGS = [(0.999, 0.999), (0.99999, 1.0), (0.999999, 0.999999), (1.0, tb.LengthAdaptive())]
SHAPES = [(256, 262_144), (1, 2_621_440), (1, 2**24)]


def errors(shape: tuple[int, int], gamma: float, lambda_: float | tb.LengthAdaptive) -> list[str]:
    """Over all rows. Values are uniform in [0, 1], every token is generated, the outcome is 1."""
    values, mask = np.random.default_rng(0).random(shape, np.float32), np.ones(shape, bool)
    plain = lambda_ if isinstance(lambda_, float) else 1 - 1 / (lambda_.alpha * shape[1])
    longer = np.pad(values, ((0, 0), (0, 1)))
    rewards = np.zeros(shape, np.float32)
    rewards[:, -1] = 1
    residuals = rewards + gamma * longer[:, 1:].astype(float) - values
    want = signal.lfilter([1], [1, -gamma * plain], residuals[:, ::-1])[:, ::-1]

    def ours(values: jax.Array, mask: jax.Array, gamma: float, lambda_: float) -> jax.Array:
        fixed = {"clock": "skip_observation", "outcome": 1.0}
        return tb.gae(values, mask, gamma=gamma, lambda_=lambda_, **fixed).advantages

    theirs = jax.vmap(rlax.truncated_generalized_advantage_estimation, (0, None, None, 0))
    results = (
        ours(values, mask, gamma, lambda_),
        jax.jit(ours)(values, mask, gamma, lambda_),
        theirs(rewards, np.full(shape[1], gamma, np.float32), plain, longer),
    )
    return [f"{np.abs(np.asarray(x) - want).max():.0e}" for x in results]


if __name__ == "__main__":
    table("Shape", "γ", "λ", "Python floats", "Traced float32", "rlax")
    for shape in SHAPES:
        for setting in SETTINGS if shape == SHAPES[0] else SETTINGS[-2:]:
            row("{:,} × {:,}".format(*shape), *setting, *errors(shape, *setting))
