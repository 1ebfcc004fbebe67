"""The weights after Tunix's trainers have run: against the same losses by hand."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import tunix_oracle as want
from tests.helpers import tunix_setup as setup
from tests.helpers.support import assert_close
from tests.helpers.tunix_setup import make_engine, make_learner, nnx, record, weights

# isort: split
from tbgae_jax.tunix._losses import actor_loss
from tbgae_jax.tunix._models import TrainExample
from tbgae_jax.tunix._trainers import Trainers

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]

BATCH = {"script": ["one_turn", "three_turns", "crash_on_step", "endless"] * 2}
PACKED = {"max_seq_tokens_per_device": 48, "compute_logps_chunk_size": 16}
CLIP, VALUE_CLIP, CAP = 0.01, 0.02, 1.1


def copies(engine):
    engine.release_rollout_for_training()
    models = jax.tree.map(jnp.copy, [engine.actor_trainer.model, engine.critic_trainer.model])
    engine.maybe_restore_rollout_for_generation()
    return models


def descend(model, loss, mini_batches, passes=2):
    """Plain SGD."""
    graph, state = nnx.split(model)
    gradient = jax.jit(jax.grad(lambda state, rows: loss(nnx.merge(graph, state))[rows].sum()))
    for rows in np.split(np.arange(8), mini_batches) * passes:
        rate = setup.LEARNING_RATE * mini_batches
        state = jax.tree.map(lambda x, g, rate=rate: x - rate * g, state, gradient(state, rows))
    return weights(nnx.merge(graph, state))


@pytest.mark.parametrize(
    ("clock", "mean", "mini_batches", "engine_options"),
    [
        # A sampler with its own copy of the weights, and a batch that is split twice over.
        (
            "turn",
            "token",
            2,
            {
                "training": {"mini_batch_size": 4, "train_micro_batch_size": 2},
                "rollout": {"data_type": jnp.bfloat16},
            },
        ),
        ("all_token", "episode", 1, {"devices": 2, "training": {"compute_logps_chunk_size": 16}}),
        ("turn", "token", 1, {"sampler": "vanilla_v2", "devices": 2}),
        ("all_token", "episode", 2, {"devices": 2, "training": PACKED | {"mini_batch_size": 4}}),
        ("turn", "token", 1, {"sampler": "vanilla_v2", "training": PACKED}),
    ],
)
def test_a_step_is_ppo_by_hand(monkeypatch, clock, mean, mini_batches, engine_options):
    engine = make_engine(**engine_options)
    actor, critic = copies(engine)
    if "rollout" in engine_options:  # The sampler starts as another policy.
        engine.rollout.update_params(nnx.state(engine.inference_worker.get_model("reference")))
    clips = {"epsilon": CLIP, "clip_range_value": VALUE_CLIP, "sampler_is_threshold": CAP}
    learner = make_learner(
        engine, clock=clock, loss_mean=mean, num_iterations=2, sampler_is="token", **clips
    )
    collected = record(monkeypatch, learner, "collect")
    learner.train([BATCH])

    rows = want.lay_out(collected[0][1].episodes)
    tokens, mask = rows["tokens"], rows["mask"]
    old, old_values = np.array(want.log_probs(actor, tokens)), np.array(want.values(critic, tokens))
    advantages, targets, nodes = want.estimate(rows, old_values, clock)
    importance = np.minimum(np.exp(np.nan_to_num(old - rows["sampled"])), CAP)
    if "rollout" in engine_options:
        assert importance[mask > 0].max() == CAP
        assert importance[mask > 0].min() < 0.95

    def share(on):
        return on / on.sum() if mean == "token" else on / np.maximum(on.sum(1)[:, None], 1) / 6

    def policy_loss(model):
        ratio = jnp.exp(want.log_probs(model, tokens) - old)
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
        return -gain * importance * share(mask)

    def value_loss(model):
        new = want.values(model, tokens)
        held = jnp.clip(new, old_values - VALUE_CLIP, old_values + VALUE_CLIP)
        return jnp.maximum((new - targets) ** 2, (held - targets) ** 2) / 2 * share(nodes)

    for trainer, start, loss in [
        (engine.actor_trainer, actor, policy_loss),
        (engine.critic_trainer, critic, value_loss),
    ]:
        assert np.abs(weights(trainer.model) - weights(start)).max() > 1e-3
        assert_close(weights(trainer.model), descend(start, loss, mini_batches))
    trained = weights(engine.actor_trainer.model)
    engine.maybe_restore_rollout_for_generation()
    sampler = weights(engine.rollout.model())
    assert (sampler == trained.astype(sampler.dtype)).all()


def test_sao_with_an_entropy_bonus(monkeypatch):
    engine = make_engine(rollout={"data_type": jnp.bfloat16})
    actor, critic = copies(engine)
    engine.rollout.update_params(nnx.state(engine.inference_worker.get_model("reference")))
    options = dict(ratio_mask=(0.9, 1.2), critic_updates=3, clip_range_value=np.inf)
    learner = make_learner(engine, clock="skip_observation", entropy_coef=0.5, **options)
    collected = record(monkeypatch, learner, "collect")
    learner.train([BATCH])

    rows = want.lay_out(collected[0][1].episodes)
    tokens, mask = rows["tokens"], rows["mask"]
    old, share = np.array(want.log_probs(actor, tokens)), mask / mask.sum()
    advantages, targets, _ = want.estimate(rows, want.values(critic, tokens), "skip_observation")
    ratio = np.exp(np.nan_to_num(old - rows["sampled"]))
    dropped = (ratio <= 0.9) | (ratio >= 1.2)

    def entropy(model):
        logits = want.before_each_token(model, tokens) / setup.TEMPERATURE
        return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)

    def policy_loss(model):
        gain = ~dropped * ratio * advantages * want.log_probs(model, tokens)
        return -(gain + 0.5 * entropy(model)) * share

    def value_loss(model):
        return (want.values(model, tokens) - targets) ** 2 / 2 * share

    assert_close(weights(engine.actor_trainer.model), descend(actor, policy_loss, 1, passes=1))
    assert_close(weights(engine.critic_trainer.model), descend(critic, value_loss, 1, passes=3))
    assert 0.05 < (dropped * share).sum() < 0.95
    metrics = {"entropy": entropy(actor), "clip_fraction": dropped}
    for name, x in (metrics | {"approx_kl": ratio - 1 - np.log(ratio)}).items():
        logged = engine.actor_trainer.metrics_logger.get_metric("actor", name, "train")
        assert_close(logged, (x * share).sum())


def test_clip_fraction_counts_the_tokens_that_lose_their_gradient():
    ratio = np.float32([[1.25, 1.4, 0.5, 0.5, 0.9, 2.0, 4.0, 4.0, 4.0]])
    advantages = np.float32([[1, 1, 1, -1, -1, -1, -1, 0, 1]])
    mask, zeros = np.arange(9)[None] < 8, np.zeros_like(ratio)
    example = TrainExample(
        **dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids"]),
        completion_mask=mask,
        advantages=advantages,
        old_per_token_logps=zeros,
        policy_weights=zeros,
        batch_share=np.ones(1),
    )
    config = setup.make_config(epsilon=0.2, epsilon_high=0.3, epsilon_c=3.0)
    metrics = actor_loss((np.log(ratio), zeros), example, config).aux_metrics
    assert_close(metrics["clip_fraction"].compute(), 3 / 8)  # Tokens 1, 3 and 6.


@pytest.mark.parametrize("sampler", setup.SAMPLERS)
def test_the_next_batch_is_played_while_this_one_trains(monkeypatch, sampler):
    engine, started, update = make_engine(sampler), threading.Event(), Trainers.mini_batches

    class Signals(setup.Scripted):
        def _step_impl(self, action):
            if self.extra_kwargs["group_id"] >= 8:  # The second batch, on the first weights.
                started.set()
            return super()._step_impl(action)

    def wait_for_the_next_batch(self, example):
        assert started.wait(120)
        return update(self, example)

    monkeypatch.setattr(Trainers, "mini_batches", wait_for_the_next_batch)
    learner = make_learner(engine, {"env_class": Signals}, off_policy_steps=1, sampler_is="token")
    logged, steps = setup.metrics_of(engine), record(monkeypatch, learner, "_update")
    learner.train([BATCH] * 4, eval_dataset=[BATCH])
    assert engine.global_steps == engine.actor_trainer.train_steps == 4
    gaps = [logged["train", step]["tbgae/sampler_log_prob_gap"] for step in (0, 1)]
    assert gaps[0] < 1e-5 < gaps[1]
    stale = steps[1][0]
    assert np.abs(stale.sampler_is_weights - 1)[stale.completion_mask].max() > 1e-4


def test_a_model_that_packing_would_change_is_refused():
    class SeesItsPlace(nnx.Module):
        def __init__(self):
            self.kernel = nnx.Param(jnp.ones((1, 1)))

        def __call__(self, tokens, positions, cache, attention_mask):
            return jnp.cumsum(1.0 * tokens, 1)[..., None] @ self.kernel[...]

    with pytest.raises(ValueError, match="critic gives other results when episodes share a row"):
        make_learner(make_engine(models={"critic": SeesItsPlace()}, training=PACKED))


@pytest.mark.skipif(
    not hasattr(setup.rl_cluster.RLTrainingConfig, "train_trajectory_micro_batch_size"),
    reason="needs Tunix 0.1.9",
)
def test_micro_batches_that_count_episodes_change_no_result():
    results = []
    for sizes in ({}, {"train_trajectory_micro_batch_size": 2, "num_generations": 4}):
        engine = make_engine(training={"mini_batch_size": 2} | sizes)
        make_learner(engine, num_generations=4).train([{"script": ["three_turns", "endless"]}])
        assert engine.actor_trainer.train_steps == 1
        results.append((weights(engine.actor_trainer.model), weights(engine.critic_trainer.model)))
    assert_close(*results)
