"""One PPO gradient for a batch over every device of a pod. Start it once on each host.

    python examples/pod.py --pod --rows 256 --length 262144      # each host of a TPU pod
    python examples/pod.py --cpu-devices 8                       # one machine, no accelerator

Where JAX cannot detect the cluster, give --coordinator, --processes and --process-id instead
of --pod. Every host collates the same batch, and copies only its own devices' share of it.
"""

import argparse
import math
import time

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import tbgae_jax as tb

SETTINGS = {"clock": "turn", "gamma": 0.99, "lambda_": 0.95}
WORDS = 8

type Arrays = dict[str, Array]


def rollout(index: int, length: int) -> list[tuple[str, np.ndarray]]:
    """Stands in for a sampler: an episode of 26 turns that nearly fills half a row."""
    rng = np.random.default_rng(index)
    roles = ["prompt", *["generated", "observation"] * 26]
    sizes = 1 + rng.multinomial(length // 2 - 2 * len(roles), rng.dirichlet(np.ones(len(roles))))
    return [(role, rng.integers(WORDS, size=n)) for role, n in zip(roles, sizes, strict=True)]


def score(params: Arrays, batch: Arrays) -> tuple[Array, Array]:
    """Stands in for a causal model: each label's log-probability, and the value before it."""
    log_probs = jax.nn.log_softmax(params["logits"])[batch["token_ids"], batch["labels"]]
    return log_probs, params["values"][batch["token_ids"]]


@jax.jit
def step(params: Arrays, batch: Arrays, layout: tb.Layout) -> tuple[Arrays, Array]:
    """The gradient of the PPO loss, and the value targets."""
    old_log_probs, old_values = score(params, batch)
    advantages, targets = tb.gae(old_values, layout, outcome=batch["outcome"], **SETTINGS)
    advantages = tb.whiten(advantages, layout)
    weights = tb.loss_weights(layout, mean="episode")

    def loss(params: Arrays) -> Array:
        log_probs, values = score(params, batch)
        actor = tb.policy_loss(
            log_probs, old_log_probs=old_log_probs, advantages=advantages, mask=layout
        )
        critic = tb.value_loss(values, old_values=old_values, targets=targets, mask=layout)
        return (weights * (actor + critic)).sum()

    return jax.grad(loss)(params), targets


def join_cluster(args: argparse.Namespace) -> None:
    """Must come before anything that touches a device."""
    if args.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )
    elif args.pod:
        jax.distributed.initialize()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pod", action="store_true", help="join the cluster that JAX detects")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--cpu-devices", type=int, help="use this many virtual CPU devices")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=262_144)
    parser.add_argument("--time-shards", type=int, help="default: 4, or what the devices allow")
    args = parser.parse_args()
    join_cluster(args)

    shards = args.time_shards or math.gcd(4, jax.device_count())
    replicas = jax.device_count() // shards
    if jax.device_count() % shards or args.rows % replicas or args.length % (2 * shards):
        parser.error(
            f"--time-shards ({shards}) must divide the {jax.device_count()} devices, the devices "
            "left over must divide --rows, and twice --time-shards must divide --length"
        )
    if args.length < 256:
        parser.error("--length must be 256 or more")
    mesh = jax.make_mesh((replicas, shards), ("data", "time"), (AxisType.Auto,) * 2)
    indices = np.arange(2 * args.rows)
    collated = tb.collate(
        [rollout(index, args.length) for index in indices],
        per_episode={"outcome": indices % 3 / 2},
        truncated=indices % 4 == 1,
        **dict(labels=True, pack=True, length=args.length, rows=args.rows, segments=2),
    )
    batch, layout = tb.shard_batch(
        collated, mesh=mesh, batch_axis="data", time_axis="time", order="zigzag"
    )
    params = {"logits": np.zeros((WORDS, WORDS)), "values": np.linspace(0, 1, WORDS)}
    jax.block_until_ready(step(params, batch, layout))
    start = time.perf_counter()
    _, targets = jax.block_until_ready(step(params, batch, layout))
    seconds = time.perf_counter() - start

    everywhere = NamedSharding(mesh, PartitionSpec())
    first_row = jax.jit(lambda x: tb.from_zigzag(x[0], shards), out_shardings=everywhere)(targets)
    row = {name: x[0] for name, x in collated.items()}
    values = params["values"][row["token_ids"]]
    alone = tb.gae(values, tb.Layout.from_batch(row), outcome=row["outcome"], **SETTINGS)
    np.testing.assert_allclose(first_row, alone.targets, atol=1e-5)
    if jax.process_index() == 0:
        print(f"{jax.process_count()} processes, {jax.device_count()} devices, {dict(mesh.shape)}")
        print(f"{args.rows} x {args.length:,} tokens in {seconds * 1e3:.1f} ms")
        print("Row 0 matches tb.gae on one device.")


if __name__ == "__main__":
    main()
