"""Compiles for GPUs without one, at 256 x 262,144, and reads costs off the programs.

    python -m benchmarks.gpu_compile h100_sxm.txtpb

It needs the CUDA plugin and an XLA device description; docs/performance.md says which.
"""

import argparse
import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tbgae_jax as tb
from benchmarks import peers
from benchmarks.measure import row, table
from benchmarks.traffic import count_traffic
from benchmarks.workloads import packed_gae, packed_step
from tbgae_jax._src.check import timing

ROWS, LENGTH, EPISODES_PER_ROW = 256, 262_144, 64
MESHES = [(2, 4), (64, 4)]
RATES = {"gamma": peers.GAMMA, "lambda_": peers.LAMBDA}
BYTES = {"pred": 1, "u8": 1, "s32": 4, "f32": 4}
ARRAYS = {
    "values": (np.float32, LENGTH),
    "rewards": (np.float32, LENGTH),
    "action_mask": (bool, LENGTH),
    "segment_ids": (np.int32, LENGTH),
    "turn_ends": (bool, LENGTH),
}


def compile_for(mesh: Mesh, function: Callable, *names: str) -> jax.stages.Compiled:
    """`function`, on the named arrays as keywords, sharded over rows and time."""
    arrays = {}
    for name in names:
        outcome = (np.float32, EPISODES_PER_ROW) if "segment_ids" in names else (np.float32,)
        dtype, *sizes = ARRAYS.get(name, outcome)
        dtype = bool if name == "truncated" else dtype
        sharding = NamedSharding(mesh, PartitionSpec("data", *["time"] * (name in ARRAYS)))
        arrays[name] = jax.ShapeDtypeStruct((ROWS, *sizes), dtype, sharding=sharding)
    return jax.jit(lambda arrays: function(**arrays)).lower(arrays).compile()


def mesh_of(devices: Sequence, shape: tuple[int, int]) -> Mesh:
    return Mesh(np.reshape(devices[: math.prod(shape)], shape), ("data", "time"))


def report_traffic(devices: Sequence) -> None:
    """Kernels and bytes per token on one device, beside the floor and a plain scan."""
    with_outcome, with_rewards = (("values", "action_mask", x) for x in ("outcome", "rewards"))
    packed = *with_rewards, "turn_ends", "segment_ids", "outcome", "truncated"
    gae = functools.partial(tb.gae, clock="turn", **RATES)
    programs = {
        "Floor": (timing.copy, with_rewards),
        "Plain `associative_scan`": (timing.scan_per_token, with_rewards),
        "With an outcome": (gae, with_outcome),
        **{
            f"With token rewards, {x}": (functools.partial(gae, clock=x), with_rewards)
            for x in tb.CLOCKS
        },
        "The same, reference backend": (
            functools.partial(gae, implementation="associative_scan"),
            with_rewards,
        ),
        "Packed": (packed_gae, packed),
        "The packed step": (packed_step, packed),
    }
    table("Program", "Kernels", "Bytes moved per token", "Inputs and results", "Temporaries")
    for name, (function, names) in programs.items():
        compiled = compile_for(mesh_of(devices, (1, 1)), function, *names)
        traffic, memory = count_traffic(compiled.as_text()), compiled.memory_analysis()
        floor = memory.argument_size_in_bytes + memory.output_size_in_bytes
        totals = sum(traffic), floor, memory.temp_size_in_bytes
        row(name, len(traffic), *(f"{x / (ROWS * LENGTH):.1f}" for x in totals))


def sharded(devices: Sequence, shape: tuple[int, int], clock: str, packed: bool) -> None:
    mesh = mesh_of(devices, shape)
    layout = {"mesh": mesh, "batch_axis": "data", "time_axis": "time", "order": "zigzag"}
    function = functools.partial(tb.sharded_gae, **layout, clock=clock, **RATES)
    names = "values", "action_mask", "outcome", *["segment_ids"] * packed
    compiled = compile_for(mesh, function, *names)
    found = re.findall(r"= (\w+)\[([\d,]+)\]\S* all-gather(?:-done)?\(", compiled.as_text())
    gathers = [BYTES[dtype] * math.prod(map(int, sizes.split(","))) for dtype, sizes in found]
    memory = compiled.memory_analysis()
    row(
        "{:,} ({} × {})".format(mesh.size, *shape),
        clock + ", packed" * packed,
        len(count_traffic(compiled.as_text())),
        len(gathers),
        f"{sum(gathers):,}",
        f"{4 * ROWS // shape[0] * LENGTH:,}",
        f"{(memory.argument_size_in_bytes + memory.output_size_in_bytes) / 1e6:.2f}",
        f"{memory.temp_size_in_bytes / 1e6:.2f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target_config", type=Path, help="XLA's description of the device")
    config = parser.parse_args().target_config.read_text()
    jax.config.update("jax_platforms", "cpu")
    cluster = topologies.get_topology_desc("gpu", "cuda", topology="1x512x8", target_config=config)
    report_traffic(cluster.devices)
    traffic = "Gathers", "Bytes gathered", "Bytes to gather the values instead"
    memory = "Inputs and results, MB", "Temporaries, MB"
    table("Devices (rows × time)", "Clock", "Kernels", *traffic, *memory)
    for shape in MESHES:
        for clock, packed in (("skip_observation", False), ("turn", False), ("turn", True)):
            sharded(cluster.devices, shape, clock, packed)


if __name__ == "__main__":
    main()
