"""How a batch lies on a mesh: which axes split rows and time, and in what order."""

import math
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tbgae_jax._src.inputs.arrays import check_choice

type Axes = str | tuple[str, ...] | None
Order = Literal["contiguous", "zigzag", "positions"]


class Placement(NamedTuple):
    """A time axis without a mesh means that the caller is inside `shard_map` or `pmap`."""

    mesh: Mesh | AbstractMesh | None = None
    batch_axis: Any = None
    time_axis: Any = None
    order: Order = "contiguous"

    @property
    def axes(self) -> tuple[Hashable, ...]:
        """All the mesh axes that split the batch."""
        return get_axis_names(self.batch_axis) + get_axis_names(self.time_axis)

    def count_shards(self, axes: Axes) -> int:
        """How many ways `axes` split an array axis."""
        return math.prod(self.mesh.shape[x] for x in get_axis_names(axes)) if self.mesh else 1

    def get_spec(self, ndim: int, *, per_token: bool) -> PartitionSpec:
        """For an array with rows first, and time last if it is per token."""
        axes = [self.batch_axis, *[None] * ndim][:ndim]
        return PartitionSpec(*axes[:-1], self.time_axis) if per_token else PartitionSpec(*axes)

    def put(self, x: Any, spec: PartitionSpec, *, traced: bool) -> Array:
        """`x` on the mesh, or as near to it as `shard_map` needs."""
        assert self.mesh is not None
        sharding = NamedSharding(self.mesh, spec)
        if traced or isinstance(self.mesh, AbstractMesh):
            return _reshard_explicit_axes(x, sharding)
        if isinstance(x, np.ndarray):  # Each device takes its part, with no check across hosts.
            return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        return jax.device_put(x, sharding)


def get_axis_names(axes: Any) -> tuple[Any, ...]:
    """None, a name or several names, as a tuple."""
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def validate_placement(placement: Placement, shape: tuple[int, ...]) -> Placement:
    """Normalizes the axes, and raises if they cannot split per-token arrays of `shape`."""
    check_choice("order", placement.order, get_args(Order))
    if not isinstance(placement.mesh, Mesh | AbstractMesh | None):
        raise TypeError(f"mesh is {placement.mesh!r:.60}; expected a mesh, as from jax.make_mesh.")
    known = () if placement.mesh is None else placement.mesh.axis_names
    for argument in ("batch_axis", "time_axis"):
        axes = getattr(placement, argument)
        if not set(get_axis_names(axes)) <= set(known):
            expected = f"names from {known}" if known else "None, since there is no mesh"
            raise ValueError(f"{argument} is {axes!r}; expected {expected}.")
        if not isinstance(axes, str):
            placement = placement._replace(**{argument: get_axis_names(axes) or None})  # type: ignore[arg-type]
    rows, time = placement.batch_axis, placement.time_axis
    if len(set(placement.axes)) < len(placement.axes):
        raise ValueError(f"batch_axis {rows!r} and time_axis {time!r} use a mesh axis twice.")
    if rows and (len(shape) < 2 or shape[0] % placement.count_shards(rows)):
        raise ValueError(
            f"The batch has shape {shape}; batch_axis {rows!r} needs [B, ..., T] with B a multiple "
            f"of {placement.count_shards(rows)}. Add empty rows, as tb.collate's row_multiple does."
        )
    if placement.order == "zigzag" and not time:
        raise ValueError(
            "order is 'zigzag' but time_axis is None; give the mesh and the axis that splits time."
        )
    chunks = placement.count_shards(time) * (2 if placement.order == "zigzag" else 1)
    if shape[-1] % chunks:
        raise ValueError(
            f"The batch has shape {shape}; time_axis {time!r} in {placement.order} order needs T "
            f"to be a multiple of {chunks}. Pad the rows, as tb.collate's length does."
        )
    return placement


def _reshard_explicit_axes(x: Array, sharding: NamedSharding) -> Array:
    """`shard_map` moves data along Auto axes itself, but not along Explicit ones."""
    explicit = sharding.mesh.explicit_axes
    if not explicit:
        return x
    kept = (tuple(a for a in get_axis_names(x) if a in explicit) or None for x in sharding.spec)
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(*kept)))
