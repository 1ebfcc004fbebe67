"""A critic made from any of Tunix's models."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from tunix.rl.utils import get_pytree_mesh_info
from tunix.sft.utils import is_lora_enabled


def make_critic(actor: Any, *, layers: int | None = None) -> nnx.Module:
    """A copy of `actor`, or of its first `layers`, with a value head that starts at 0.

    It is sharded like the actor. Under LoRA, the head trains beside the adapters.
    """
    if layers is not None and not 1 <= layers <= len(actor.layers):
        raise ValueError(f"layers is {layers}; expected 1 to the actor's {len(actor.layers)}.")
    transformer = nnx.clone(actor)
    transformer.layers = nnx.List(list(transformer.layers)[:layers])
    if hasattr(transformer, "lm_head"):
        del transformer.lm_head
    # A clone shares the actor's buffers, which some samplers delete.
    nnx.update(transformer, jax.tree.map(jnp.copy, nnx.state(transformer)))
    return Critic(transformer, nnx.LoRAParam if is_lora_enabled(actor) else nnx.Param)


class Critic(nnx.Module):
    """`kind` is the type of parameter that Tunix trains in this model."""

    def __init__(self, transformer: Any, kind: type) -> None:
        mesh = get_pytree_mesh_info(nnx.state(transformer))
        everywhere = mesh and jax.NamedSharding(mesh, jax.P())
        self.transformer = transformer  # Tunix looks under this name for the arguments it takes.
        self.kernel = kind(jnp.zeros((transformer.config.embed_dim, 1), device=everywhere))
        self.bias = kind(jnp.zeros(1, device=everywhere))

    def __call__(
        self,
        tokens: Any,
        positions: Any,
        cache: Any = None,
        attention_mask: Any = None,
        **rest: Any,
    ) -> jax.Array:
        """`[B, T, 1]`, in float32: the value after each token."""
        hidden, _ = self.transformer(
            tokens, positions, cache, attention_mask, skip_lm_head=True, **rest
        )
        # By default, an accelerator rounds the inputs of a float32 matrix product.
        values = jnp.matmul(hidden.astype(jnp.float32), self.kernel[...], precision="highest")
        return values + self.bias[...]
