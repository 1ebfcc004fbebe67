"""jit, vmap, scan, export, and the kinds of input that users hold."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.cases import EVERYTHING, random_case, split_arrays
from tests.helpers.support import CLOCKS, assert_close

RATES = {"gamma": 0.9, "lambda_": 0.8}


def a_case(shape=(3, 21), clock="turn", features=("outcome",), **options):
    return random_case(np.random.default_rng(3), shape, clock, features, **options) | RATES


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_everything(self):
        case = a_case(features=EVERYTHING)
        arrays, settings = split_arrays(case)
        got = self.variant(lambda arrays: tb.gae(**arrays, **settings))(arrays)
        assert_close(got, oracle.gae(**case))


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: lambda x: jax.lax.map(f, x)])
def test_over_rows(transform):
    case = a_case((2, 3, 21), features=EVERYTHING)
    arrays, settings = split_arrays(case)
    assert_close(transform(lambda x: tb.gae(**x, **settings))(arrays), oracle.gae(**case))


def test_batch_axes():
    case = a_case((2, 1, 3, 21), "all_token", EVERYTHING)
    assert_close(tb.gae(**case), oracle.gae(**case))


@pytest.mark.parametrize(
    "lambdas", [np.array([0, 0.5, 1]), [tb.LengthAdaptive(0.5), tb.LengthAdaptive()]]
)
def test_sweep(lambdas):
    case = a_case(features={"rewards", "segment_ids"})
    del case["gamma"], case["lambda_"]
    gammas = [0.25, 1.0]
    eager = tb.sweep(**case, gammas=gammas, lambdas=lambdas)
    traced = jax.jit(lambda g: tb.sweep(**case, gammas=g, lambdas=lambdas))(jnp.array(gammas))
    assert_close(traced, eager)
    assert eager.targets.shape == (2, len(lambdas), 3, 21)
    for i, j in np.ndindex(2, len(lambdas)):
        want = oracle.gae(**case, gamma=gammas[i], lambda_=lambdas[j])
        assert_close(tuple(x[i, j] for x in eager), want)


def test_new_settings_never_recompile(caplog):
    case = a_case()
    tb.gae(**case), tb.gae(**case | {"lambda_": tb.LengthAdaptive()})
    rates = (0, 1, 0.3, np.float32(0.5), np.array(0.1), jnp.array(0.7))
    with jax.log_compiles():
        for rate in rates:
            tb.gae(**case | {"gamma": rate, "lambda_": rate})
        tb.gae(**case | {"lambda_": tb.LengthAdaptive(2)})
        assert not caplog.records
        tb.gae(**a_case((5, 2)))
    assert caplog.records


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int32, jnp.float32])
def test_narrow_input_gives_float32(dtype, x64):
    case = a_case(features={"outcome", "rewards"}, junk=False) | {"gamma": 0.999}
    case |= {name: (case[name] * 4).astype(dtype) for name in ("values", "rewards", "outcome")}
    case["action_mask"] = case["action_mask"].astype(dtype)
    got = tb.gae(**case)
    assert got.advantages.dtype == got.targets.dtype == jnp.float32
    assert_close(got, oracle.gae(**case))


def test_float64(x64):
    case = a_case(features=EVERYTHING, dtype=np.float64)
    assert_close(tb.gae(**case), oracle.gae(**case), 1e-13)


def test_lists_and_boolean_outcomes():
    case = a_case(junk=False) | {"outcome": np.array([True, False, True])}
    arrays, settings = split_arrays(case)
    got = tb.gae(**{name: x.tolist() for name, x in arrays.items()}, **settings)
    assert_close(got, oracle.gae(**case))


@pytest.mark.parametrize("shape", [(0,), (0, 5), (3, 0), (2, 0, 9)])
def test_empty(shape):
    zeros, settings = np.zeros(shape, np.int32), {"clock": "turn", "segment_ids": None, **RATES}
    for ids in (None, zeros):
        settings["segment_ids"] = ids
        results = tb.gae(zeros, zeros, rewards=zeros, **settings)
        others = tb.terminal_weights(zeros, **settings), tb.find_turn_ends(zeros, segment_ids=ids)
        assert [x.shape for x in (*results, *others)] == [shape] * 4


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_accelerator_programs_have_no_loop_and_no_callback(clock, platform):
    arrays, settings = split_arrays(a_case(clock=clock, features=EVERYTHING))
    sizes = {21: 262_144}
    shapes = {
        name: jax.ShapeDtypeStruct((256, *(sizes.get(n, n) for n in x.shape[1:])), x.dtype)
        for name, x in arrays.items()
    }
    program = jax.jit(lambda arrays: tb.gae(**arrays, **settings))
    text = jax.export.export(program, platforms=[platform])(shapes).mlir_module()
    assert not re.search(r"stablehlo\.(while|custom_call|sort)", text)


@pytest.mark.parametrize("clock", CLOCKS)
def test_temporaries_at_the_papers_size(clock):
    tokens = jax.ShapeDtypeStruct((256, 262_144), np.float32)
    program = jax.jit(lambda v, m, o: tb.gae(v, m, outcome=o, clock=clock, **RATES))
    compiled = program.lower(tokens, tokens.update(dtype=bool), np.ones(256, np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * tokens.size
