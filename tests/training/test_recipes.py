"""Each recipe in the docs against a float64 loop over one episode at a time."""

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.support import assert_close, default_promotion, run_page

RECIPES = run_page("recipes.md")
RNG = np.random.default_rng(0)
BATCH = tb.collate(
    [
        [("prompt", 1), ("generated", 3), ("tool", 2), ("generated", 2), ("generated", 4)],
        [("prompt", 2), ("generated", 5), ("tool", 1)],
        [("prompt", 1), ("generated", 1), ("tool", 3), ("generated", 6), ("tool", 1)],
    ],
    per_episode={"outcome": np.float32([1, -0.5, 2])},
    pack=True,
    length=24,
)
LAYOUT, MASK, ENDS = tb.Layout.from_batch(BATCH), BATCH["action_mask"], BATCH["turn_ends"]
VALUES, NEW, OLD, SAMPLER, ADVANTAGES = RNG.normal(size=(5, *MASK.shape)).astype(np.float32)
WEIGHTS = (MASK / MASK.sum()).astype(np.float32)
EPISODES = [  # Each one's generated tokens, and its outcome.
    (np.nonzero(MASK & (BATCH["segment_ids"] == s + 1) & (np.arange(2) == b)[:, None]), x)
    for (b, s), x in np.ndenumerate(BATCH["outcome"])
    if BATCH["episode_index"][b, s] >= 0
]


@pytest.fixture(autouse=True)
def usual_promotion():
    with default_promotion():
        yield


def turns(tokens):
    return np.split(np.arange(len(tokens[0])), np.flatnonzero(ENDS[tokens])[:-1] + 1)


def backwards(values, rewards, gammas, lambdas):
    """Textbook GAE on one terminated episode."""
    gammas, lambdas = (np.broadcast_to(x, len(values)) for x in (gammas, lambdas))
    advantages, value, advantage = np.zeros(len(values)), 0.0, 0.0
    for t in reversed(range(len(values))):
        advantage = rewards[t] + gammas[t] * (value + lambdas[t] * advantage) - float(values[t])
        advantages[t], value = advantage, float(values[t])
    return advantages


def at_end(tokens, outcome):
    return np.eye(len(tokens[0]))[-1] * outcome


def clipped(ratio, advantages):
    return -np.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)


def check_loss(name, want, *rest):
    """The loss, and its gradient by central differences of the loop."""
    got, gradient = jax.value_and_grad(RECIPES[name])(NEW, *rest)
    step, new = 1e-6 * RNG.normal(size=NEW.shape), NEW.astype(float)
    assert_close(got, want(new))
    assert (gradient * step).sum() == pytest.approx((want(new + step) - want(new - step)) / 2, 1e-3)


def test_decoupled_ppo():
    def want(new):
        losses = clipped(np.exp(new - OLD), ADVANTAGES)
        losses = np.where(ADVANTAGES < 0, np.minimum(losses, -3.0 * ADVANTAGES), losses)
        return (np.minimum(np.exp(OLD.astype(float) - SAMPLER), 2) * losses)[MASK].mean()

    check_loss("decoupled_ppo", want, OLD, SAMPLER, ADVANTAGES, LAYOUT, WEIGHTS)


def test_sao_loss():
    ratio = np.exp(NEW.astype(float) - SAMPLER)
    assert (ratio[MASK] < 0.7).any()
    assert (ratio[MASK] > 6).any()

    def want(new):
        return -(ratio * (ratio > 0.7) * (ratio < 6) * ADVANTAGES * new)[MASK].mean()

    check_loss("sao_loss", want, SAMPLER, ADVANTAGES, LAYOUT, WEIGHTS)


@pytest.mark.parametrize("over", ["episode", "turn"])
def test_pooled_ratio(over):
    def want(new):
        losses = []
        for tokens, _ in EPISODES:
            for group in turns(tokens) if over == "turn" else [slice(None)]:
                pooled = (NEW.astype(float) - OLD)[tokens][group].mean()
                ratio = np.exp(pooled + (new - NEW)[tokens][group])
                losses.extend(clipped(ratio, ADVANTAGES[tokens][group]))
        return np.mean(losses)

    check_loss("pooled_ratio_loss", want, OLD, ADVANTAGES, LAYOUT, WEIGHTS, over)


