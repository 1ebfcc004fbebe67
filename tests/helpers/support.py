"""Settings and small tools that the tests share."""

import contextlib
import json
import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

ROOT = Path(__file__).parents[2]
CLOCKS = ("all_token", "skip_observation", "turn")
IMPLEMENTATIONS = ("blocked", "associative_scan")


def configure():
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_compilation_cache_dir", str(ROOT / ".pytest_cache" / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@contextlib.contextmanager
def accelerator_branches(platform="cuda"):
    """Runs, on the CPU, the branches that a GPU or a TPU would take."""

    def select_branch(*args, default, **branches):
        return branches.get(platform, default)(*args)

    jax.clear_caches()
    with mock.patch("jax.lax.platform_dependent", select_branch):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def use_implementation(name):
    """Makes "auto" select this backend."""
    if name == "blocked":
        yield
        return
    jax.clear_caches()
    with mock.patch("tbgae_jax._src.scan.backends.BLOCKED_PLATFORMS", ()):
        yield
    jax.clear_caches()


def load(name):
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())


def make_mesh(shape, names=("data", "time"), explicit=False):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, names, (AxisType.Explicit if explicit else AxisType.Auto,) * len(names))


def assert_close(got, want, atol=1e-5):
    """Compares arrays, or tuples of them. NaN equals nothing."""
    for x, y in zip(got, want, strict=True) if isinstance(got, tuple) else [(got, want)]:
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, rtol=0, atol=atol, equal_nan=False)


def collectives(program, **options):
    """The result type of each collective in a compiled or lowered program."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf"= (\S+|\(.*?\)) (?:{kinds})(?:-start)?\(", program.as_text(**options))


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@contextlib.contextmanager
def default_promotion():
    """JAX's usual promotion rules, which the docs and other libraries rely on."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def run_page(name):
    """The names that a page's Python blocks define."""
    names = {}
    with default_promotion():
        exec(python_in(ROOT / "docs" / name), names)
    return names
