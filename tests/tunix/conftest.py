import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def promotion_as_tunix_needs_it():
    # The learners work in threads, which the context managers would not reach.
    strict = {"jax_numpy_dtype_promotion": "strict", "jax_numpy_rank_promotion": "raise"}
    for name, value in zip(strict, ("standard", "allow"), strict=True):
        jax.config.update(name, value)
    yield
    for name, value in strict.items():
        jax.config.update(name, value)
