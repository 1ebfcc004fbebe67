"""Affine maps and their composition. Every recursion in the library is a row of these maps."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Affine(NamedTuple):
    """The map `x -> (1 - one_minus_slope) * x + offset`, or the constant `offset` at a `reset`.

    All zeros is the identity. A field that is None is zero everywhere and costs nothing.

    The slope is stored as its distance from 1: float32 cannot represent 0.999999 accurately, but
    it holds 1e-6 to seven digits. A reset is a flag, because a slope of 0 would propagate NaN.
    """

    offset: Array
    one_minus_slope: Array | None = None
    reset: Array | None = None

    def __call__(self, x: Array) -> Array:
        if self.reset is not None:
            x = jnp.where(self.reset, 0, x)
        if self.one_minus_slope is not None:
            x = x - self.one_minus_slope * x
        return x + self.offset

    def add_reset(self, flags: Array | None) -> Affine:
        """The same map, which also ignores its input where `flags` is set."""
        if flags is None:
            return self
        return self._replace(reset=flags if self.reset is None else self.reset | flags)

    def add_to_input(self, addend: Array | None) -> Affine:
        """The map `x -> self(x + addend)`."""
        return self if addend is None else self._replace(offset=self(addend))

    def broadcast(self) -> Affine:
        """The same maps, with every field in the shape of `offset`."""
        return jax.tree.map(lambda x: jnp.broadcast_to(x, self.offset.shape), self)

    def keep_where(self, flags: Array) -> Affine:
        """The same map where `flags` is set, and the identity elsewhere."""
        return jax.tree.map(lambda x: jnp.where(flags, x, jnp.zeros((), x.dtype)), self)


@jax.jit
def compose(inner: Affine, outer: Affine) -> Affine:
    """The map `x -> outer(inner(x))`. Its slope is the product of those since the last reset."""
    a, b = inner.one_minus_slope, outer.one_minus_slope
    if a is not None and b is not None:
        a = a if outer.reset is None else jnp.where(outer.reset, 0, a)
        b = b - a * b + a  # 1 - (1 - a)(1 - b), without forming a number near 1.
    return Affine(outer(inner.offset), b, inner.reset).add_reset(outer.reset)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AffineRow:
    """The maps `step(*inputs)`, one per position, which a backend need not store.

    Attributes:
        step: Elementwise. It receives each `BitMask` as booleans. A backend may append positions
            whose inputs are 0, and these maps must leave the row's initial carry unchanged.
        inputs: Pytrees of `BitMask`s, arrays `[..., length]`, arrays `[..., 1]` and scalars.
        reverse: Whether the carry passes from the last position to the first.
        axis: The time axis, counted from the end. A `BitMask` requires −1.
    """

    step: Callable[..., Affine] = dataclasses.field(metadata={"static": True})
    inputs: tuple[Any, ...]
    length: int = jax.tree.static()
    reverse: bool = jax.tree.static()
    axis: int = jax.tree.static(default=-1)

    @staticmethod
    def from_maps(maps: Affine, reverse: bool, axis: int = -1) -> AffineRow:
        """A row of maps that are already evaluated."""
        return AffineRow(Affine, tuple(maps), maps.offset.shape[axis], reverse, axis)