def test_a_pooled_ratio_keeps_credit_within_an_episode():
    layout, zeros = tb.Layout([1, 1, 0, 1, 1]), np.zeros(5, np.float32)
    rest = np.float32([1, 1, 0, -1, -1]), layout, tb.loss_weights(layout, mean="episode")
    gradient = jax.grad(RECIPES["pooled_ratio_loss"])(zeros, zeros, *rest)
    assert gradient.tolist() == [-0.25, -0.25, 0, 0.25, 0.25]


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        *((name, [BATCH["outcome"]]) for name in ("two_rates", "separate_lambdas", "turn_ppo")),
        ("bi_level", [OLD * ENDS]),
        ("v_trace", [BATCH["outcome"], NEW, SAMPLER]),
    ],
)
def test_estimates_pass_no_gradient_to_the_critic(name, rest):
    _, tangents = jax.jvp(lambda x: RECIPES[name](x, LAYOUT, *rest), (VALUES,), (NEW,))
    assert not np.any(tangents)


def test_two_rates_and_separate_lambdas():
    got = RECIPES["two_rates"](VALUES, LAYOUT, BATCH["outcome"]).advantages
    advantages, targets = RECIPES["separate_lambdas"](VALUES, LAYOUT, BATCH["outcome"])
    for tokens, outcome in EPISODES:
        rest = VALUES[tokens], at_end(tokens, outcome), 1.0
        assert_close(got[tokens], backwards(*rest, np.where(ENDS[tokens], 0.9, 0.999)))
        assert_close(advantages[tokens], backwards(*rest, np.where(ENDS[tokens], 0.95, 1)))
        assert_close(targets[tokens], np.full(len(tokens[0]), outcome))


def test_turn_ppo():
    got = RECIPES["turn_ppo"](VALUES, LAYOUT, BATCH["outcome"], gamma=0.9)
    for tokens, outcome in EPISODES:
        values = [VALUES[tokens][turn[0]] for turn in turns(tokens)]
        per_turn = backwards(values, np.eye(len(values))[-1] * outcome, 0.9, 0.95)
        assert_close(got[tokens], np.repeat(per_turn, list(map(len, turns(tokens)))))


def test_bi_level():
    rewards = OLD * ENDS
    got = RECIPES["bi_level"](VALUES, LAYOUT, rewards, gamma=0.9)
    for tokens, _ in EPISODES:
        values, ends = VALUES[tokens], ENDS[tokens]
        targets = backwards(values[ends], rewards[tokens][ends], 0.95, 0.95) + values[ends]
        for turn, target in zip(turns(tokens), targets, strict=True):
            want = backwards(values[turn], np.eye(len(turn))[-1] * target, 0.9, 0.95)
            assert_close(got.advantages[tokens][turn], want)


def test_v_trace():
    got = RECIPES["v_trace"](VALUES, LAYOUT, BATCH["outcome"], NEW, SAMPLER, 0.9, 0.8, 1.5)
    for tokens, outcome in EPISODES:
        values, ratio = VALUES[tokens].astype(float), np.exp(NEW - SAMPLER)[tokens]
        residuals = at_end(tokens, outcome) + 0.9 * np.append(values[1:], 0) - values
        correction = 0.0
        for t in reversed(range(len(values))):
            correction = min(1.5, ratio[t]) * residuals[t] + 0.72 * min(1, ratio[t]) * correction
            assert_close(np.asarray(got)[tokens][t], values[t] + correction)


@pytest.mark.parametrize(("step", "trains_actor"), [(19, False), (20, True)])
def test_warm_up(step, trains_actor):
    gradient = jax.jit(jax.grad(RECIPES["warmed_up_loss"], (0, 1)))
    assert_close(gradient(NEW, OLD, WEIGHTS, WEIGHTS, step), (WEIGHTS * trains_actor, WEIGHTS))


