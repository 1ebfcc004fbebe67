"""Trains a token-level actor and critic with PPO on the multi-turn task in tool_task.py.

    python examples/train_ppo.py --quick --clock turn

The episodes of a batch are spread over all devices. The last line printed is JSON.
"""

import argparse
import dataclasses
import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]
from estimators import ESTIMATORS
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tool_task import KEYS, Network, Task

import tbgae_jax as tb

EPISODES = 64
EPOCHS = 2
OPTIMIZER = optax.adam(3e-3)


class State(NamedTuple):
    actor: Network
    critic: Network
    optimizer: optax.OptState
    key: Array


def init(seed: int | Array, task: Task) -> State:
    for_actor, for_critic, key = jax.random.split(jax.random.key(seed), 3)
    networks = task.init_network(for_actor, KEYS), task.init_network(for_critic, 1)
    return State(*networks, OPTIMIZER.init(networks), key)


def score(networks: tuple[Network, Network], task: Task, tokens: Array) -> tuple[Array, Array]:
    """Each token's log-probability and pre-token value. Both are arbitrary off their masks."""
    actor, critic = networks
    return task.compute_log_probs(actor, tokens), task.compute_values(critic, tokens)


@functools.partial(jax.jit, static_argnames=("task", "clock"))
def train_step(
    state: State, task: Task, clock: str, gamma: float, lambda_: Any
) -> tuple[State, dict[str, Array]]:
    """One batch of rollouts, their advantages, and `EPOCHS` updates.

    `clock` names one of `ESTIMATORS`. For `"two_rates"`, `lambda_` is `(inside, between)`.
    """
    estimator = ESTIMATORS[clock]
    key, for_rollout = jax.random.split(state.key)
    rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
    rollouts = task.roll_out(state.actor, for_rollout, EPISODES + -EPISODES % jax.device_count())
    tokens, outcome = jax.lax.with_sharding_constraint(rollouts, rows)
    mask = jnp.broadcast_to(task.action_mask, tokens.shape)

    networks, optimizer = (state.actor, state.critic), state.optimizer
    old_log_probs, old_values = score(networks, task, tokens)
    advantages, targets = estimator.estimate(old_values, mask, outcome, gamma, lambda_)
    advantages = tb.whiten(advantages, mask)
    nodes = tb.critic_mask(mask, clock=estimator.clock)  # The all-token clock adds observations.
    actor_weights, critic_weights = (tb.loss_weights(x, mean="token") for x in (mask, nodes))

    def loss(networks: tuple[Network, Network]) -> Array:
        log_probs, values = score(networks, task, tokens)
        actor = tb.policy_loss(
            log_probs, old_log_probs=old_log_probs, advantages=advantages, mask=mask
        )
        critic = tb.value_loss(values, old_values=old_values, targets=targets, mask=nodes)
        return (actor_weights * actor + critic_weights * critic).sum()

    for _ in range(EPOCHS):
        updates, optimizer = OPTIMIZER.update(jax.grad(loss)(networks), optimizer)
        networks = optax.apply_updates(networks, updates)
    rates = estimator.rates(mask, gamma, lambda_)
    summary = tb.summarize(old_values, mask, outcome=outcome, **rates) | {"success": outcome.mean()}
    return State(*networks, optimizer, key), summary


@functools.partial(jax.jit, static_argnames="task")
def success_rate(actor: Network, task: Task) -> Array:
    return task.roll_out(actor, jax.random.key(12345), 2048).outcome.mean()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--clock", choices=ESTIMATORS, default="turn")
    parser.add_argument("--gamma", type=float, default=1.0)
    parser.add_argument("--lambda", type=float, default=0.95, dest="lambda_")
    parser.add_argument(
        "--lambda-between", type=float, help="for two_rates: λ between turns (default: --lambda)"
    )
    parser.add_argument("--turns", type=int, default=Task.turns)
    parser.add_argument("--turn-tokens", type=int, default=Task.turn_tokens)
    parser.add_argument("--filler", type=int, default=Task.filler, help="tokens per observation")
    parser.add_argument(
        "--argument-tokens",
        type=int,
        default=Task.argument_tokens,
        help="tokens per turn that matter",
    )
    parser.add_argument(
        "--hide-errors",
        action="store_false",
        dest="shows_errors",
        help="show success only at the end",
    )
    parser.add_argument("--initial-success", type=float, help="give the actor a head start")
    parser.add_argument("--rewards-progress", action="store_true", help="give partial credit")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--quick", action="store_const", dest="steps", const=200, help="200 steps")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    between = args.lambda_ if args.lambda_between is None else args.lambda_between
    if not all(0 <= rate <= 1 for rate in (args.gamma, args.lambda_, between)):
        parser.error("--gamma, --lambda and --lambda-between must lie in [0, 1]")
    if ESTIMATORS[args.clock].two_rates:
        args.lambda_ = args.lambda_, between
    elif args.lambda_between is not None:
        parser.error("--lambda-between needs --clock two_rates")
    try:
        task = Task(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Task)})
    except ValueError as error:
        parser.error(str(error))

    everywhere = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec())
    state = jax.device_put(init(args.seed, task), everywhere)
    before = float(success_rate(state.actor, task))
    print(f"{args.clock} clock, {len(task.action_mask)} tokens, {jax.device_count()} device(s)")
    for step in range(1, args.steps + 1):
        state, summary = jax.block_until_ready(
            train_step(state, task, args.clock, args.gamma, args.lambda_)
        )
        if step % 20 == 0:
            shown = ("success", "explained_variance_of_returns", "first_turn_weight")
            print(
                f"step {step:4}", *(f"{n} {summary[n]:6.3f}" for n in shown), sep="  ", flush=True
            )
    after = float(success_rate(state.actor, task))
    print(json.dumps({"clock": args.clock, "success_before": before, "success_after": after}))


if __name__ == "__main__":
    main()
