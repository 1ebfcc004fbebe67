"""A multi-turn tool task, and a small token-level actor and critic for it.

The agent opens a chain of locks. The prompt shows a key. In each turn the agent thinks for
some tokens and ends with a tool argument, which must be the one that fits the latest key. The
tool answers with the next key, or with an error from then on, and then with filler. The only
reward is 1 at the end if every call was right, so the first turn matters as much as the last.

    key | think think ARG | key fill fill | think think ARG | key fill fill | think think ARG

In the hardest variant the argument fills the turn, and the tool never reports an error.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import tbgae_jax as tb

KEYS = 3  # Tokens 0 to 2 are the agent's, 3 to 5 are keys, then the error, then filler.
ERROR = 2 * KEYS
VOCABULARY = ERROR + 5
WIDTH = 32

type Network = dict[str, Array]


class Rollouts(NamedTuple):
    tokens: Array  # [B, T]
    outcome: Array  # [B]


@dataclasses.dataclass(frozen=True)
class Task:
    """The shape and the rules of an episode.

    Attributes:
        argument_tokens: How many tokens at the end of a turn must be right.
        shows_errors: False makes the tool answer a wrong call with a key too, so that success
            shows only in the outcome.
        initial_success: How often the untrained actor succeeds. It stands in for pretraining,
            without which a long task gives no reward to learn from. By default the actor guesses.
        rewards_progress: True makes the outcome the share of the calls before the first mistake.
    """

    turns: int = 3
    turn_tokens: int = 4
    filler: int = 8
    argument_tokens: int = 1
    shows_errors: bool = True
    initial_success: float | None = None
    rewards_progress: bool = False

    def __post_init__(self) -> None:
        if min(self.turns, self.turn_tokens, self.filler + 1) < 1:
            raise ValueError("turns and turn tokens must be 1 or more, and filler 0 or more")
        if not 1 <= self.argument_tokens <= self.turn_tokens:
            raise ValueError(f"argument tokens must be from 1 to the turn's {self.turn_tokens}")
        if self.initial_success is not None and not 0 < self.initial_success < 1:
            raise ValueError("initial success must be above 0 and below 1")

    @property
    def action_mask(self) -> np.ndarray:
        """One row's. Each turn is followed by its observation, the last one too."""
        turn = [True] * self.turn_tokens + [False] * (1 + self.filler)
        return np.array([False] + turn * self.turns)

    @property
    def stages_per_turn(self) -> int:
        return 1 + self.argument_tokens

    @property
    def stages(self) -> np.ndarray:
        """At each position: the calls made so far, and which argument token comes next, if any."""
        thinking = [0] * (self.turn_tokens - self.argument_tokens)
        turn = [*thinking, *range(1, self.stages_per_turn)]
        turn += [self.stages_per_turn] * (1 + self.filler)
        stages = self.stages_per_turn * np.arange(self.turns)[:, None] + turn
        return np.append(stages, stages.max())

    @property
    def head_start(self) -> float:
        """The bonus on the right token's logit that gives `initial_success`."""
        if self.initial_success is None:
            return 0.0
        per_token = self.initial_success ** (1 / (self.turns * self.argument_tokens))
        return float(np.log((KEYS - 1) * per_token / (1 - per_token)))

    def right_token(self, result: Array, stage: Array) -> Array:
        """The token that fits the key `result` at this stage, or −1 where any token will do."""
        # Random offsets, so that no token of an argument can be guessed from the one before.
        offsets = np.random.RandomState(0).randint(KEYS, size=self.stages.max() + 1)
        calls, index = jnp.divmod(stage, self.stages_per_turn)
        offset = jnp.where(index == self.argument_tokens, calls, jnp.asarray(offsets)[stage])
        return jnp.where(index > 0, (result + offset) % KEYS, -1)

    def init_network(self, key: Array, output_count: int) -> Network:
        sizes = {"token": VOCABULARY, "result": VOCABULARY, "stage": self.stages.max() + 1}
        keys = dict(zip(sizes, jax.random.split(key, len(sizes)), strict=True))
        tables = {name: jax.random.normal(keys[name], (n, WIDTH)) / 2 for name, n in sizes.items()}
        return tables | {"head": jnp.zeros((WIDTH, output_count))}

    def compute_log_probs(self, actor: Network, tokens: Array) -> Array:
        """Each generated token's log-probability."""
        return select_log_probs(self._apply_actor(actor, *self._get_inputs(tokens)), tokens)

    def compute_values(self, critic: Network, tokens: Array) -> Array:
        """The value before each token."""
        return tb.shift_values(_apply_network(critic, *self._get_inputs(tokens))[..., 0])

    def roll_out(self, actor: Network, key: Array, episode_count: int) -> Rollouts:
        """Samples episodes one token at a time."""

        def play_turn(state: tuple[Array, Array, Array], turn: tuple) -> tuple[tuple, tuple]:
            (token, result, success), (stages, noise, next_key, filler) = state, turn

            def sample_token(token: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
                stage, gumbel = step
                token = (self._apply_actor(actor, token, result, stage[None]) + gumbel).argmax(-1)
                return token, token

            _, generated = jax.lax.scan(sample_token, token, (stages, noise))
            right = self.right_token(result[None], stages[:, None])
            success &= (generated == right)[-self.argument_tokens :].all(0)
            answer = jnp.where(success, next_key, ERROR) if self.shows_errors else next_key
            tokens = jnp.concatenate([generated, answer[None], filler])
            return (tokens[-1], answer, success), (tokens, success.astype(jnp.float32))

        sampling, drawing, filling = jax.random.split(key, 3)
        stages = self.stages[np.roll(self.action_mask, -1)].reshape(self.turns, self.turn_tokens)
        noise = jax.random.gumbel(sampling, (*stages.shape, episode_count, KEYS))
        keys = jax.random.randint(drawing, (1 + self.turns, episode_count), KEYS, ERROR)
        filler_shape = self.turns, self.filler, episode_count
        filler = jax.random.randint(filling, filler_shape, ERROR + 1, VOCABULARY)
        start = keys[0], keys[0], jnp.ones(episode_count, bool)
        _, (turns, successes) = jax.lax.scan(play_turn, start, (stages, noise, keys[1:], filler))
        tokens = jnp.concatenate([keys[:1], turns.reshape(-1, episode_count)]).T
        return Rollouts(tokens, successes.mean(0) if self.rewards_progress else successes[-1])

    def _apply_actor(self, actor: Network, token: Array, result: Array, stage: Array) -> Array:
        """The logits of the next token."""
        bonus = self.head_start * jax.nn.one_hot(self.right_token(result, stage), KEYS)
        return _apply_network(actor, token, result, stage) + bonus

    def _get_inputs(self, tokens: Array) -> tuple[Array, Array, Array]:
        """After each token of `[B, T]`: that token, the latest result and the stage."""
        positions = np.arange(tokens.shape[-1])
        is_result = ~self.action_mask & (np.roll(self.action_mask, 1) | (positions == 0))
        latest = np.maximum.accumulate(np.where(is_result, positions, 0))
        return tokens, tokens[:, latest], jnp.asarray(self.stages[None])


def select_log_probs(logits: Array, tokens: Array) -> Array:
    """Each token's log-probability under the logits at the position before it."""
    log_probs = jax.nn.log_softmax(jnp.roll(logits, 1, axis=1))
    return (log_probs * jax.nn.one_hot(tokens, KEYS)).sum(-1)


def _apply_network(network: Network, token: Array, result: Array, stage: Array) -> Array:
    """One hidden layer over a token, the latest key or error, and the stage of the episode."""
    inputs = {"token": token, "result": result, "stage": stage}
    hidden = sum(jax.nn.one_hot(x, len(network[n])) @ network[n] for n, x in inputs.items())
    return jax.nn.relu(hidden) @ network["head"]
