"""Derivatives against finite differences of the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.cases import EVERYTHING, random_case
from tests.helpers.support import CLOCKS, assert_close, make_mesh

NUMBERS = ("values", "rewards", "outcome", "next_value", "next_advantage", "gamma", "lambda_")
pytestmark = pytest.mark.usefixtures("x64")


def check_gradient(estimate, case, reference=oracle.gae):
    """Along a random direction in each argument, at γ and λ inside [0, 1] and on its ends."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(2, *case["values"].shape))

    def loss(function, numbers):
        advantages, targets = function(**case | numbers)
        return (weights[0] * advantages + weights[1] * targets).sum()

    gradient = jax.jit(jax.grad(lambda x: loss(lambda **k: estimate(**k, stop_gradient=False), x)))
    for gamma, lambda_ in [(0.9, 0.8), (0.0, 0.5), (0.5, 0.0), (1.0, 1.0), (0.0, 0.0)]:
        point = {name: case[name] for name in NUMBERS if name in case}
        point |= {"gamma": np.float64(gamma), "lambda_": np.float64(lambda_)}
        for name, got in gradient(point).items():
            step = 1e-6 * rng.normal(size=got.shape)
            up, down = (loss(reference, point | {name: point[name] + s}) for s in (step, -step))
            np.testing.assert_allclose((got * step).sum(), (up - down) / 2, 1e-6, 1e-12, False)


def a_case(clock, features=EVERYTHING, shape=(6, 32)):
    return random_case(np.random.default_rng(4), shape, clock, features, dtype=np.float64)


@pytest.mark.parametrize("clock", CLOCKS)
def test_reverse_mode_with_junk_in_masked_slots(clock):
    check_gradient(tb.gae, a_case(clock, shape=(6, 75)))


def test_on_the_accelerator_branches(as_on_accelerator):
    check_gradient(tb.gae, a_case("turn", EVERYTHING - {"segment_ids"}, (6, 75)))


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_through_shards(explicit):
    mesh = make_mesh((2, 2), explicit=explicit)

    def estimate(**case):
        return tb.sharded_gae(**case, mesh=mesh, batch_axis="data", time_axis="time")

    with jax.set_mesh(mesh):
        check_gradient(estimate, a_case("turn"))


def test_through_chains():
    """Pairs of rows in a chain are rows of twice the length."""

    def estimate(**case):
        for name, x in case.items():
            if np.ndim(x):
                case[name] = x.reshape(12, 16) if x.ndim == 2 else jnp.repeat(x, 2)
        next_row = [row + 1 if row % 2 == 0 else -1 for row in range(12)]
        return (x.reshape(6, 32) for x in tb.chained_gae(**case, next_row=next_row))

    check_gradient(estimate, a_case("turn", EVERYTHING - {"segment_ids"}))


def test_through_pmap():
    check_gradient(tb.pmap_gae, a_case("skip_observation", {"outcome"}))


def test_forward_mode_and_second_order():
    def first_advantage(gamma):
        settings = {"clock": "turn", "lambda_": 1.0, "outcome": 1.0, "stop_gradient": False}
        return tb.gae([0.0] * 7, [1, 0, 1, 0, 1, 0, 1], gamma=gamma, **settings).advantages[0]

    assert_close(jax.jacfwd(first_advantage)(0.5), 3 * 0.5**2, 1e-12)
    assert_close(jax.hessian(first_advantage)(0.5), 6 * 0.5, 1e-12)


def test_gradients_stop_by_default():
    case = a_case("turn", {"outcome"})
    gradient = jax.grad(lambda v: tb.gae(**case | {"values": v}).advantages.sum())(case["values"])
    assert not gradient.any()
