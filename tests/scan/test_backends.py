"""Both backends against a plain loop, and the compiler workarounds."""

import contextlib
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tbgae_jax as tb
from tbgae_jax._src.scan.affine import Affine, AffineRow
from tbgae_jax._src.scan.backends import scan_row
from tbgae_jax._src.scan.xla import materialize
from tests.helpers.support import ROOT, accelerator_branches, assert_close, make_mesh


@pytest.mark.parametrize(
    ("backend", "length", "reverse", "axis"),
    [
        *(("cpu", n, reverse, -1) for n in (1, 8, 33, 63, 65, 700) for reverse in (False, True)),
        *((x, 700, y, -1) for x in ("cuda", "associative_scan") for y in (False, True)),
        *((x, 700, True, -2) for x in ("cpu", "cuda", "associative_scan")),
        ("cpu", 8200, False, -1),
    ],
)
def test_against_a_loop(backend, length, reverse, axis):
    rng = np.random.default_rng(length)
    offset, decay = rng.random((2, 3, length), np.float32) / 50
    reset = rng.random((3, length)) < np.array([[0], [0.01], [0.5]])
    entering, leaving, slopes = np.zeros((3, 3, length))
    x, slope = np.ones((2, 3))
    for t in range(length)[:: -1 if reverse else 1]:
        entering[:, t], factor = x, 1 - decay[:, t].astype(float)
        leaving[:, t] = x = np.where(reset[:, t], 0, factor * x) + offset[:, t]
        slopes[:, t] = slope = np.where(reset[:, t], 1, slope) * factor
    indices = rng.integers(length, size=(3, 9), dtype=np.int32)

    @jax.jit
    def run(*arrays):
        *maps, initial = (x.swapaxes(axis, -1) for x in arrays)
        row = AffineRow.from_maps(Affine(*maps), reverse, axis)
        scan = scan_row(row, backend if backend == "associative_scan" else "blocked")
        under_jvp, _ = jax.jvp(scan.solve, (initial,), (initial,))
        results = scan.solve(initial), under_jvp, scan.get_total()(initial)
        return tuple(x.swapaxes(axis, -1) for x in results), axis == -1 and scan.get_prefixes(
            indices
        )

    with accelerator_branches() if backend == "cuda" else contextlib.nullcontext():
        results, prefixes = run(offset, decay, reset, np.ones((3, 1), np.float32))
    assert_close(results, (entering, entering, x[:, None]))
    if axis == -1:
        expected = tuple(np.take_along_axis(x, indices, -1) for x in (leaving, slopes))
        assert_close((prefixes(np.float32(1)), 1 - prefixes.one_minus_slope), expected)


@pytest.mark.parametrize("implementation", ["auto", "associative_scan"])
def test_a_long_row_goes_through_associative_scan_and_no_loop(implementation):
    call = dict(clock="turn", gamma=0.9, lambda_=0.8, outcome=1, implementation=implementation)
    program = jax.jit(lambda values: tb.gae(values, values == 0, **call))
    jax.clear_caches()
    with mock.patch("jax.lax.associative_scan", wraps=jax.lax.associative_scan) as scan:
        text = program.lower(np.zeros((2, 2**18), np.float32)).as_text()
    assert scan.called
    assert "while" not in text


def test_auto_selects_the_reference_on_another_platform():
    row = AffineRow.from_maps(Affine(np.ones((1, 4), np.float32)), reverse=False)
    with mock.patch("jax.default_backend", lambda: "metal"):
        assert scan_row(row, "auto").prefixes.offset.tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize("length", [4, 8, 20])
def test_materialize_is_right_on_fewer_entries_than_shards(length):
    """The last levels of `associative_scan` have those. A bare call there gives wrong sums."""
    x = np.arange(2 * length, dtype=np.float32).reshape(2, length)
    sharded = jax.device_put(x, NamedSharding(make_mesh((2, 4)), P("data", "time")))
    scan = jax.jit(lambda x: jax.lax.associative_scan(lambda a, b: materialize(a + b), x, axis=1))
    assert_close(scan(sharded), x.cumsum(-1), 0)


@pytest.mark.slow
def test_it_runs_without_the_experimental_import():
    code = "import sys; sys.modules['jax.experimental.xla_metadata'] = None; import tbgae_jax as tb"
    code += "; print(tb.gae([0] * 3, [1, 0, 1], clock='turn', gamma=0.5, lambda_=1, outcome=1)[0])"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[0.5 0.  1. ]\n", done.stderr
