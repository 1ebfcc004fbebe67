"""Supports meshes with Explicit axes, where every gather would need a sharding of its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes


def keep_sharding[**Args, Result](function: Callable[Args, Result]) -> Callable[Args, Result]:
    """Leaves the sharding inside `function` to the compiler, and shards results as its input.

    Positional arguments are arrays and keyword arguments are static. Apply it under `jit`.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **static: Any) -> Any:
        types = [jax.typeof(x) for x in jax.tree.leaves(args)]
        explicit = [x for x in types if x.sharding.mesh.explicit_axes]
        if not explicit:
            return function(*args, **static)
        like = max(explicit, key=lambda x: (any(x.sharding.spec), x.ndim))
        mesh = like.sharding.mesh

        def sharding_of(result: jax.ShapeDtypeStruct) -> NamedSharding:
            axes = zip(like.sharding.spec, like.shape, result.shape, strict=False)
            return NamedSharding(mesh, PartitionSpec(*(a if n == m else None for a, n, m in axes)))

        bound = functools.partial(function, **static)
        with jax.sharding.use_abstract_mesh(mesh):
            plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
            shardings = jax.tree.map(sharding_of, jax.eval_shape(bound, *plain))
            return auto_axes(bound, axes=mesh.explicit_axes, out_sharding=shardings)(*args)

    return wrapped
