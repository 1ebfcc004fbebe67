"""A task that needs attention, with a causal transformer as its actor and as its critic.

The prompt shows one key for each turn. Turn i must end with the token that fits key i. The tool
answers with random filler, so a mistake shows only in the outcome, which is 1 if every call was
right. The critic reads the whole history, and can learn to check the calls itself.

    key key key key | think think ARG | fill fill | think think ARG | fill fill | ...
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tool_task import ERROR, KEYS, VOCABULARY, WIDTH, Network, Rollouts, select_log_probs

import tbgae_jax as tb

HEAD_COUNT = 4


@dataclasses.dataclass(frozen=True)
class RecallTask:
    """It has the methods of `tool_task.Task` that training calls."""

    turns: int = 4
    turn_tokens: int = 3
    filler: int = 2

    @property
    def action_mask(self) -> np.ndarray:
        turn = [True] * self.turn_tokens + [False] * self.filler
        return np.array([False] * self.turns + turn * self.turns)

    def init_network(self, key: Array, output_count: int) -> Network:
        embeddings = {"token": (VOCABULARY, WIDTH), "position": (len(self.action_mask), WIDTH)}
        matrices = dict.fromkeys(("query", "key", "value", "up", "down"), (WIDTH, WIDTH))
        shapes = embeddings | matrices
        return {
            name: jax.random.normal(k, shape) * (1 if name in embeddings else WIDTH**-0.5)
            for k, (name, shape) in zip(jax.random.split(key, 7), shapes.items(), strict=True)
        } | {"head": jnp.zeros((WIDTH, output_count))}

    def compute_log_probs(self, actor: Network, tokens: Array) -> Array:
        """Each generated token's log-probability."""
        return select_log_probs(_apply_transformer(actor, tokens), tokens)

    def compute_values(self, critic: Network, tokens: Array) -> Array:
        """The value before each token."""
        return tb.shift_values(_apply_transformer(critic, tokens)[..., 0])

    def roll_out(self, actor: Network, key: Array, episode_count: int) -> Rollouts:
        """Samples episodes one token at a time."""
        sampling, drawing, filling = jax.random.split(key, 3)
        keys = jax.random.randint(drawing, (episode_count, self.turns), KEYS, ERROR)
        shape = episode_count, len(self.action_mask)
        tokens = jax.random.randint(filling, shape, ERROR + 1, VOCABULARY)

        def sample_token(tokens: Array, position: Array) -> tuple[Array, Array]:
            logits = _apply_transformer(actor, tokens, position[None] - 1)[:, 0]
            token = jax.random.categorical(jax.random.fold_in(sampling, position), logits)
            return tokens.at[:, position].set(token), token

        tokens = tokens.at[:, : self.turns].set(keys)
        tokens, generated = jax.lax.scan(sample_token, tokens, np.flatnonzero(self.action_mask))
        arguments = generated[self.turn_tokens - 1 :: self.turn_tokens].T
        return Rollouts(tokens, (arguments == keys % KEYS).all(1).astype(jnp.float32))


def _apply_transformer(network: Network, tokens: Array, queries: Array | None = None) -> Array:
    """One block with causal attention. It gives the outputs at the positions in `queries`."""
    positions = jnp.arange(tokens.shape[1])
    queries = positions if queries is None else queries
    inputs = jax.nn.one_hot(tokens, VOCABULARY) @ network["token"] + network["position"][None]
    inputs = jax.nn.standardize(inputs)

    def project(x: Array, name: str) -> Array:
        return (x @ network[name]).reshape(*x.shape[:2], HEAD_COUNT, -1)

    hidden = inputs[:, queries]
    hidden += jax.nn.dot_product_attention(
        project(hidden, "query"),
        project(inputs, "key"),
        project(inputs, "value"),
        mask=(positions[None] <= queries[:, None])[None, None],
    ).reshape(hidden.shape)
    hidden += jax.nn.relu(jax.nn.standardize(hidden) @ network["up"]) @ network["down"]
    return jax.nn.standardize(hidden) @ network["head"]
