"""Every compiler workaround, and the only experimental import.

None changes a result. docs/design.md gives the effect of each on time or memory.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

try:
    from jax.experimental.xla_metadata import set_xla_metadata
except ImportError:
    set_xla_metadata = lambda **_: contextlib.nullcontext()  # noqa: E731


def materialize[Tree](arrays: Tree) -> Tree:
    """Makes a CPU store `arrays`, instead of recomputing them in each kernel that reads them.

    XLA fuses nothing through a call that it may not inline. It drops an `optimization_barrier`
    before fusion in JAX 0.11, and with `jax.Inline.XLA_LATE` it copies each array in 0.12.
    """
    return jax.tree.map(_materialize_array, arrays)


@jax.jit
def _materialize_array(x: Array) -> Array:
    def call_identity(x: Array) -> Array:
        # The added axis isolates the call's sharding from the operations around it. Without it the
        # partitioner gets a `pad` of the result wrong where there are fewer entries than shards.
        x = lax.expand_dims(x, [0])
        with set_xla_metadata(inlineable="false"):
            x = jax.jit(lambda x: x)(x)
        return lax.squeeze(x, [0])

    store = jax.custom_jvp(
        lambda x: lax.platform_dependent(x, cpu=call_identity, default=lambda x: x)
    )
    store.defjvps(lambda tangent, *_: tangent)
    return store(x)


@jax.jit
def fusion_barrier[Tree](arrays: Tree) -> Tree:
    """Makes an accelerator store `arrays`, and share no computation on them with earlier code."""
    # A single barrier would make all the arrays vary along the same mesh axes in `shard_map`.
    add_barriers = functools.partial(jax.tree.map, lax.optimization_barrier)
    return lax.platform_dependent(arrays, cpu=lambda x: x, default=add_barriers)


@jax.jit
def cumsum(x: Array) -> Array:
    """`lax.cumsum` of integers on the last axis, in groups of 32.

    A CPU needs twice the kernels for `lax.cumsum`, and `jax.export` turns it into a loop on a GPU.
    """
    *rows, length = x.shape
    if length <= 32:
        is_read = lax.expand_dims(jnp.tri(length, dtype=bool), range(len(rows)))
        return jnp.where(is_read, x[..., None, :], 0).sum(-1, x.dtype)
    groups = jnp.pad(x, [(0, 0)] * len(rows) + [(0, -length % 32)])
    groups = groups.reshape(*rows, groups.shape[-1] // 32, 32)
    offsets = cumsum(totals := groups.sum(-1, x.dtype)) - totals
    return lax.collapse(materialize(cumsum(groups) + offsets[..., None]), -2)[..., :length]


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def scan_stacked[Tree](combine: Callable[..., Tree], tree: Tree, reverse: bool, axis: int) -> Tree:
    """`lax.associative_scan`. A CPU compiles half as many kernels with the arrays stacked."""
    leaves, structure = jax.tree.flatten(tree)
    scan = functools.partial(lax.associative_scan, reverse=reverse, axis=axis % leaves[0].ndim)

    def stack(tree: Tree) -> Array:
        return jnp.stack([x.astype(leaves[0].dtype) for x in jax.tree.leaves(tree)], -1)

    def unstack(x: Array) -> Tree:
        arrays = zip(jnp.unstack(x, axis=-1), leaves, strict=True)
        return jax.tree.unflatten(structure, [y.astype(like.dtype) for y, like in arrays])

    return lax.platform_dependent(
        cpu=lambda: unstack(scan(lambda a, b: stack(combine(unstack(a), unstack(b))), stack(tree))),
        default=lambda: scan(combine, tree),
    )


def repeat[Tree](function: Callable[[Tree], Tree], state: Tree, count: int) -> Tree:
    """A short `fori_loop`, unrolled on accelerators. A CPU would fuse unrolled gathers."""

    def run_loop(*, unroll: bool) -> Tree:
        return lax.fori_loop(0, count, lambda _, x: function(x), state, unroll=unroll)

    return lax.platform_dependent(
        cpu=lambda: run_loop(unroll=False), default=lambda: run_loop(unroll=True)
    )


def run_if_any[Tree](
    flags: Array, function: Callable[..., Tree], default: Tree, *rows: Any
) -> Tree:
    """`function(*rows)` if any row of this device has a flag, and otherwise `default`.

    It is a loop of at most one iteration, because `vmap` would run both branches of a `cond`.
    """

    def run_loop(flags: Array, default: Tree, *rows: Any) -> Tree:
        def run_once(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
            # XLA would move work that does not depend on the state out of the loop.
            operands = (jnp.where(state[0].any(), x, 0) for x in rows)
            return jnp.zeros_like(flags), function(*operands)

        return lax.while_loop(lambda state: state[0].any(), run_once, (flags, default))[1]

    return map_local_rows(run_loop, flags, default, *rows)


def map_local_rows[Tree](function: Callable[..., Tree], first: Array, *rest: Any) -> Tree:
    """Runs a row-wise `function` on each device's rows, where the partitioner would gather them."""
    mesh = jax.typeof(first).sharding.mesh
    axes: list[str] = []
    for axis in mesh.auto_axes if first.ndim > 1 else ():
        if len(first) % math.prod(mesh.shape[name] for name in [*axes, axis]) == 0:
            axes.append(axis)
    if not mesh.manual_axes and math.prod(mesh.shape[name] for name in axes) > 1:
        rows = PartitionSpec(tuple(axes))
        function = jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows)
    return function(first, *rest)
