"""The laws of the composition."""

import numpy as np

from tbgae_jax._src.scan.affine import Affine, compose
from tests.helpers.support import assert_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=500).astype(np.float32)
F, G, H = (Affine(*RNG.random((2, 500), np.float32), RNG.random(500) < 0.3) for _ in range(3))


def test_composition_applies_the_inner_map_first():
    def apply(f, x):
        return np.where(f.reset, 0, (1 - f.one_minus_slope.astype(float)) * x) + f.offset

    assert_close(compose(F, G)(X), apply(G, apply(F, X)), 1e-6)


def test_it_is_associative():
    assert_close(compose(compose(F, G), H)(X), compose(F, compose(G, H))(X), 1e-6)


def test_zeros_are_the_identity():
    identity = Affine(*map(np.zeros_like, F))
    for composed in (compose(identity, F), compose(F, identity)):
        assert_close(composed(X), F(X), 0)


def test_a_reset_stops_nan():
    spoiled = F._replace(offset=F.offset * np.nan)
    np.testing.assert_array_equal(np.isfinite(compose(spoiled, G)(X)), G.reset)


def test_slopes_near_one_keep_their_digits():
    step = Affine(np.float32(0), np.float32(1e-9))
    np.testing.assert_allclose(compose(step, step).one_minus_slope, 2e-9, rtol=1e-6)
