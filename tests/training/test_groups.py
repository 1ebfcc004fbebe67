"""`group_advantages`, and the `weights` of `whiten` and `loss_weights`, against plain loops."""

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import ragged
from tests.helpers.support import assert_close

METHODS = "grpo", "dr_grpo", "rloo"
ALL = dict.fromkeys(ragged.OPTIONS, True)


def compute_expected(outcomes, groups, rollouts, method):
    result = []
    for outcome, group, rollout in zip(outcomes, groups, rollouts, strict=True):
        means = {
            x: outcomes[(groups == group) & (rollouts == x)].mean()
            for x in rollouts[groups == group]
        }
        baselines = [mean for x, mean in means.items() if method != "rloo" or x != rollout]
        advantage = outcome - np.mean(baselines) if len(means) > 1 else 0
        is_scaled = method == "grpo" and len(means) > 1
        result.append(advantage / (np.std(baselines, ddof=1) + 1e-6) if is_scaled else advantage)
    return np.array(result)


@pytest.mark.parametrize("has_rollouts", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_one_episode_per_row(method, has_rollouts):
    rng = np.random.default_rng(0)
    for _ in range(20):
        mask, outcomes = rng.random((12, 3)) < 0.5, rng.normal(size=12).astype(np.float32)
        groups = rng.choice([-1, 0, 5, 2**31 - 1], 12)
        rollouts = rng.integers(3, size=12) if has_rollouts else np.arange(12)
        is_used, expected = mask.any(-1), np.zeros(12)
        expected[is_used] = compute_expected(
            outcomes[is_used].astype(float), groups[is_used], rollouts[is_used], method
        )
        ids = dict(group_ids=groups, rollout_ids=rollouts if has_rollouts else None)
        actual = tb.group_advantages(
            np.where(is_used, outcomes, np.nan), mask, method=method, **ids
        )
        np.testing.assert_allclose(actual, mask * expected[:, None], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("placement", "options"),
    [
        ("one device", ALL),
        pytest.param("explicit", ALL, marks=pytest.mark.slow),
        pytest.param("contiguous", ALL | {"chains": False}, marks=pytest.mark.slow),
    ],
)
def test_any_layout(placement, options):
    @jax.jit
    def run(layout, outcome, weights):
        groups = (outcome > 0).astype("int32")  # Every part has its episode's outcome.
        advantages = tb.group_advantages(outcome, layout, group_ids=groups, method="rloo")
        return advantages, tb.loss_weights(layout, mean="episode", weights=weights)

    rng = np.random.default_rng(0)
    for _ in range(10):
        laid = ragged.lay_out(rng, placement, **options)
        weights = laid.table(rng.random) + 0.5
        advantages, shares = run(laid.layout, laid.outcome, laid.spread(weights))
        outcomes = np.array([x.outcome for x in laid.episodes if x.mask.any()])
        expected = compute_expected(outcomes, outcomes > 0, np.arange(len(outcomes)), "rloo")
        by_outcome = dict(zip(outcomes, expected, strict=True))
        laid.compare(advantages, lambda x, table=by_outcome: x.mask * table.get(x.outcome, 0))

        def get_share(episode, weights=weights, count=outcomes.size):
            x = weights[episode.numbers] * episode.mask
            return x / (x.sum() or 1) / count

        laid.compare(shares, get_share, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_equal_outcomes_give_exactly_zero(method):
    outcome = np.full(7, 0.1, np.float32)
    assert not np.any(tb.group_advantages(outcome, np.ones((7, 1)), group_ids=0, method=method))


def test_a_nan_outcome_stays_in_its_group():
    result = tb.group_advantages(
        [np.nan, 0, 1, 0], [[1]] * 4, group_ids=[0, 0, 1, 1], method="rloo"
    )
    np.testing.assert_array_equal(result.ravel(), [np.nan, np.nan, 1, -1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "ppo"}, "method is 'ppo'"),
        ({"group_ids": [0.5, 0.5]}, "expected integers"),
        ({"rollout_ids": [0]}, r"rollout_ids has shape \(1,\)"),
    ],
)
def test_invalid_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tb.group_advantages([0, 1], [[1], [1]], **{"group_ids": [0, 0], "method": "grpo"} | change)


def test_an_integer_weight_repeats_a_token():
    rng = np.random.default_rng(0)
    x, counts = rng.normal(100, size=(3, 8)).astype(np.float32), rng.integers(4, size=(3, 8))
    mask, counts[2] = rng.random((3, 8)) < 0.8, 0
    weights = np.where(mask, counts, np.nan).astype(np.float32)
    rows = [np.repeat(a, n).astype(float) for a, n in zip(x, counts * mask, strict=True)][:2]
    repeated = np.concatenate(rows)
    expected = mask * (x - repeated.mean()) / repeated.std(ddof=1)
    assert_close(tb.whiten(x, mask, weights=weights), expected)
    means = {"token": repeated.mean(), "episode": np.mean([y.mean() for y in rows])}
    for mean, expected in (means | {"episode_sum": repeated.sum() / 2}).items():
        actual = (tb.loss_weights(mask, mean=mean, weights=weights) * x).sum()
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_fractional_weights_count_a_shared_token_once():
    whitened = tb.whiten([1.0, 1, 1, 3, np.nan], [1] * 5, weights=[1 / 3] * 3 + [1, 0])
    assert_close(whitened[:4], np.array([-1, -1, -1, 1]) * 0.5**0.5)


@pytest.mark.parametrize("weight", [-1.0, np.inf, np.nan])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: tb.whiten([1.0, 2.0, 3.0], [1, 1, 0], weights=x),
        lambda x: tb.loss_weights([1, 1, 0], mean="token", weights=x),
        lambda x: tb.loss_weights([1, 1, 0], mean="episode", weights=x),
    ],
)
def test_an_invalid_weight_raises_or_gives_nan(call, weight):
    weights = np.float32([weight, 1, 1])
    with pytest.raises(ValueError, match="weights is negative or not finite"):
        call(weights)
    np.testing.assert_array_equal(jax.jit(call)(weights), [np.nan, np.nan, 0])
