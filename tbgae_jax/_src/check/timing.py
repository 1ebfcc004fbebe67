"""Times `gae` beside the programs that one would write without it."""

import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from tbgae_jax._src.estimators.gae import gae

GAMMA, LAMBDA = 0.99, 0.95
BYTES_PER_TOKEN = 17
"""Each program reads rewards, values and a mask, and writes two results."""


def library(rewards: Array, values: Array, action_mask: Array) -> tuple[Array, Array]:
    """Skip-observation GAE with `gae`."""
    return gae(
        values, action_mask, rewards=rewards, clock="skip_observation", gamma=GAMMA, lambda_=LAMBDA
    )


def sequential_scan(rewards: Array, values: Array, action_mask: Array) -> tuple[Array, Array]:
    """The same as one `lax.scan` over time."""

    def step(carry: Array, token: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, value, generated = token
        target = reward + carry
        passed = GAMMA * ((1 - LAMBDA) * value + LAMBDA * target)
        return jnp.where(generated, passed, carry), jnp.where(generated, target, 0)

    tokens = rewards.T, values.T, action_mask.T
    targets = lax.scan(step, jnp.zeros_like(values[:, 0]), tokens, reverse=True)[1].T
    return jnp.where(action_mask, targets - values, 0), targets


def scan_per_token(rewards: Array, values: Array, action_mask: Array) -> tuple[Array, Array]:
    """The same as one `associative_scan` over every token."""
    slope = jnp.where(action_mask, GAMMA * LAMBDA, 1)
    offset = jnp.where(action_mask, GAMMA * ((1 - LAMBDA) * values + LAMBDA * rewards), 0)
    _, carried = lax.associative_scan(
        lambda a, b: (a[0] * b[0], b[1] + b[0] * a[1]), (slope, offset), reverse=True, axis=1
    )
    targets = jnp.where(action_mask, rewards + jnp.pad(carried[:, 1:], ((0, 0), (0, 1))), 0)
    return jnp.where(action_mask, targets - values, 0), targets


def copy(rewards: Array, values: Array, action_mask: Array) -> tuple[Array, Array]:
    """The memory floor: one elementwise pass with the same inputs and results."""
    return jnp.where(action_mask, rewards - values, 0), jnp.where(action_mask, rewards + values, 0)


PROGRAMS = {
    "tb.gae": library,
    "sequential scan": sequential_scan,
    "associative_scan per token": scan_per_token,
    "copy": copy,
}


def median_seconds(shape: tuple[int, int]) -> Iterator[tuple[str, float]]:
    """Each program's name and time, on a batch whose rows are split over all devices."""

    def make_batch() -> tuple[Array, Array, Array]:
        values = jax.random.uniform(jax.random.key(0), shape, jnp.float32)
        mask = lax.broadcasted_iota(jnp.int32, shape, 1) % 500 > 300
        return jnp.where(mask, values / 100, 0), values, mask

    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,))
    batch = jax.jit(make_batch, out_shardings=NamedSharding(mesh, PartitionSpec("rows")))()
    for name, function in PROGRAMS.items():
        program, marks = jax.jit(function), []
        for _ in range(9):  # The same count in every process. The first run compiles.
            jax.block_until_ready(program(*batch))
            marks.append(time.perf_counter())
        yield name, float(np.median(np.diff(marks)))
