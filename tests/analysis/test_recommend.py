"""`recommend_settings` and `sample_scores`, against worlds with a known gradient and by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle, ragged, worlds
from tests.helpers.support import CLOCKS, assert_close, make_mesh

WORLD = worlds.make_world(3, "after the turn", 0.1, 16)


def make_call(episode_count, seed=0, world=WORLD):
    values, outcome, scores = world.sample(np.random.default_rng(seed), episode_count)
    mask = np.tile(worlds.MASK, (episode_count, 1))
    call = dict(values=values, action_mask=mask, outcome=outcome, scores=scores)
    return call | dict(batch_size=worlds.BATCH_SIZE, gamma=1.0, lambdas=worlds.LAMBDAS)


def get_table(result, field="error"):
    entries = {(x.clock, x.lambda_): getattr(x, field) for x in result.settings}
    return np.array([[entries[clock, x] for x in worlds.LAMBDAS] for clock in CLOCKS])


def compute_error(gradients, reference, sample_count):
    """From `[K, episodes]` arrays, with the sampling covariances subtracted."""

    def multiply_means(x, y):
        covariance = ((x.T - x.mean(1)) * (y.T - y.mean(1))).sum() / (x.shape[1] - 1)
        return x.mean(1) @ y.mean(1) - covariance / x.shape[1]

    if (squared_norm := multiply_means(reference, reference)) <= 0:
        return 1.0
    along = max(multiply_means(gradients, reference), 0) ** 2 / squared_norm
    noise = gradients.var(1, ddof=1).sum() / sample_count
    return 1 - along / (max(multiply_means(gradients, gradients), along) + noise)


@pytest.mark.optimized
def test_picks_are_near_the_best_and_the_best_is_among_the_tied():
    ratios, covered = [], []
    for key in list(worlds.WORLDS)[1::2]:
        world = worlds.make_world(*key, 16)
        truth = world.compute_misalignment(100 * worlds.BATCH_SIZE)
        result = tb.recommend_settings(**make_call(2000, world=world))
        assert result.status == "measured"
        tied = [x[:2] for x in result.settings if x.is_tied]
        preferred = [x for x in tied if x[0] != "all_token" and x[1] > 0]
        assert (result.clock, result.lambda_) in (preferred[:1] or tied)
        pick = CLOCKS.index(result.clock), worlds.LAMBDAS.index(result.lambda_)
        ratios.append(truth[pick] / truth.min())
        covered.append(get_table(result, "is_tied").flat[truth.argmin()])
    assert np.exp(np.log(ratios).mean()) < 1.2
    assert np.mean(covered) > 0.8


@pytest.mark.slow
@pytest.mark.optimized
def test_standard_errors_cover_the_truth():
    truth = WORLD.compute_misalignment(100 * worlds.BATCH_SIZE)
    results = [tb.recommend_settings(**make_call(2000, seed)) for seed in range(40)]
    distances = [abs(get_table(x) - truth) / get_table(x, "standard_error") for x in results]
    assert 0.9 < np.mean(np.array(distances) < 2) < 0.995


@pytest.mark.parametrize(
    "placement",
    [
        "one device",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("explicit", "shuffled on a mesh")),
    ],
)
def test_any_layout_with_token_weights_gives_the_error_of_whole_episodes(placement):
    laid = ragged.lay_out(
        np.random.default_rng(3), placement, **dict.fromkeys(ragged.OPTIONS, True)
    )
    values, weights, *scores = (laid.table(laid.rng.random) for _ in range(5))
    # A large outcome makes the true gradient measurable from these few episodes.
    episodes = [x._replace(outcome=x.outcome + 9) for x in laid.episodes if x.mask.any()]

    def compute_gradients(clock, lambda_):
        rates, gradients = {"gamma": 0.9, "lambda_": lambda_}, []
        for x in episodes:
            advantages, _ = ragged.whole_estimate(x, values, 0 * values, clock, rates)
            gradients.append([(weights * score)[x.numbers] @ advantages for score in scores])
        return np.transpose(gradients)

    call = dict(outcome=laid.outcome + 9, gamma=0.9, lambdas=[0.5], batch_size=4, update_count=2)
    call |= dict(
        scores=np.stack(list(map(laid.spread, scores))), token_weights=laid.spread(weights)
    )
    result = tb.recommend_settings(laid.spread(values), laid.layout, **call)
    reference = compute_gradients("turn", 1.0)
    expected = [
        compute_error(compute_gradients(x.clock, 0.5), reference, 8) for x in result.settings
    ]
    assert len(expected) == 3 and max(expected) < 1
    assert_close([x.error for x in result.settings], expected, 1e-4)
    one_group = np.full(laid.outcome.shape, -7)
    result = tb.recommend_settings(laid.spread(values), laid.layout, **call, group_ids=one_group)
    assert {x.error for x in result.settings} == {1}  # No pair of groups is left to estimate from.


def test_copies_in_a_group_count_as_one_episode():
    call, order = make_call(300), np.random.default_rng(1).permutation(1200) // 4
    copies = call | {name: call[name][order] for name in ("values", "action_mask", "outcome")}
    copies |= {"scores": call["scores"][:, order], "batch_size": 4 * worlds.BATCH_SIZE}
    grouped = tb.recommend_settings(**copies, group_ids=1000 * order - 5000)
    for field in ("error", "standard_error"):
        assert_close(get_table(grouped, field), get_table(tb.recommend_settings(**call), field))


@pytest.mark.optimized
def test_a_true_gradient_of_0_is_seldom_missed_with_groups():
    """Each prompt has a gradient of its own, which its 16 samples share."""
    rng, group_ids, mask = np.random.default_rng(0), np.arange(1024) // 16, np.ones((1024, 1))
    miss_counts = np.zeros(3)
    for _ in range(100):
        outcome, *scores = rng.normal(size=(17, 64))[:, group_ids] + rng.normal(size=(17, 1024))
        call = dict(scores=np.array(scores)[..., None], batch_size=8)
        arrays = dict(advantages=outcome[:, None], action_mask=mask, reference=outcome[:, None])
        status = tb.recommend_settings(
            0 * mask,
            mask,
            **call,
            outcome=outcome,
            gamma=1,
            lambdas=[1],
            clocks=["turn"],
            group_ids=group_ids,
        ).status
        flags = (
            tb.gradient_error(**arrays, **call, group_ids=x).too_few_episodes
            for x in (group_ids, None)
        )
        miss_counts += np.logical_not([status == "too_few_episodes", *flags])
    assert miss_counts[0] == miss_counts[1] <= 1
    assert miss_counts[2] > 50


@pytest.mark.parametrize(
    ("episode_count", "directions", "status"),
    [
        (1, slice(None), "too_few_episodes"),
        (20, slice(None), "too_few_episodes"),
        (300, slice(8), "too_few_directions"),
        (300, 0, "too_few_directions"),
        (300, [0, 1] * 16, "too_few_directions"),
    ],
)
def test_it_abstains_with_the_default(episode_count, directions, status):
    call = make_call(episode_count)
    result = tb.recommend_settings(**call | {"scores": call["scores"][directions]})
    assert (result.status, result.clock, result.lambda_) == (status, "turn", 0.95)
    assert all(x.is_tied for x in result.settings)
    assert str(result).startswith(status.replace("_", " ").capitalize())


def test_equal_settings_are_tied_and_the_least_decay_is_named():
    result = tb.recommend_settings(**make_call(300) | {"lambdas": [1.0]})
    assert (
        result.verdict
        == '3 settings are tied for the best. One of them is clock="turn", lambda_=1.'
    )
    assert str(result).count("yes") == 3


def test_a_clock_without_values_on_observations_is_excluded():
    call = make_call(300)
    expected = tb.recommend_settings(**call, clocks=CLOCKS[1:])
    call["values"][:, ~worlds.MASK] = call["scores"][..., ~worlds.MASK] = np.nan
    result = tb.recommend_settings(**call)
    assert result.settings == expected.settings
    assert list(result.excluded_clocks) == ["all_token"]
    assert '"all_token" is left out: it reads values on observations' in str(result)
    with pytest.raises(ValueError, match="only clocks that read values on observations"):
        tb.recommend_settings(**call, clocks=["all_token"])


@pytest.mark.parametrize("name", ["values", "outcome", "scores", "rewards", "token_weights"])
def test_nan_raises_with_the_name_of_its_array(name):
    call = make_call(20)
    call.setdefault(name, call["action_mask"] * 1.0).flat[0] = np.nan
    with pytest.raises(ValueError, match=f"{name.removeprefix('token_')} is (NaN|negative)"):
        tb.recommend_settings(**call)


def test_invalid_arguments():
    call = make_call(20)
    truncation = {"next_value": np.full(20, np.nan), "turn_ends": make_turn_ends(20)}
    for changes, error in [
        ({"scores": 0 * call["scores"]}, "scores is 0 on every"),
        ({"scores": call["scores"][..., 1:]}, "scores has shape"),
        ({"lambdas": []}, "lambdas is"),
        ({"clocks": "turn"}, "clocks is"),
        ({"update_count": 0}, "update_count is 0"),
        ({"group_ids": [1, 2]}, "group_ids has shape"),
        ({"action_mask": 0 * call["action_mask"], "outcome": 0}, "no generated token"),
        (truncation, "bootstrap value is NaN"),
    ]:
        with pytest.raises(ValueError, match=error):
            tb.recommend_settings(**call | changes)


def make_turn_ends(row_count):
    ends = [turn[-1] for turn in oracle.groups(worlds.MASK, None, "turn")]
    return np.tile(np.isin(np.arange(len(worlds.MASK)), ends), (row_count, 1))


def test_scores_are_derivatives_along_shared_gaussian_directions():
    params = {"w": np.float32([0.5, -1.0, 2.0]), "bias": 0.25, "step": jnp.int32(3), "name": "x"}
    inputs = np.random.default_rng(0).normal(size=(6, 5, 3)).astype(np.float32)

    def sample(function, count=400):
        return np.asarray(
            tb.sample_scores(function, params, jax.random.key(1), direction_count=count)
        )

    def sample_batch(x):
        return sample(lambda p: jax.nn.log_sigmoid(x @ p["w"] + p["bias"]))

    directions = sample(lambda p: jnp.append(p["w"], p["bias"])[None])[:, 0]
    assert_close(np.cov(directions.T), np.eye(4), 0.25)
    slopes = 1 / (1 + np.exp(inputs @ params["w"] + 0.25))
    expected = slopes * (
        np.einsum("btd,kd->kbt", inputs, directions[:, :3]) + directions[:, 3:, None]
    )
    assert_close(np.concatenate([sample_batch(inputs[:2]), sample_batch(inputs[2:])], 1), expected)
    with pytest.raises(ValueError, match="direction_count is 0"):
        sample(None, 0)
    with pytest.raises(ValueError, match="no floating-point array"):
        tb.sample_scores(None, {"step": 1}, jax.random.key(0))


@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_parameters_get_the_same_directions(explicit):
    weights, mesh = np.ones((4, 8), np.float32), make_mesh((2, 2), explicit=explicit)
    sharded = jax.device_put(weights, jax.NamedSharding(mesh, jax.P("data", "time")))
    expected = tb.sample_scores(jnp.sin, weights, jax.random.key(0))
    assert_close(tb.sample_scores(jnp.sin, sharded, jax.random.key(0)), expected)
