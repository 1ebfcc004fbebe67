"""What the agentic learner should compute, from Tunix's trajectories. It uses nothing of ours.

Each episode is one unbroken sequence, padded on the right, under a plain causal mask.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import oracle
from tests.helpers.tunix_setup import LEFT_OUT, PROMPT, RESPONSE, STOP, TEMPERATURE, nnx

LENGTH = PROMPT + RESPONSE + 1
REPLY = [1, 3, 3, 0, 1]  # The user's "b b", and the start of the assistant's turn.


def lay_out(episodes, truncation="terminal"):
    names = "tokens", "mask", "ends", "rewards", "sampled"
    rows = {name: np.zeros((len(episodes), LENGTH)) for name in names}
    rows |= {name: np.zeros(len(episodes), int) for name in ("start", "end", "last", "cut")}
    for row, episode in enumerate(episodes):
        script = episode.task["script"].item()
        if script in LEFT_OUT:
            continue
        tokens = list(episode.trajectory.prompt_tokens)
        rows["start"][row] = len(tokens)
        for step in episode.trajectory.steps:
            turn = slice(len(tokens), last := len(tokens) + len(step.assistant_tokens))
            rows["mask"][row, turn], rows["sampled"][row, turn] = 1, step.logprobs
            rows["ends"][row, last - 1], rows["rewards"][row, last - 1] = 1, step.reward
            tokens += [
                *step.assistant_tokens,
                *(() if step.env_tokens is None else step.env_tokens),
            ]
        if script == "room_for_one_token" and tokens[-1] != STOP:
            rows["ends"][row, last - 1] = 0
        rows["cut"][row] = truncation == "bootstrap" and script not in ("one_turn", "three_turns")
        if script == "endless" and rows["cut"][row]:
            tokens += REPLY
        rows["tokens"][row, : len(tokens)] = tokens
        rows["end"][row], rows["last"][row] = len(tokens), last
    return rows | {"tokens": rows["tokens"].astype(np.int32)}


def before_each_token(model, tokens):
    causal = jnp.broadcast_to(jnp.tri(LENGTH, dtype=bool), (len(tokens), LENGTH, LENGTH))
    output = model(tokens, jnp.broadcast_to(jnp.arange(LENGTH), tokens.shape), None, causal)
    return jnp.roll(output[0] if isinstance(output, tuple) else output, 1, axis=1)


@nnx.jit
def values(critic, tokens):
    return before_each_token(critic, tokens)[..., 0]


@nnx.jit
def log_probs(actor, tokens):
    every = jax.nn.log_softmax(before_each_token(actor, tokens) / TEMPERATURE)
    return jnp.take_along_axis(every, tokens[..., None], -1)[..., 0]


def estimate(rows, critic_values, clock, penalty=0, outcome=None):
    """Whitened advantages, targets, and the mask of the critic's nodes."""
    mask, critic_values = rows["mask"] > 0, np.asarray(critic_values)
    successor = rows["last" if clock == "all_token" else "end"]
    advantages, targets = oracle.gae(
        critic_values,
        mask,
        clock=clock,
        gamma=0.9,
        lambda_=0.8,
        rewards=rows["rewards"] - penalty * mask,
        outcome=outcome,
        turn_ends=rows["ends"],
        next_value=rows["cut"] * critic_values[np.arange(len(mask)), successor],
    )
    whitened = (advantages - advantages[mask].mean()) / advantages[mask].std(ddof=1)
    between = (np.arange(LENGTH) >= rows["start"][:, None]) & (
        np.arange(LENGTH) < rows["last"][:, None]
    )
    return whitened * mask, targets, between if clock == "all_token" else mask


def responses(rows, x):
    """The part of each row after its prompt."""
    return np.stack(
        [row[start : start + RESPONSE] for row, start in zip(x, rows["start"], strict=True)]
    )
