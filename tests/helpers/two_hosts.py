"""One of two processes that share the time axis. `test_sharding.py` starts both."""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.cases import EVERYTHING, PER_TOKEN, map_tokens, random_case


def main(address, processes, process):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        int(processes),
        int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    case = random_case(np.random.default_rng(0), (8, 64), "turn", EVERYTHING) | {"gamma": 0.9}
    want = [oracle.zigzag(x, 2) for x in oracle.gae(**case)]
    case = map_tokens(lambda x: oracle.zigzag(x, 2), case)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("time", "data"), (kind, kind))
        options = {"mesh": mesh, "batch_axis": "data", "time_axis": "time", "order": "zigzag"}
        sharding = NamedSharding(mesh, PartitionSpec("data", "time"))

        def spread(x, sharding=sharding):
            return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        for given in (case, map_tokens(spread, case)):
            for got, expected in zip(tb.sharded_gae(**given, **options), want, strict=True):
                assert not got.is_fully_addressable
                for shard in got.addressable_shards:
                    np.testing.assert_allclose(shard.data, expected[shard.index], atol=1e-5)

        bad = {name: case[name].copy() for name in PER_TOKEN}
        bad["action_mask"][5, 60], bad["turn_ends"][5, 60] = False, True
        with pytest.raises(ValueError, match="turn_ends is set at row 5, position 60"):
            tb.sharded_gae(**case | map_tokens(spread, bad), **options)
    print("checked")


if __name__ == "__main__":
    main(*sys.argv[2::2])
