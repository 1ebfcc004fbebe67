"""Finite input gives a finite loss and gradient."""

import itertools

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers.faults import BASE, FULL, spoil
from tests.helpers.support import CLOCKS, assert_close

EXTREMES = [-3e38, -1e20, -119.5, -20, -1, 0, 1e-30, 1, 99, 1e20, 3e38]
A, B, C = np.float32(list(itertools.product(EXTREMES, repeat=3))).T
ONES = np.ones(len(A), bool)
STALE = dict(sampler_log_probs=B, action_mask=np.arange(len(A)) % 5 > 0)
LOSSES = {
    "policy": lambda x: tb.policy_loss(x, old_log_probs=B, advantages=C, mask=ONES),
    "unclipped": lambda x: tb.policy_loss(
        x, old_log_probs=B, advantages=C, mask=ONES, clip_low=1.0, clip_high=np.inf
    ),
    "value": lambda x: tb.value_loss(x, old_values=B, targets=C, mask=ONES),
    "whiten": lambda x: tb.whiten(x, ONES) ** 2,
    "token weights": lambda x: tb.importance_weights(x, **STALE, cap=None),
    "episode weights": lambda x: tb.importance_weights(x, **STALE, over="episode", cap=None),
} | {
    k: lambda x, k=k: tb.kl_rewards(x, reference_log_probs=B, action_mask=ONES, beta=2, estimator=k)
    for k in ("k1", "k2", "k3")
}


@pytest.mark.parametrize("name", LOSSES)
def test_extreme_input(name):
    loss, gradient = jax.value_and_grad(lambda x: LOSSES[name](x).sum())(A)
    assert np.isfinite(loss)
    assert np.isfinite(gradient).all()


def test_log_ratios_are_bounded_at_20():
    rest = dict(old_log_probs=[-119.5] * 2, advantages=[-1.0, 1.0], mask=[1, 1])
    np.testing.assert_allclose(
        tb.policy_loss([0.0, -300.0], **rest), [np.exp(20), -np.exp(-20)], 1e-6
    )
    assert_close(tb.policy_loss([0.0, 0.0], **rest, dual_clip=3.0), [3, -1.2])


def test_k3_is_capped():
    rest = dict(reference_log_probs=[0.0, 0.0], action_mask=[1, 1], beta=0.01, estimator="k3")
    assert_close(tb.kl_rewards([-99.0, -20.0], **rest), [-0.1, -0.1], 1e-7)
    uncapped = tb.kl_rewards([-99.0, -3.0], **rest, cap=None)
    np.testing.assert_allclose(uncapped, -0.01 * (np.exp([20, 3]) - [21, 4]), 1e-6)


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_no_penalty_at_beta_zero(estimator):
    rest = dict(reference_log_probs=[-np.inf, -1], action_mask=[1, 1], beta=0, estimator=estimator)
    got = jax.value_and_grad(lambda x: tb.kl_rewards(x, **rest).sum())(np.float32([-1, -np.inf]))
    assert_close(got, (0, [0, 0]), 0)


@pytest.mark.parametrize(
    "x", [[1, 2, 4, -1e20], [3e38, 3e38, -3e38, 1e38], [1e-30, 2e-30, 4e-30, 0]]
)
def test_whiten_at_any_scale(x):
    x = np.float32(x).astype(float)
    assert_close(tb.whiten(x, [1] * 4, eps=0), (x - x.mean()) / x.std(ddof=1))


def test_importance_weights():
    log_ratio = np.log(np.float32([0.5, 3, 1, 1.5, 8]))
    rest = dict(sampler_log_probs=np.zeros(5), action_mask=[1, 1, 0, 1, 1])
    assert_close(tb.importance_weights(log_ratio, **rest), [0.5, 2, 0, 1.5, 2])
    assert_close(tb.importance_weights(log_ratio, **rest, keep=(0.7, 6)), [0, 2, 0, 1.5, 0])
    assert_close(tb.importance_weights(log_ratio, **rest, over="turn"), [1.5, 1.5, 0, 2, 2])
    assert_close(
        tb.importance_weights(log_ratio, **rest, over="episode", cap=99), [18, 18, 0, 18, 18]
    )
    assert not tb.importance_weights(np.zeros(5), **rest, keep=(1, 2)).any()
    assert not jax.grad(lambda x: tb.importance_weights(x, **rest).sum())(log_ratio).any()
    odd = np.float32([-np.inf, np.inf, np.nan, np.nan, 0])
    assert_close(tb.importance_weights(odd, **rest), [0, 2, 0, 0, 1])


@pytest.mark.parametrize("per_position", [False, True])
@pytest.mark.parametrize(("gamma", "lambda_"), [(1.0, 0.0), (0.0, 0.5), (0.0, 0.0), (1.0, 1.0)])
def test_terminal_weight_gradients_on_the_ends(gamma, lambda_, per_position):
    def total(*rates):
        gamma, lambda_ = (x * np.ones(5, np.float32) if per_position else x for x in rates)
        return tb.terminal_weights(
            [1, 0, 1, 0, 1], clock="turn", gamma=gamma, lambda_=lambda_
        ).sum()

    slope = 1 + 2 * gamma * lambda_  # Of 1 + q + q² in q = γλ.
    assert_close(jax.grad(total, (0, 1))(gamma, lambda_), (slope * lambda_, slope * gamma))


@pytest.mark.parametrize("disable_jit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_under_debug_nans(disable_jit):
    mask, x = BASE["action_mask"], BASE["values"]
    with jax.debug_nans(True), jax.disable_jit(disable_jit):
        with pytest.raises(ValueError, match="rewards is not 0 at row 1, position 11"):
            tb.gae(**spoil("rewards", 11, 0.5))
        with pytest.raises(ValueError, match="other than 0 or 1"):
            tb.whiten(x, mask * 2)
        results = [
            tb.summarize(**FULL),
            tb.gae(**BASE | {"values": np.where(mask, x, np.nan)}),
            *(tb.terminal_weights(mask, clock=clock, gamma=1.0, lambda_=0.0) for clock in CLOCKS),
            tb.loss_weights(mask * 0, mean="episode"),
            tb.importance_weights(x, sampler_log_probs=x, action_mask=mask),
            tb.kl_rewards(x, reference_log_probs=x, action_mask=mask, beta=0.1),
            jax.grad(lambda y: tb.whiten(y, mask).sum())(x),
            jax.grad(lambda y: tb.policy_loss(y, old_log_probs=x, advantages=x, mask=mask).sum())(
                x
            ),
        ]
        with pytest.raises(FloatingPointError):
            tb.gae(**BASE | {"outcome": np.nan})
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


@pytest.mark.parametrize("constant", [1.0, 1e9, 1e30])
def test_whiten_has_a_finite_gradient_on_equal_entries(constant):
    gradient = jax.grad(lambda x: tb.whiten(x, [1] * 3) @ np.float32([1, 2, 3]))
    assert np.isfinite(gradient(np.full(3, constant, np.float32))).all()
