"""A layout with the arrays that go with it, so that they can be rearranged together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from tbgae_jax._src.inputs.arrays import is_traced
from tbgae_jax._src.layout.layout import PER_EPISODE, PER_TOKEN, Layout, replace_unchecked


class Batch(NamedTuple):
    """The validated arguments of one call.

    Attributes:
        per_token: A pytree of arrays `[..., T]` and scalars.
        per_episode: A named tuple of arrays `[...]`, or `[..., S]` in packed rows, and scalars.
    """

    layout: Layout
    per_token: Any = None
    per_episode: Any = None

    def map_arrays(
        self,
        per_token: Callable[..., Any],
        per_episode: Callable[..., Any] = lambda x: x,
        scalar: Callable[..., Any] = lambda x: x,
    ) -> Batch:
        """Applies to each array the function for its kind."""

        def apply(function: Callable[..., Any], arrays: Any) -> Any:
            return jax.tree.map(lambda x: function(x) if np.ndim(x) else scalar(x), arrays)

        fields = {name: apply(per_token, getattr(self.layout, name)) for name in PER_TOKEN}
        fields |= {name: apply(per_episode, getattr(self.layout, name)) for name in PER_EPISODE}
        layout = replace_unchecked(self.layout, **fields)
        return Batch(layout, apply(per_token, self.per_token), apply(per_episode, self.per_episode))

    def get_column_counts(self) -> dict[str, int]:
        """The S that each argument implies, if rows are packed. The lowest one holds."""
        if self.layout.segment_ids is None:
            return {}
        arrays = {name: getattr(self.layout, name) for name in PER_EPISODE}
        arrays |= {} if self.per_episode is None else self.per_episode._asdict()
        counts = {name: x.shape[-1] for name, x in arrays.items() if x is not None}
        return counts | ({"num_segments": n} if (n := self.layout.num_segments) else {})

    def get_num_segments(self) -> int | None:
        """S, or None if rows are not packed or no argument implies it."""
        return min(self.get_column_counts().values(), default=None)

    def get_specs(self) -> Batch:
        """How the layout's placement splits each array."""
        get_spec = self.layout.placement.get_spec
        return self.map_arrays(
            per_token=lambda x: get_spec(x.ndim, per_token=True),
            per_episode=lambda x: get_spec(x.ndim, per_token=False),
            scalar=lambda _: get_spec(0, per_token=False),
        )

    def put_on_mesh(self) -> Batch:
        """The arrays on the layout's mesh, if it has one."""
        placement, traced = self.layout.placement, is_traced(self)

        def put(x: Any, spec: Any) -> Any:
            return placement.put(x, spec, traced=traced) if isinstance(x, Array) or spec else x

        return self if placement.mesh is None else jax.tree.map(put, self, self.get_specs())