def test_statistics():
    got = RECIPES["ppo_statistics"](OLD + NEW / 3, OLD, ADVANTAGES, LAYOUT, WEIGHTS)
    ratio = np.exp(NEW.astype(float) / 3)
    is_clipped = np.where(ADVANTAGES > 0, ratio > 1.2, ratio < 0.8)
    assert_close(got["clip_fraction"], is_clipped[MASK].mean())
    assert_close(got["kl"], (ratio - 1 - np.log(ratio))[MASK].mean())


def test_pool_is_differentiable():
    for how in ("sum", "mean", "first", "last"):
        pooled = jax.vjp(lambda x, how=how: tb.pool(x, MASK[0], over="turn", how=how), NEW[0])[1]
        columns = [oracle.pool(x, MASK[0], None, "turn", how) for x in np.eye(MASK.shape[1])]
        assert_close(pooled(OLD[0])[0], np.array(columns) @ OLD[0])


def build_group_batch():
    """One group of three rollouts, in which turn k has the token k and the policy k % 2."""
    rollouts = []
    for outcome, turn_count in zip(OUTCOMES, TURN_COUNTS, strict=True):
        requests = [
            {"prompt_token_ids": [9, *range(k)], "completion_token_ids": [k], "policy": k % 2}
            for k in range(turn_count)
        ]
        rollouts.append({"requests": requests, "outcome": outcome, "group_id": "x"})
    batch = tb.collate_rollouts(rollouts, extra_keys=["policy"], length=6)
    return batch, tb.Layout.from_batch(batch), RNG.normal(size=(3, 6)).astype(np.float32)


OUTCOMES, TURN_COUNTS = np.array([1.0, 0.0, 0.25]), [4, 2, 5]


def check_policy_gradient(get_advantages, values, expected):
    """The gradient of a policy loss in the log-probabilities, and none in the values."""
    gradients = jax.grad(lambda x, v: (get_advantages(v) * x).sum(), (0, 1))(values, values)
    assert_close(gradients, (expected, 0 * expected))


@pytest.mark.parametrize("step", [19, 20])
def test_grpo_while_the_critic_warms_up(step):
    batch, layout, values = build_group_batch()
    mask, advantages = batch["action_mask"], np.zeros(values.shape)
    for row, n in enumerate(TURN_COUNTS):
        advantages[row, :n] = backwards(values[row, :n], np.eye(n)[-1] * OUTCOMES[row], 1, 0.95)
    expected = (advantages - advantages[mask].mean()) / advantages[mask].std(ddof=1)
    if step < 20:
        expected = ((OUTCOMES - OUTCOMES.mean()) / (OUTCOMES.std(ddof=1) + 1e-6))[:, None]
    recipe = RECIPES["grpo_then_gae"]
    check_policy_gradient(lambda x: recipe(x, batch, layout, step)[0], values, mask * expected)
    assert_close(recipe(values, batch, layout, step)[1], mask * (advantages + values))


def test_the_turn_clock_on_a_group_baseline():
    batch, layout, values = build_group_batch()
    rloo = OUTCOMES - (OUTCOMES.sum() - OUTCOMES) / 2
    later_turns = np.array(TURN_COUNTS)[:, None] - 1 - np.arange(6)
    expected = batch["action_mask"] * rloo[:, None] * 0.5**later_turns
    check_policy_gradient(
        lambda _: RECIPES["group_baseline_gae"](batch, layout, 0.5), values, expected
    )


@pytest.mark.parametrize(("policy", "sign"), [(0, 1), (1, -1)])
def test_two_policies(policy, sign):
    batch, layout, values = build_group_batch()
    expected = np.zeros(values.shape)
    for row, n in enumerate(TURN_COUNTS):
        tokens = row, slice(policy, n, 2)
        rewards = np.eye(len(values[tokens]))[-1] * sign * OUTCOMES[row]
        expected[tokens] = backwards(values[tokens], rewards, 1, 0.95)
    arguments = values, values, batch, layout, policy, sign * batch["outcome"]
    gradients = jax.grad(RECIPES["player_loss"], (0, 1))(*arguments)
    assert_close(gradients, (-expected / np.count_nonzero(expected), 0 * expected))
