"""A tiny agent on Tunix's real engine, with an environment that ends each episode as it is told.

Importing this module skips the test module where Tunix is missing.
"""

import asyncio
import threading
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

from tests.helpers.support import make_mesh

with warnings.catch_warnings(action="ignore"):  # Tunix's own.
    pytest.importorskip("tunix")
    import optax
    import qwix
    from flax import nnx
    from tunix.models.gemma4 import model as gemma4
    from tunix.rl import rl_cluster
    from tunix.rl.agentic.environments.base_environment import BaseTaskEnv, EnvStepResult
    from tunix.rl.agentic.parser.chat_template_parser.parser import QwenChatTemplateParser
    from tunix.rl.rollout.base_rollout import RolloutConfig

    from examples import tunix_models
    from tbgae_jax.tunix import AgenticPPOConfig, AgenticPPOLearner, make_critic
    from tbgae_jax.tunix._imports import TrajectoryCollectEngine

PROMPT, RESPONSE, TURN = 8, 32, 3
SAMPLERS = "vanilla", "vanilla_v2"
STOP = 0  # It is the pad id too, as in SmolLM2.
TEMPERATURE, LEARNING_RATE = 0.8, 0.05

STATUS = {
    "one_turn": "SUCCEEDED",
    "three_turns": "SUCCEEDED",
    "endless": "MAX_STEPS_REACHED",
    "long_reply": "MAX_CONTEXT_LIMIT_REACHED",
    "room_for_one_token": "MAX_CONTEXT_LIMIT_REACHED",
    "late_before_step": "TIMEOUT",
    "late_in_sampler": "TIMEOUT",
    "hangs": "ENV_TIMEOUT",
    "crash_on_creation": "FAILED",
    "crash_on_reset": "FAILED",
    "crash_on_step": "FAILED",
    "crash_on_grading": "FAILED",
    "cancelled": "FAILED",
    "nan_reward": "SUCCEEDED",
}
EVERY_ENDING = {"script": list(STATUS)}
LEFT_OUT = [script for script in STATUS if STATUS[script] == "FAILED"] + ["nan_reward"]


class Scripted(BaseTaskEnv):
    def __init__(self, task, **options):
        super().__init__(task, max_steps=3, final_reward_fn=self.grade, **options)
        self.script, self.closed = task["script"].item(), threading.Event()
        self.crash_if("crash_on_creation")

    def crash_if(self, script):
        if self.script == script:
            raise OSError(script)

    def _initial_observation(self):
        self.crash_if("crash_on_reset")
        return "a b" if len(self.script) % 2 else "c"

    def _step_impl(self, action):
        if self.step_count == 2:
            self.crash_if("crash_on_step")
            if self.script == "cancelled":
                raise asyncio.CancelledError
            if self.script == "hangs":
                self.closed.wait()
        # A reply takes three tokens more than its words.
        room = RESPONSE - min(len(action.split()) + 1, TURN) - 3
        words = {"long_reply": RESPONSE, "room_for_one_token": room - 1}.get(self.script, 2)
        done = self.step_count == {"one_turn": 1, "three_turns": 3, "nan_reward": 2}.get(
            self.script
        )
        return EnvStepResult("b " * words, 0.3 * action.count("a") - 0.125, done, {})

    def grade(self):
        self.crash_if("crash_on_grading")
        return np.nan if self.script == "nan_reward" else 0.7

    def close(self):
        self.closed.set()

    def seconds_left(self, turns):
        times = {
            ("late_before_step", 2, 1): 0,
            ("late_in_sampler", 1, 1): 1e-9,
            ("hangs", 2, 1): 0.01,
        }
        return times.get((self.script, turns, self.step_count), 1e3)


def scripted_time(monkeypatch):
    """Lets the environment say how much time is left, so that no test depends on a real clock."""

    def remaining(self):
        return self.env.seconds_left(len(self.agent.trajectory.steps))

    monkeypatch.setattr(TrajectoryCollectEngine, "_remaining_time", remaining)


def paged_model(seed):
    """A Gemma 4, the one model of Tunix that `vanilla_v2` can sample from."""
    sizes = dict(num_embed=5, embed_dim=32, hidden_dim=16, head_dim=16, global_key_size=16)
    config = gemma4.ModelConfig(
        num_layers=1, num_heads=2, num_kv_heads=2, sliding_window_size=64, **sizes
    )
    return gemma4.Gemma4(config, rngs=nnx.Rngs(seed))


