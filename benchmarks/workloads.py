"""Batches with the layouts of real episodes, and each way of calling the library on one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tbgae_jax as tb
from benchmarks import peers
from benchmarks.measure import Program
from tbgae_jax._src.check import timing
from tests.helpers import real

RATES = {"gamma": peers.GAMMA, "lambda_": peers.LAMBDA}
CALL = {"clock": "turn", **RATES}


def packed_gae(**batch: jax.Array) -> tb.Estimate:
    """The turn clock on packed rows, with explicit turns, token rewards and truncation."""
    return tb.gae(batch["values"], tb.Layout.from_batch(batch), **_call(batch))


def packed_step(summarize: bool = False, **batch: jax.Array) -> tuple[Any, ...]:
    """`packed_gae`, whitening, and the weights of an episode mean and of a token mean."""
    layout = tb.Layout.from_batch(batch)
    advantages, targets = packed_gae(**batch)
    weights = [tb.loss_weights(layout, mean=mean) for mean in ("episode", "token")]
    summary = tb.summarize(batch["values"], layout, **_call(batch)) if summarize else None
    return tb.whiten(advantages, layout), targets, *weights, summary


def _call(batch: dict[str, jax.Array]) -> dict[str, Any]:
    return {name: batch.get(name) for name in ("outcome", "rewards", "next_value")} | CALL


class Workload:
    """The real episodes end to end, repeated and cut into rows."""

    def __init__(self, shape: tuple[int, int]) -> None:
        masks = real.real_masks()
        mask = np.resize(np.concatenate(masks), shape)
        values = np.random.default_rng(0).random(shape, np.float32)
        starts = np.resize(np.concatenate([np.arange(len(m)) == 0 for m in masks]), shape)
        starts[:, 0] = True
        self.values, self.mask, self.rewards = map(jnp.asarray, (values, mask, values * mask / 99))
        self.outcome = self.values[:, 0]
        self._starts = starts

    @functools.cached_property
    def packing(self) -> dict[str, jax.Array]:
        ids = np.cumsum(self._starts, -1, np.int32)
        return {"segment_ids": jnp.asarray(ids), "outcome": self.values[:, : ids.max()]}

    def baselines(self) -> dict[str, Program]:
        """The floor, and then the peers, with the one to compare with first."""
        three = self.rewards, self.values, self.mask
        found = {"Floor": Program(timing.copy, three)}
        if "rlax" in peers.INSTALLED:
            longer = jnp.pad(self.values, ((0, 0), (0, 1)))
            found["rlax"] = Program(peers.rlax_gae, (self.rewards, longer))
        else:
            found["`associative_scan`"] = Program(timing.scan_per_token, three)
        if "tunix" in peers.INSTALLED:
            found["Tunix"] = Program(peers.tunix_gae, three)
        return found

    def for_accelerator(self) -> dict[str, Program]:
        """The peers and both backends with token rewards, and then the other common calls."""
        arrays = self.rewards, self.values, self.mask
        programs = self.baselines() | {"`associative_scan`": Program(timing.scan_per_token, arrays)}
        if "rl_triton" in peers.INSTALLED:
            programs["rl-triton"] = Program(peers.triton_gae(self.rewards, self.values), (), False)
        with_rewards = {"rewards": self.rewards, "outcome": None}
        steps = self.steps()
        return programs | {
            "`gae`, reference": self.call(**with_rewards, implementation="associative_scan"),
            "`gae`": self.call(**with_rewards),
            "With an outcome": self.call(),
            "Packed": steps["`gae`"],
            "Step": steps["Step"],
        }

    def call(self, function: Any = tb.gae, jit: bool = True, **changes: Any) -> Program:
        """`function` under the turn clock with an outcome, but for `changes`."""
        given = {"values": self.values, "action_mask": self.mask, "outcome": self.outcome}
        given |= {"clock": "turn", **RATES, **changes}
        arrays = {name: x for name, x in given.items() if isinstance(x, jax.Array)}
        static = {name: x for name, x in given.items() if name not in arrays}
        return Program(lambda arrays: function(**arrays, **static), (arrays,), jit)

    def clocks(self) -> dict[str, Program]:
        return {clock: self.call(clock=clock) for clock in tb.CLOCKS}

    def steps(self) -> dict[str, Program]:
        """The packed call and the packed step, by hand and with the library."""
        ids, outcome = self.packing["segment_ids"], self.packing["outcome"]
        arrays = {"values": self.values, "action_mask": self.mask, "segment_ids": ids}
        arrays |= {
            "rewards": self.rewards,
            "turn_ends": tb.find_turn_ends(self.mask, segment_ids=ids),
        }
        ends_on_observation = np.zeros(outcome.shape, bool)
        rows, ends = np.nonzero(np.diff(ids, append=0))
        ends_on_observation[rows, np.asarray(ids)[rows, ends] - 1] = ~np.asarray(self.mask)[
            rows, ends
        ]
        ours = arrays | {"outcome": outcome, "truncated": (outcome < 0.3) & ends_on_observation}
        index = np.arange(ids.shape[-1], dtype=np.int32)
        ours["positions"] = jnp.asarray(index - np.maximum.accumulate(index * self._starts, -1))
        columns = outcome.shape[-1]
        given = ours | {"truncated": None, "next_value": outcome * ours["truncated"].astype(float)}
        return {
            "`gae` by hand": Program(lambda x: peers.packed_by_hand(**x), (arrays,)),
            "`gae`": Program(lambda x: packed_gae(**x), (ours,)),
            "Step by hand": Program(lambda x: peers.step_by_hand(columns, **x), (arrays,)),
            "Step": Program(lambda x: packed_step(**x), (ours,)),
            "With `next_value`": Program(lambda x: packed_step(**x), (given,)),
            "With `summarize`": Program(lambda x: packed_step(True, **x), (ours,)),
        }

    def resetting(self) -> dict[str, Program]:
        """Time-major steps with done flags."""
        values, rewards, done = self.values.T, self.rewards.T, self.values.T < 0.02
        flags = {"terminated": done, "truncated": jnp.roll(done, 1, 1)}
        ours = {"values": values, "rewards": rewards, "next_values": values + 1, **flags}
        found = {"`step_gae`": Program(lambda x: tb.step_gae(**x, **RATES), (ours,))}
        if "rlax" in peers.INSTALLED:
            longer = jnp.pad(values, ((0, 1), (0, 0)))
            found["rlax"] = Program(peers.rlax_with_dones, (rewards, longer, done))
        return found

    def interfaces(self) -> dict[str, Program]:
        rows, length = self.mask.shape
        ends = {"turn_ends": tb.find_turn_ends(self.mask)}
        packed = self.packing | {"rewards": self.rewards}
        plain = self.call()

        def gradient(values: jax.Array, **rest: Any) -> jax.Array:
            return jax.grad(lambda v: (tb.gae(v, **rest).advantages ** 2).sum())(values)

        def sweep(gamma: float, lambda_: float, **rest: Any) -> tb.Estimate:
            return tb.sweep(gammas=[gamma], lambdas=[lambda_, 1.0], **rest)

        def in_layout(values: jax.Array, **rest: Any) -> tb.Estimate:
            call = {name: rest.pop(name) for name in ("clock", "gamma", "lambda_", "outcome")}
            return tb.gae(values, tb.Layout(**rest), **call)

        columns = self.packing["outcome"].shape[-1]
        links = jnp.full((rows, columns), -1).at[:-1:2, 0].set(columns * jnp.arange(1, rows, 2))
        backwards = jnp.broadcast_to(jnp.arange(length)[::-1], (rows, length))
        shuffled = {"positions": backwards, "order": "positions"}
        mesh = Mesh(np.array(jax.devices()), "time")
        split = NamedSharding(mesh, PartitionSpec(None, "time"))
        sharded = {"values": self.values, "action_mask": self.mask}
        sharded = jax.device_put(sharded, split) | {"mesh": mesh, "time_axis": "time"}
        sharded["outcome"] = jax.device_put(self.outcome, NamedSharding(mesh, PartitionSpec()))
        next_row = jnp.where(jnp.arange(rows) % 4 == 3, -1, jnp.arange(rows) + 1)
        return {
            "`gae` under `jit`": plain,
            "without `jit`": self.call(jit=False),
            "without `jit`, int32 mask": self.call(jit=False, action_mask=self.mask.astype(int)),
            "under `vmap`": Program(jax.vmap(plain.function), plain.arguments),
            "bfloat16 values": self.call(values=self.values.astype(jnp.bfloat16)),
            "`LengthAdaptive`": self.call(lambda_=tb.LengthAdaptive()),
            "token rewards": self.call(rewards=self.rewards),
            "explicit turns": self.call(**ends),
            "packed": self.call(**self.packing),
            "packed, rewards and no outcome": self.call(**packed | {"outcome": None}),
            "packed, `LengthAdaptive`": self.call(**self.packing, lambda_=tb.LengthAdaptive()),
            "λ per position": self.call(lambda_=self.values),
            "gradient in the values": self.call(gradient, stop_gradient=False),
            "`sweep`, 2 settings": self.call(sweep),
            "`pmap_gae`, without `jit`": self.call(tb.pmap_gae, jit=False),
            "`sharded_gae`, zigzag": self.call(tb.sharded_gae, **sharded, order="zigzag"),
            "`chained_gae`": self.call(tb.chained_gae, **ends, next_row=next_row, outcome=1.0),
            "packed parts": self.call(in_layout, **self.packing, **ends, next_segment=links),
            '`order="positions"`': self.call(in_layout, **self.packing, **shuffled),
        }

    def pieces(self) -> dict[str, Program]:
        x, mask, ids = self.values, self.mask, self.packing["segment_ids"]
        calls = {
            "`turn_index`": lambda x, m, i: tb.turn_index(m, segment_ids=i),
            "`terminal_weights`": lambda x, m, i: tb.terminal_weights(m, clock="turn", **RATES),
            "`shift_values`": lambda x, m, i: tb.shift_values(x, segment_ids=i),
            "`move_rewards`": lambda x, m, i: tb.move_rewards(x, m, segment_ids=i),
            "`whiten`": lambda x, m, i: tb.whiten(x, m),
            "`policy_loss`": lambda x, m, i: tb.policy_loss(
                x, old_log_probs=x * x, advantages=x - 0.5, mask=m
            ),
            "`loss_weights`": lambda x, m, i: tb.loss_weights(m, mean="episode", segment_ids=i),
            "`pool`, turn mean": lambda x, m, i: tb.pool(
                x, m, over="turn", how="mean", segment_ids=i
            ),
            "`importance_weights`, episode": lambda x, m, i: tb.importance_weights(
                x, sampler_log_probs=x * x, action_mask=m, over="episode", segment_ids=i
            ),
        }
        return {name: Program(call, (x, mask, ids)) for name, call in calls.items()}
