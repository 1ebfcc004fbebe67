"""`pmap_gae`: an ordinary batch spread over local devices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from tbgae_jax._src.estimators.arguments import prepare_estimate
from tbgae_jax._src.estimators.gae import add_gae_keywords
from tbgae_jax._src.estimators.recursion import Estimate
from tbgae_jax._src.inputs.arrays import ArrayLike
from tbgae_jax._src.inputs.host import debug_only_results
from tbgae_jax._src.layout.layout import Layout, replace_unchecked
from tbgae_jax._src.layout.program import run_compiled


@debug_only_results
@add_gae_keywords()
def pmap_gae(
    values: Annotated[ArrayLike, "... T"],
    action_mask: Annotated[ArrayLike, "... T"] | Layout,
    *,
    devices: Sequence[Any] | None = None,
    **keywords: Any,
) -> Estimate:
    """`gae` on a `[B, T]` batch, with its rows split over `devices` as by `pmap`, for any B.

    `devices` defaults to all local devices, or to the mesh of a `Layout` that has one. The other
    arguments are those of `gae`.
    """
    program, batch = prepare_estimate(values, action_mask, **keywords)
    if batch.layout.mesh is not None:
        if devices is not None:
            raise ValueError("Got devices beside a Layout with a mesh; expected one of them.")
        return program.run(batch)
    shape = batch.layout.action_mask.shape
    if len(shape) < 2:
        raise ValueError(f"values has shape {shape}; expected [B, T]. For one row, use tb.gae.")
    devices = tuple(jax.local_devices() if devices is None else devices)
    if not devices:
        raise ValueError("devices is empty; expected at least one, or None for all local ones.")
    explicit = any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(batch))
    if explicit or not jax.sharding.get_abstract_mesh().empty:
        raise ValueError(
            "pmap cannot run under jax.set_mesh or on arrays of an Explicit mesh. Call tb.gae, "
            "which keeps rows sharded as they are."
        )
    pad = functools.partial(_pad_rows, multiple=len(devices))
    padded = batch.map_arrays(pad, pad)
    fields = {"mesh": Mesh(np.array(devices), "rows"), "batch_axis": "rows"}
    for name, fill in (("next_segment", -1), ("part_count", 1)):  # Added rows have no links.
        if (x := getattr(batch.layout, name)) is not None:
            fields[name] = pad(x.astype(np.int32), fill=fill)
    padded = padded._replace(layout=replace_unchecked(padded.layout, **fields))
    output = jax.tree.map(lambda x: x[: shape[0]], run_compiled(program, padded.put_on_mesh()))
    program.raise_on_violation(output.has_violation, batch)
    return output.per_token


def _pad_rows(x: Array, multiple: int, fill: int = 0) -> Array:
    widths = [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1)
    pad = jnp.pad if isinstance(x, Array) else np.pad
    return pad(x, widths, constant_values=fill) if len(x) % multiple else x
