import collections
import gc

import jax
import pytest

from tests.helpers.support import accelerator_branches, configure

configure()
gc.set_threshold(100_000)  # Tracing allocates many objects, and few of them form cycles.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks half of each slow test's cases. It takes pairs, since backends often alternate."""
    case_counts = collections.Counter()
    for item in (x for x in items if x.get_closest_marker("slow")):
        name = item.nodeid.partition("[")[0]
        if case_counts[name] % 4 in (1, 2):
            item.add_marker("exhaustive")
        case_counts[name] += 1


@pytest.fixture(autouse=True)
def compile_quickly(request):
    """LLVM's optimizer takes half of a test's time, on tiny arrays. The long fuzz keeps it on."""
    is_optimized = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="class")
def as_on_accelerator():
    with accelerator_branches():
        yield
