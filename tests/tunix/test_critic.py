"""Critics from each of Tunix's models, and critics that cannot train."""

import dataclasses
import importlib

import jax
import numpy as np
import pytest

from tests.helpers import tunix_setup as setup
from tests.helpers.support import make_mesh
from tests.helpers.tunix_setup import make_critic, make_engine, make_learner, nnx, tunix_models

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]

SIZES = dict(num_layers=2, embed_dim=16, hidden_dim=16, num_heads=2, head_dim=16, num_kv_heads=2)
SIZES |= dict(vocab_size=6, num_embed=6, rope_theta=1000, norm_eps=1e-6, sliding_window_size=8)
SIZES |= dict(use_tied_embedding=True, final_logit_softcap=30.0, attn_logits_soft_cap=50.0)
SIZES |= dict(use_post_attn_norm=True, use_post_ffw_norm=True)


@pytest.mark.parametrize("name", ["Gemma3", "Gemma4", "Llama3", "Qwen2", "Qwen3", "Qwen3p5"])
def test_each_model_on_a_mesh(name):
    module = importlib.import_module(f"tunix.models.{name.lower()}.model")
    known = {field.name for field in dataclasses.fields(module.ModelConfig)}
    config = module.ModelConfig(**{key: x for key, x in SIZES.items() if key in known})
    with jax.set_mesh(mesh := make_mesh((2, 2), ("fsdp", "tp"))):
        actor = getattr(module, name)(config, rngs=nnx.Rngs(0))
    critic = make_critic(actor, layers=1)
    assert (len(critic.transformer.layers), len(actor.layers)) == (1, 2)
    pairs = (jax.tree.leaves(nnx.state(x.layers[0])) for x in (actor, critic.transformer))
    assert all(x.sharding == y.sharding and x is not y for x, y in zip(*pairs, strict=True))

    def values(model):
        ids = np.tile(np.arange(4), (2, 1))
        return model(ids, ids, None, np.tile(np.tri(4, dtype=bool), (2, 1, 1)))

    with mesh:
        output, back = jax.jit(lambda x: jax.vjp(values, x))(critic)
        assert output.shape == (2, 4, 1)
        assert not output.any()
        assert back(output + 1)[0].kernel[...].any()


def test_the_value_head_has_full_precision():
    critic, ids = make_critic(tunix_models.tiny(("a",), seed=0)[0]), np.zeros((1, 2), np.int32)
    program = jax.jit(lambda x: x(ids, ids, None, np.ones((1, 2, 2), bool))).lower(critic).as_text()
    *_, head = (line for line in program.splitlines() if "dot_general" in line)
    assert "[HIGHEST, HIGHEST]" in head
    assert head.endswith("tensor<1x2x1xf32>")


def test_the_error_of_a_lora_critic_falls():
    actor = setup.with_lora(tunix_models.tiny(("a", "b", "c"), seed=0)[0])
    models = {"actor": actor, "critic": make_critic(actor)}
    engine = make_engine(models=models, optimizer=setup.optax.adam(0.01))
    learner = make_learner(engine, gamma=1.0, gae_lambda=1.0, critic_warmup_steps=99)

    def error():
        _, example, _ = learner.collect({"script": ["one_turn"] * 32})
        return np.mean((example.old_values - example.returns)[example.critic_mask] ** 2)

    before, frozen = error(), setup.weights(engine.critic_trainer.model.transformer.embedder)
    learner.train([{"script": ["one_turn"] * 32}] * 15)
    assert error() < 0.2 * before
    assert (setup.weights(engine.critic_trainer.model.transformer.embedder) == frozen).all()


def test_critics_that_cannot_train_are_refused():
    plain, _ = tunix_models.tiny(("a", "b", "c"), seed=0)
    actor = setup.with_lora(nnx.clone(plain))
    with pytest.raises(ValueError, match="value head is frozen"):
        make_learner(make_engine(models={"actor": actor, "critic": setup.HandWrittenCritic(actor)}))
    with pytest.raises(ValueError, match=r"output of shape \[B, T, 5\]"):
        make_learner(make_engine(models={"critic": plain}))
    with pytest.raises(ValueError, match="layers is 2"):
        make_critic(plain, layers=2)
