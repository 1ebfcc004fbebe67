"""The trainers page, with a causal transformer on a mesh and with Gymnasium's own environments."""

import itertools

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle, real, trees
from tests.helpers.support import (
    IMPLEMENTATIONS,
    assert_close,
    default_promotion,
    load,
    make_mesh,
    run_page,
    use_implementation,
)

WORDS, WIDTH = 8, 16


@pytest.fixture(scope="module")
def page():
    return run_page("trainers.md")


def transformer(params, token_ids, positions, segment_ids):
    x = params["tokens"][token_ids] + params["positions"][positions]
    visible = positions[:, :, None] >= positions[:, None, :]
    visible &= segment_ids[:, :, None] == segment_ids[:, None, :]
    for query, key, value, hidden in params["layers"]:
        scores = jnp.einsum("btd,bsd->bts", x @ query, x @ key)
        x += jax.nn.softmax(jnp.where(visible, scores, -1e9)) @ (x @ value)
        x += jnp.tanh(x @ hidden)
    outputs = x @ params["head"]
    return outputs[..., :WORDS], outputs[..., WORDS]


def sample_params(rng):
    sizes = {"tokens": (WORDS, WIDTH), "positions": (32, WIDTH), "head": (WIDTH, WORDS + 1)}
    sizes["layers"] = (2, 4, WIDTH, WIDTH)
    return {name: jnp.float32(rng.normal(size=size) / 4) for name, size in sizes.items()}


def alone(params, episode):
    """Each generated token's log-probability and value, and the final value, part by part."""
    parts, found = [[]], []
    for role, ids in episode:
        parts += [[]] * (role == "context")
        parts[-1] += [(token, role in ("generated", "unfinished")) for token in ids]
    for part in parts:
        ids = np.array([[token for token, _ in part] + [0] * (12 - len(part))])
        outputs = jax.jit(transformer)(params, ids, np.arange(12)[None], np.ones_like(ids))
        log_probs, values = np.asarray(jax.nn.log_softmax(outputs[0])[0]), np.asarray(outputs[1][0])
        found += [(log_probs[t - 1, x], values[t - 1]) for t, (x, own) in enumerate(part) if own]
    return *np.transpose(found), values[len(part) - 1]


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_the_recipe_with_a_transformer_on_a_mesh(page, explicit, monkeypatch):
    params = sample_params(np.random.default_rng(0))
    episodes, outcomes, cut = (
        [tb.request_spans(x["requests"]) for x in page["rollouts"]] * 2,
        [1.0, 0.5, 0.0, -1.0, 2.0, 0.25],
        [0, 0, 1, 1, 1, 0],
    )
    options = dict(labels=True, chains=True, pack=True, length=16, rows=4, segments=4)
    host = tb.collate(episodes, per_episode={"outcome": outcomes}, truncated=cut, **options)
    axes = dict(batch_axis="data", time_axis="time", order="zigzag")
    batch, layout = tb.shard_batch(host, mesh=make_mesh((2, 4), explicit=explicit), **axes)
    monkeypatch.setitem(page, "model", transformer)
    jax.clear_caches()
    with default_promotion():
        prepared, summary = page["prepare"](params, params, batch, layout)
        moved = jax.tree.map(lambda x: x * 1.05, params)
        halves = [page["micro_batch"](prepared, i, 2) for i in (0, 1)]
        whole, *parts = (page["gradient"](moved, x) for x in (prepared, *halves))
        wanted = [alone(params, episode) for episode in episodes]

    assert summary["episodes"] == 6
    for name, x in whole.items():
        assert np.abs(x).max() > 1e-3
        assert_close(parts[0][name] + parts[1][name], x)
    got = {
        n: np.asarray(tb.from_zigzag(prepared[n], 4)) for n in ("log_probs", "values", "targets")
    }
    for index, (log_probs, values, final_value) in enumerate(wanted):
        slots = sorted(
            np.argwhere(host["episode_index"] == index), key=lambda x: host["part_index"][*x]
        )
        own = [(b, host["action_mask"][b] & (host["segment_ids"][b] == s + 1)) for b, s in slots]
        found = {name: np.concatenate([x[at] for at in own]) for name, x in got.items()}
        assert_close((found["log_probs"], found["values"]), (log_probs, values))
        assert_close(found["targets"][-1], outcomes[index] + cut[index] * final_value)


