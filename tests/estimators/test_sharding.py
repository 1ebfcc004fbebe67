"""Any sharding gives the oracle's answer, with little traffic."""

import functools
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tbgae_jax as tb
from tests import fuzz
from tests.helpers import oracle
from tests.helpers.cases import EVERYTHING, PER_TOKEN, map_tokens, random_case, split_arrays
from tests.helpers.support import CLOCKS, ROOT, assert_close, collectives, make_mesh

AXES = {"batch_axis": "data", "time_axis": "time"}


def a_case(shape=(8, 48), clock="turn", features=EVERYTHING):
    return random_case(np.random.default_rng(5), shape, clock, features) | {"gamma": 0.9}


def shardings(arrays, mesh, rows="data", time=None):
    return {n: NamedSharding(mesh, P(rows, time) if n in PER_TOKEN else P(rows)) for n in arrays}


def shapes(arrays, mesh, rows, length, time="time"):
    sizes = {
        n: (rows, length) if n in PER_TOKEN else (rows, *x.shape[1:]) for n, x in arrays.items()
    }
    places = shardings(arrays, mesh, time=time)
    return {
        n: jax.ShapeDtypeStruct(sizes[n], x.dtype, sharding=places[n]) for n, x in arrays.items()
    }


def call_in_zigzag_order(function, **case):
    """`function` on arrays in the zigzag order of four shards, with its results in time order."""
    inverse = np.argsort(oracle.zigzag(np.arange(case["values"].shape[-1]), 4))
    result = function(**map_tokens(lambda x: oracle.zigzag(x, 4), case))
    return tuple(np.asarray(x)[..., inverse] for x in result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("clock", "features", "explicit", "stop_gradient"),
    [
        ("all_token", EVERYTHING, False, True),
        ("turn", EVERYTHING, False, False),
        ("skip_observation", {"rewards", "segment_ids", "adaptive"}, True, True),
    ],
)
def test_sharded_gae_takes_every_keyword(clock, features, explicit, stop_gradient):
    options = AXES | {"mesh": make_mesh((2, 4), explicit=explicit), "order": "zigzag"}
    sharded = functools.partial(tb.sharded_gae, **options, stop_gradient=stop_gradient)
    function = functools.partial(call_in_zigzag_order, sharded)
    fuzz.check(np.random.default_rng(6), (16, 80), clock, features, calls=20, function=function)


@pytest.mark.slow
def test_sharded_time_is_right_without_a_mesh_in_the_layout():
    case, sharding = a_case(), NamedSharding(make_mesh((2, 4)), P("data", "time"))
    sharded = map_tokens(lambda x: jax.device_put(x, sharding), case)
    assert_close(tb.gae(**sharded), oracle.gae(**case))


def test_inside_shard_map():
    def call_on_shards(**case):
        arrays, settings = split_arrays(case)
        local = jax.shard_map(
            lambda x: tb.gae_on_shard(**x, **settings, axis_name="time", order="zigzag"),
            mesh=make_mesh((1, 4)),
            in_specs=({name: P(None, "time") if name in PER_TOKEN else P() for name in arrays},),
            out_specs=P(None, "time"),
        )
        return jax.jit(local)(arrays)

    assert_close(call_in_zigzag_order(call_on_shards, **a_case()), oracle.gae(**a_case()))


def test_inside_pmap():
    case = a_case(features={"outcome"})
    pieces = (np.stack(np.split(case[name], 8, -1)) for name in ("values", "action_mask"))
    rest = {name: x for name, x in case.items() if name not in PER_TOKEN}
    got = jax.pmap(lambda *x: tb.gae_on_shard(*x, **rest, axis_name="t"), "t")(*pieces)
    assert_close(tuple(np.concatenate(np.asarray(x), -1) for x in got), oracle.gae(**case))


@pytest.mark.parametrize("rows", [0, 1, 8, 11])
def test_pmap_takes_any_number_of_rows(rows):
    case = a_case((rows, 21), features={"outcome"}) if rows else a_case((1, 21), features=())
    case = map_tokens(lambda x: x[:rows], case) | ({} if rows > 1 else {"outcome": 0.5})
    want = oracle.gae(**case)
    assert_close(tb.pmap_gae(**case), want)
    assert_close(tb.pmap_gae(**map_tokens(jax.device_put, case)), want)


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_every_way_to_hand_over_arrays(explicit):
    mesh, case = make_mesh((2, 2, 2), ("a", "b", "time"), explicit), a_case(features={"outcome"})
    arrays, settings = split_arrays(case)

    def call(arrays):
        return tb.sharded_gae(
            **arrays, **settings, mesh=mesh, batch_axis=("a", "b"), time_axis="time"
        )

    want = shardings(arrays, mesh, ("a", "b"), "time")
    for given in (
        arrays,
        jax.device_put(arrays, want),
        jax.device_put(arrays, shardings(arrays, mesh, "b")),
    ):
        results = [call(given), jax.jit(call)(given)]
        with jax.set_mesh(mesh):
            results += [call(given), jax.jit(call)(given)]
        for result in results:
            assert_close(result, oracle.gae(**case))
            assert all(x.sharding.is_equivalent_to(want["values"], 2) for x in result)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((8, 3, 20), {"batch_axis": "data"}),
        ((48,), {"time_axis": ("data", "time")}),
        ((2, 0), AXES),
    ],
)
def test_other_shapes(shape, axes):
    case = a_case(shape, features={"outcome"})
    assert_close(tb.sharded_gae(**case, mesh=make_mesh((2, 4)), **axes), oracle.gae(**case))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 48), AXES, "batch_axis.*multiple of 2"),
        ((2, 50), AXES, "time_axis.*multiple of 4"),
        ((2, 52), AXES | {"order": "zigzag"}, "zigzag order.*multiple of 8"),
        ((2, 48), {"order": "zigzag"}, "time_axis is None"),
        ((2, 48), {"order": "striped"}, "order is 'striped'"),
        ((2, 48), {"time_axis": "sequence"}, "time_axis is 'sequence'"),
        ((4, 48), {"batch_axis": "time", "time_axis": "time"}, "twice"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=message):
        tb.sharded_gae(**a_case(shape), mesh=make_mesh((2, 4)), **options)


