"""The estimator inside Tunix's own PPO learner. It runs where the `tunix` extra is installed."""

import importlib.util

import jax
import numpy as np
import pytest

from tbgae_jax.tunix import register
from tests.helpers import oracle
from tests.helpers.support import assert_close, make_mesh

needs_tunix = pytest.mark.skipif(not importlib.util.find_spec("tunix"), reason="needs Tunix")
pytestmark = pytest.mark.filterwarnings("ignore")  # Tunix's own.


def test_all_token_is_refused():
    with pytest.raises(ValueError, match="sets those values to 0"):
        register(clock="all_token")


def estimator(name):
    from tunix.rl import function_registry

    return function_registry.get_advantage_estimator(name)


def train(name, beta):
    """The toy actor's and critic's parameters, before and after a few steps."""
    import optax
    from flax import nnx
    from tunix.rl import rl_cluster, utils
    from tunix.rl.ppo import ppo_learner
    from tunix.rl.rollout.base_rollout import RolloutConfig
    from tunix.tests import test_common as toy

    words = toy.MockVocab()
    size = toy.ModelConfig(vocab_size=words.GetPieceSize())
    actor, reference = (toy.ToyTransformer(config=size, rngs=nnx.Rngs(0)) for _ in range(2))
    critic = utils.create_critic_model(actor)

    def parameters():
        models = engine.actor_trainer.model, engine.critic_trainer.model
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(nnx.state(models, nnx.Param))])

    optimizers = {f"{role}_optimizer": optax.sgd(0.01) for role in ("actor", "critic")}
    cluster = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, make_mesh((1, 1), ("fsdp", "tp"))),
        rollout_engine="vanilla",
        training_config=rl_cluster.RLTrainingConfig(
            **optimizers, eval_every_n_steps=9, max_steps=3
        ),
        rollout_config=RolloutConfig(
            max_tokens_to_generate=8, max_prompt_length=8, kv_cache_size=32
        ),
    )
    engine = rl_cluster.RLEngine(
        actor=actor, critic=critic, reference=reference, tokenizer=words, cluster_config=cluster
    )
    config = ppo_learner.PPOConfig(advantage_estimator=name, beta=beta, gamma=0.9, gae_lambda=0.8)
    learner = ppo_learner.PPOLearner(engine, config, lambda prompts, **_: [1.0, 3.0])
    before = parameters()
    learner.train([{"prompts": np.array(["hello world", "My name"])}] * 3)
    return before, parameters()


@needs_tunix
@pytest.mark.parametrize("beta", [0.0, 0.04])
def test_skip_observation_trains_as_the_built_in_does(beta):
    before, want = train("gae", beta)
    _, got = train(register(clock="skip_observation"), beta)
    assert np.abs(want - before).max() > 1e-3
    assert_close(got, want)


@needs_tunix
def test_masks_with_gaps():
    rng = np.random.default_rng(0)
    mask = rng.random((4, 30)) < 0.6
    values, rewards = rng.random((2, 4, 30), np.float32) * mask
    arrays = {"rewards": rewards, "values": values, "completion_mask": mask}
    got, want = (
        estimator(name)(**arrays, gamma=0.9, gae_lambda=0.8)
        for name in (register(clock="skip_observation"), "gae")
    )
    assert_close(got, tuple(x * mask for x in want))
    _, targets = estimator(register(clock="turn"))(**arrays, gamma=0.9, gae_lambda=0.8)
    assert_close(
        targets, oracle.gae(values, mask, rewards=rewards, clock="turn", gamma=0.9, lambda_=0.8)[1]
    )


@needs_tunix
def test_a_score_that_the_learner_put_off_the_mask():
    mask, rewards = np.array([[1, 0, 1], [0, 0, 0]]), np.array([[0, 2, 0], [5, 0, 0]])
    _, targets = estimator(register(clock="turn"))(rewards, np.zeros((2, 3)), mask, 0.5, 1.0)
    assert_close(targets, [[1, 0, 2], [0, 0, 0]])
