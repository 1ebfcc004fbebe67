"""What the whole training step looks like when it is exported for a TPU pod."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tbgae_jax as tb

ROWS, LENGTH, SEGMENTS = 256, 262_144, 512
MESH = AbstractMesh((64, 4), ("data", "time"))
BLOCKS_PER_DEVICE = ROWS * LENGTH // MESH.size // 64


def step(batch, clock):
    layout = tb.Layout.from_batch(
        batch, mesh=MESH, batch_axis="data", time_axis="time", order="zigzag"
    )
    values, mask = batch["values"], batch["action_mask"]
    call = dict(clock=clock, gamma=1.0, lambda_=0.95, outcome=batch["outcome"], rewards=values)
    advantages, targets = tb.gae(values, layout, **call)
    weights = [tb.loss_weights(mask, mean=mean, layout=layout) for mean in ("episode", "token")]
    return tb.whiten(advantages, mask), targets, weights, tb.summarize(values, layout, **call)


def shapes(types):
    return [tuple(map(int, x.split("x")[:-1])) for x in re.findall(r"tensor<([^>]*)>", types)]


@pytest.mark.parametrize(
    ("clock", "options"),
    [
        ("turn", dict(truncated=[True])),
        ("skip_observation", {}),
        pytest.param("all_token", dict(truncated=[True], chains=True), marks=pytest.mark.slow),
    ],
)
def test_no_gather_scatter_or_loop_per_token(clock, options):
    def full_size(x):
        per_token = x.shape[1] > 1
        sharding = NamedSharding(MESH, P("data", "time" if per_token else None))
        return jax.ShapeDtypeStruct(
            (ROWS, LENGTH if per_token else SEGMENTS), x.dtype, sharding=sharding
        )

    spans = [("prompt", {"values": np.float32([0])})]
    batch = tb.collate([spans], per_episode={"outcome": np.float32([1])}, labels=True, **options)
    exported = jax.export.export(jax.jit(step, static_argnums=1), platforms=["tpu"])
    text = exported(jax.tree.map(full_size, batch), clock).mlir_module()

    gathered = re.findall(r'"stablehlo.gather".* -> (.*)', text)
    scattered = re.findall(r'"stablehlo.scatter"[\s\S]*?\}\) : \(tensor<[^>]*>, (.*) ->', text)
    assert gathered
    assert scattered
    most = ROWS * SEGMENTS if "chains" in options else BLOCKS_PER_DEVICE * 3
    assert max(map(math.prod, shapes("".join(gathered + scattered)))) <= most
    pinned = shapes("".join(re.findall(r"optimization_barrier .*", text)))
    assert pinned
    assert not [x for x in pinned if x[-1:] == (8,) and math.prod(x) > BLOCKS_PER_DEVICE]
    assert "custom_call" not in text
    assert "stablehlo.while" not in text