def test_zigzag_order():
    x = np.arange(48).reshape(2, 24)
    for shards in (1, 2, 3, 4):
        there = tb.to_zigzag(x, shards)
        np.testing.assert_array_equal(there, oracle.zigzag(x, shards))
        np.testing.assert_array_equal(tb.from_zigzag(there.T, shards, axis=0), x.T)
    assert tb.to_zigzag(np.arange(8), 2).tolist() == [0, 1, 6, 7, 2, 3, 4, 5]  # As in MaxText.
    with pytest.raises(ValueError, match=r"multiple of 2 \* shards"):
        tb.to_zigzag(x, 5)


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    ("clock", "features"),
    [("turn", EVERYTHING), ("all_token", {"rewards", "segment_ids", "adaptive"})],
)
def test_plain_gae_keeps_rows_sharded_with_no_collective(explicit, clock, features):
    case = a_case(clock=clock, features=features)
    arrays, settings = split_arrays(case)
    arrays = jax.device_put(arrays, shardings(arrays, make_mesh((8, 1), explicit=explicit)))
    compiled = jax.jit(lambda x: tb.gae(**x, **settings)).lower(arrays).compile()
    assert collectives(compiled) == []
    for result in (compiled(arrays), tb.gae(**arrays, **settings)):
        assert_close(result, oracle.gae(**case))
        assert all(x.sharding.is_equivalent_to(arrays["values"].sharding, 2) for x in result)


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("length", [8, 200, 256, 768])
def test_plain_gae_is_right_on_sharded_time(explicit, length):
    case = a_case((2, length))
    arrays, settings = split_arrays(case)
    places = shardings(arrays, make_mesh((2, 4), explicit=explicit), time="time")
    assert_close(tb.gae(**jax.device_put(arrays, places), **settings), oracle.gae(**case))


def test_vmap_and_pmap_on_an_explicit_mesh():
    case = a_case(features={"outcome"})
    arrays, settings = split_arrays(case)
    arrays = jax.device_put(arrays, shardings(arrays, make_mesh((8, 1), explicit=True)))
    assert_close(jax.vmap(lambda x: tb.gae(**x, **settings))(arrays), oracle.gae(**case))
    with pytest.raises(ValueError, match=r"Call tb\.gae"):
        tb.pmap_gae(**arrays, **settings)


def compile_sharded(case, shape, length, order="zigzag"):
    arrays, settings = split_arrays(case)
    mesh = make_mesh(shape)
    program = jax.jit(lambda x: tb.sharded_gae(**x, **settings, mesh=mesh, order=order, **AXES))
    return program.lower(shapes(arrays, mesh, 8, length)).compile()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("clock", "features", "most"),
    [
        ("skip_observation", {"outcome"}, 1),
        ("all_token", {"outcome"}, 2),
        ("turn", EVERYTHING, 2),
        ("turn", {"outcome", "segment_ids", "adaptive"}, 3),
    ],
)
def test_traffic_does_not_grow_with_length(clock, features, most):
    case = a_case(clock=clock, features=features)
    short, long = (collectives(compile_sharded(case, (2, 4), n)) for n in (128, 16_384))
    assert sorted(short) == sorted(long)
    assert 1 <= len(long) <= most


def test_memory_falls_with_the_devices():
    def memory(shape):
        used = compile_sharded(a_case(features={"outcome"}), shape, 262_144).memory_analysis()
        return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes

    assert memory((2, 4)) < 1.02 * memory((1, 2)) / 4


@pytest.mark.parametrize("clock", CLOCKS)
def test_export_for_256_tpus_at_the_papers_size(clock):
    arrays, settings = split_arrays(a_case(clock=clock))
    mesh = AbstractMesh((64, 4), ("data", "time"))
    program = jax.jit(lambda x: tb.sharded_gae(**x, **settings, mesh=mesh, order="zigzag", **AXES))
    exported = jax.export.export(program, platforms=["tpu"])(shapes(arrays, mesh, 256, 262_144))
    assert exported.nr_devices == 256
    assert not re.search(r"stablehlo\.(while|custom_call)", exported.mlir_module())
    assert 1 <= exported.mlir_module().count('"stablehlo.all_gather"') <= 2


def run_in_two_processes(*command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"cwd": ROOT, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    flags = ["--coordinator", address, "--processes", "2", "--process-id"]
    hosts = [subprocess.Popen([sys.executable, *command, *flags, i], **options) for i in "01"]
    try:
        outputs = [host.communicate(timeout=240)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], "\n".join(outputs)
    return outputs


@pytest.mark.slow
def test_time_axis_across_two_processes():
    assert all(
        "checked" in output for output in run_in_two_processes("-m", "tests.helpers.two_hosts")
    )


@pytest.mark.slow
def test_pod_example():
    outputs = run_in_two_processes("examples/pod.py", "--cpu-devices", "2", "--length", "4096")
    assert "2 processes, 4 devices" in outputs[0]
    assert "matches tb.gae" in outputs[0]