class HandWrittenCritic(nnx.Module):
    """A user's own critic, with other parameter names than `make_critic` gives."""

    def __init__(self, actor):
        self.body = nnx.clone(actor)
        self.head = nnx.Linear(actor.config.embed_dim, 1, rngs=nnx.Rngs(0))

    def __call__(self, tokens, positions, cache, attention_mask):
        return self.head(self.body(tokens, positions, cache, attention_mask, skip_lm_head=True)[0])


def with_lora(model):
    provider = qwix.LoraProvider(module_path=".*(gate|up|down)_proj", rank=4, alpha=4.0)
    ids = np.zeros((1, 2), np.int32)
    inputs = ids, ids, None, np.ones((1, 2, 2), bool)
    return qwix.apply_lora_to_model(model, provider, *inputs, rngs=nnx.Rngs(0))


def make_engine(
    sampler="vanilla",
    *,
    optimizer=None,
    devices=1,
    models=(),
    training=(),
    rollout=(),
    evaluation=None,
    cluster=(),
):
    actor, tokenizer = tunix_models.tiny(("a", "b", "c"), seed=0)
    reference, _ = tunix_models.tiny(tokenizer.words, seed=1)
    if sampler == "vanilla_v2":
        actor, reference = paged_model(0), paged_model(1)
        sizes = {"max_num_seqs": 16, "max_num_batched_tokens": 64, "chunked_prefill_length": 16}
        rollout = {f"rollout_vanilla_v2_{name}": x for name, x in sizes.items()} | dict(rollout)
    critic = make_critic(actor)
    critic.kernel[...] = 0.1 * jax.random.normal(jax.random.key(0), critic.kernel.shape)
    optimizer = optimizer or optax.sgd(LEARNING_RATE)
    training = {"eval_every_n_steps": 2, **dict(training)}
    rollout = {
        "max_prompt_length": PROMPT,
        "max_tokens_to_generate": RESPONSE,
        "kv_cache_size": PROMPT + RESPONSE + TURN,
        "temperature": TEMPERATURE,
        "return_logprobs": True,
        **dict(rollout),
    }
    rollout_config = RolloutConfig(**rollout)
    if evaluation:
        modes = {rl_cluster.Mode.TRAIN: {}, rl_cluster.Mode.EVAL: evaluation}
        rollout_config = {mode: RolloutConfig(**rollout | x) for mode, x in modes.items()}
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, make_mesh((devices, 1), ("fsdp", "tp"))),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optimizer, critic_optimizer=optimizer, **training
        ),
        rollout_config=rollout_config,
        rollout_engine=sampler,
        **dict(cluster),
    )
    models = {"actor": actor, "critic": critic, "reference": reference, **dict(models)}
    # A CPU does not report its memory, so vanilla_v2 is told the size of its cache.
    size = "tunix.experimental.generate.utils.resolve_max_device_size_gib"
    with mock.patch(size, return_value=0.001):
        return rl_cluster.RLEngine(**models, tokenizer=tokenizer, cluster_config=config)


def make_config(**options):
    rates = {"clock": "turn", "gamma": 0.9, "gae_lambda": 0.8}
    lengths = {"max_response_length": RESPONSE, "max_turn_length": TURN}
    return AgenticPPOConfig(**rates | lengths | options)


def make_learner(engine, arguments=(), **options):
    parser = QwenChatTemplateParser(engine.tokenizer)
    arguments = {"chat_parser": parser, "env_class": Scripted, **dict(arguments)}
    return AgenticPPOLearner(engine, make_config(**options), **arguments)


def record(monkeypatch, owner, name, call=True):
    """A list that gets the first argument and the result of each call of a method."""
    calls, method = [], getattr(owner, name)

    def spy(first=None, *rest, **options):
        calls.append((first, method(first, *rest, **options) if call else None))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, spy)
    return calls


def metrics_of(engine):
    """A dict that gets `(mode, step): {name: value}` as Tunix logs it."""
    logged = {}

    def log(buffer):
        numbers = {name: op(np.array(x)) for name, (x, op) in buffer.metrics.items() if op}
        logged.setdefault((buffer.mode, buffer.global_steps), {}).update(numbers)

    engine.with_external_metrics_logger(log)
    return logged


def weights(module):
    """All arrays of a model or an optimizer, as one vector."""
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(nnx.state(module))])