@pytest.mark.slow
def test_weighted_paths_give_the_gradient_of_the_tree(page, monkeypatch):
    rng = np.random.default_rng(0)
    params, token_ids = sample_params(rng), (rng.integers(WORDS) for _ in itertools.count())
    rollouts = [trees.sample_rollout(rng, token_ids, 7) for _ in range(2)]
    requests = [x for rollout in rollouts for x in rollout["requests"]]
    for x in requests:
        del x["reward"]
    batch = tb.collate_rollouts(rollouts, pack=True, length=32)
    assert batch["token_weights"][batch["action_mask"]].min() < 0.3
    monkeypatch.setitem(page, "model", transformer)
    tree_loss = run_page("recipes.md")["tree_loss"]

    # One row per request, as the server saw it, so that each sampled token is there once.
    ids, is_sampled = np.zeros((2, len(requests), 32), np.int32)
    for row, x in enumerate(requests):
        tokens = x["prompt_token_ids"] + x["completion_token_ids"]
        ids[row, : len(tokens)] = tokens
        is_sampled[row, len(x["prompt_token_ids"]) - 1 : len(tokens) - 1] = 1
    rows = {"token_ids": ids, "labels": np.roll(ids, -1, 1), "segment_ids": np.ones_like(ids)}
    rows["positions"] = np.broadcast_to(np.arange(32), ids.shape)
    with default_promotion():
        values = np.asarray(page["score"](params, rows)[1])
        first_values = {
            id(x): values[row, is_sampled[row].argmax()] for row, x in enumerate(requests)
        }
        targets = [
            trees.compute_targets(x, lambda y: first_values[id(y)], 1, 0.95) for x in rollouts
        ]
        shares = is_sampled * (np.concatenate(targets)[:, None] - values) / is_sampled.sum()
        expected = jax.jit(jax.grad(lambda x: -(shares * page["score"](x, rows)[0]).sum()))(params)
        layout = tb.Layout.from_batch(batch)
        actual = jax.jit(jax.grad(lambda x: tree_loss(*page["score"](x, batch), batch, layout)))(
            params
        )
    for name, x in expected.items():
        assert np.abs(x).max() > 1e-3
        assert_close(actual[name], x)


def test_filtered_episodes_do_not_move_the_others(page):
    outcomes = {"outcome": [1.0, 0.0, -10.0], "filtered": [False, False, True]}
    batch = tb.collate(
        [[("prompt", [1]), ("generated", [2])]] * 3, per_episode=outcomes, labels=True
    )
    batch["dropped"] = np.take_along_axis(batch["filtered"], batch["segment_ids"] - 1, axis=1)
    params = {"logits": np.zeros((8, 8), np.float32), "values": np.zeros(8, np.float32)}
    with default_promotion():
        prepared, _ = page["prepare"](params, params, batch, tb.Layout.from_batch(batch))
    assert_close(prepared["advantages"][:, 0], [0.5**0.5, -(0.5**0.5), 0])
    for name in ("actor_weights", "critic_weights"):
        assert prepared[name][:, 0].tolist() == [0.5, 0.5, 0]


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("backend", IMPLEMENTATIONS)
def test_the_recipe_on_the_real_episodes(page, backend):
    rng, outcomes = np.random.default_rng(0), real.real_outcomes()
    episodes = [
        [(role, rng.integers(8, size=n)) for role, n in x["spans"]] for x in load("episodes")
    ]
    batch = tb.collate(episodes, per_episode={"outcome": outcomes}, labels=True, pack=True)
    axes = dict(mesh=page["mesh"], batch_axis="data", time_axis="context", order="zigzag")
    batch, layout = tb.shard_batch(batch, **axes)
    params = jax.tree.map(jnp.zeros_like, page["params"])
    with default_promotion(), use_implementation(backend):
        prepared, summary = page["prepare"](params, params, batch, layout)
        gradient = page["gradient"](params, prepared)
    masks = real.real_masks()
    rates = dict(clock="turn", gamma=1.0, lambda_=0.95)
    want = [
        oracle.gae(0 * m, m, outcome=x, **rates)[1][m] for m, x in zip(masks, outcomes, strict=True)
    ]
    assert summary["episodes"] == len(episodes)
    assert_close(np.sum(gradient["values"]), -np.concatenate(want).mean())


def critic(observations):
    return 10 + observations @ np.float32([1, 2, 30, 4])


def policy(observations):
    return (observations[..., 0] > 1).astype(int)  # Pushes left, and falls in about ten steps.


def replayed(seed, steps, limit):
    """Advantages from one environment with no automatic reset, an episode at a time."""
    env, advantages, endings = gym.make("CartPole-v1", max_episode_steps=limit), [], set()
    observation, _ = env.reset(seed=seed)
    while len(advantages) < steps:
        residuals, terminated, truncated = [], False, False
        while not (terminated or truncated or len(advantages) + len(residuals) == steps):
            value = float(critic(observation))
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            residuals.append(reward + (0 if terminated else 0.99 * critic(observation)) - value)
        decays = (0.99 * 0.95) ** np.arange(len(residuals))
        advantages += [decays[: len(residuals) - t] @ residuals[t:] for t in range(len(residuals))]
        endings.add((terminated, truncated))
        observation, _ = env.reset()
    return advantages, endings


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasium(page, mode):
    options = dict(vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode})
    envs = gym.make_vec("CartPole-v1", num_envs=6, max_episode_steps=9, **options)
    window, *_ = page["collect"](envs, policy, critic, envs.reset(seed=0)[0], np.zeros(6, bool), 70)
    advantages, targets = map(np.asarray, tb.step_gae(**window, gamma=0.99, lambda_=0.95))
    valid, endings = window["valid"], set()
    for env in range(6):
        want, seen = replayed(env, valid[:, env].sum(), 9)
        assert_close(advantages[valid[:, env], env], want)
        endings |= seen
    assert endings >= {(True, False), (False, True), (True, True)}
    assert valid.all() == (mode == "SameStep")
    assert_close(targets, np.where(valid, advantages + window["values"], 0))
    assert not advantages[~valid].any()
