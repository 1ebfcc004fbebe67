"""Runs a function of `EpisodeMasks` on any layout: under `jit`, on its mesh, and validated."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from tbgae_jax._src.inputs.arrays import is_traced
from tbgae_jax._src.inputs.host import debug_only_results, to_host
from tbgae_jax._src.layout.batch import Batch
from tbgae_jax._src.layout.episodes import EpisodeMasks, find_episodes, to_int32
from tbgae_jax._src.layout.explicit import keep_sharding
from tbgae_jax._src.layout.layout import LINKS, Layout, replace_unchecked, validate_turns
from tbgae_jax._src.layout.placement import Placement
from tbgae_jax._src.layout.report import describe_violation
from tbgae_jax._src.layout.validation import Violations, find_layout_violations, reduce_any
from tbgae_jax._src.scan.backends import Implementation
from tbgae_jax._src.scan.bitmask import unpack_masks
from tbgae_jax._src.segments.chunks import Chunks
from tbgae_jax._src.segments.permutation import find_time_order, permute
from tbgae_jax._src.segments.reduce import propagate_rows


class Output(NamedTuple):
    """What a program's function returns.

    Attributes:
        per_token: Arrays `[..., T]`.
        violations: Compiled code keeps them only to describe one.
        has_violation: Whether each chunk has one. None if the call has nothing to check.
        totals: Scalars for the whole batch.
    """

    per_token: Any = None
    violations: Any = None
    has_violation: Any = None
    totals: Any = None


class Program(NamedTuple):
    """`function(episodes, batch, **options)`, which sees this device's chunks in time order."""

    function: Callable[..., Output]
    options: tuple[tuple[str, Any], ...] = ()
    implementation: Implementation = "auto"

    @debug_only_results
    def run(self, batch: Batch) -> Any:
        """The per-token results, or the totals. A violation in concrete data raises."""
        batch = batch.put_on_mesh()
        output = run_compiled(self, batch)
        self.raise_on_violation(output.has_violation, batch)
        return output.per_token if output.totals is None else output.totals

    def raise_on_violation(self, has_violation: Array | None, batch: Batch) -> None:
        """Raises `ValueError` if `has_violation` is concrete and has a flag set."""
        if has_violation is None or is_traced(has_violation):
            return
        if to_host(has_violation).any():
            output = run_compiled(self, batch, locate=True)
            raise ValueError(describe_violation(output.per_token, output.violations, batch))


def run_per_token(
    function: Callable[..., Array],
    layout: Layout,
    arrays: Any = None,
    *,
    reads_turns: bool,
    **options: Any,
) -> Array:
    """`function(episodes, arrays, **options)`, with the layout validated. `options` are static."""
    if reads_turns:
        validate_turns(layout)
    options |= {"function": function, "reads_turns": reads_turns}
    return Program(_call_and_validate, tuple(options.items())).run(Batch(layout, arrays))


def mark_violations(episodes: EpisodeMasks, result: Array, violations: Violations) -> Output:
    """`result`, with NaN on the generated tokens that a violation affects, if it is a float."""
    has_violation = reduce_any(episodes, violations.values()) if violations else None
    if has_violation is not None and jnp.issubdtype(result.dtype, jnp.floating):
        segments = episodes.segments
        invalid_mask = unpack_masks(propagate_rows(segments, segments.chunks.gather(has_violation)))
        result = jnp.where(invalid_mask & episodes.action_mask, jnp.nan, result)
    return Output(result, violations, has_violation)


@functools.partial(jax.jit, static_argnames=("program", "locate"))
def run_compiled(program: Program, batch: Batch, *, locate: bool = False) -> Output:
    """With `locate`, the output holds the violations: those per token in `per_token`."""
    run_local = functools.partial(_run_on_device, program, locate=locate)
    shape, placement = batch.layout.action_mask.shape, batch.layout.placement
    if batch.layout.has_links and len(shape) != 2:
        raise ValueError(
            f"action_mask has shape {shape}; parts are linked across rows, so expected the whole "
            "batch, [B, T]. Do not vmap over its rows."
        )
    if 0 in shape:
        per_token, _, _, totals = run_local(_make_dummy_batch(batch))
        per_token = jax.tree.map(lambda x: jnp.zeros(shape, x.dtype), per_token)
        totals = totals if all(shape[:-1]) else jax.tree.map(jnp.zeros_like, totals)
        return Output(per_token, totals=totals)
    if placement.mesh is None:
        return keep_sharding(run_local)(batch)
    spec = placement.get_spec(len(shape), per_token=True)
    in_specs, out_specs = (batch.get_specs(),), Output(spec, spec, spec, PartitionSpec())
    mesh = placement.mesh
    return jax.shard_map(run_local, mesh=mesh, in_specs=in_specs, out_specs=out_specs)(batch)


def _run_on_device(program: Program, batch: Batch, *, locate: bool) -> Output:
    num_segments = batch.get_num_segments()
    layout = replace_unchecked(batch.layout, num_segments=num_segments)
    batch = batch._replace(layout=layout)
    if layout.order == "positions":
        keys = to_int32(layout.positions, -1), to_int32(layout.segment_ids, -1)
        size = 1 if layout.segment_ids is None else num_segments
        order, inverse = find_time_order(*keys, size, layout.time_axis)
        batch = batch.map_arrays(lambda x: permute(x, order, layout.time_axis))
    chunks = Chunks(layout.time_axis, zigzag=layout.order == "zigzag")
    batch = batch.map_arrays(
        per_token=chunks.split,
        per_episode=lambda x: x[..., None, :num_segments] if num_segments else x[..., None, None],
    )
    episodes = find_episodes(batch.layout, chunks, program.implementation)
    output = program.function(episodes, batch, **dict(program.options))
    per_token, per_segment, has_violation = output.per_token, None, output.has_violation
    if locate:
        violations = output.violations.items()
        per_token = {check: unpack_masks(x) for check, x in violations if check.per_token}
        per_segment = {check: x & has_violation for check, x in violations if not check.per_token}
    arrays = per_token, per_segment, has_violation
    per_token, per_segment, has_violation = jax.tree.map(lambda x: lax.collapse(x, -2), arrays)
    if layout.order == "positions":
        per_token = jax.tree.map(lambda x: permute(x, inverse, layout.time_axis), per_token)
    return Output(per_token, per_segment, has_violation, output.totals)


def _call_and_validate(
    episodes: EpisodeMasks, batch: Batch, *, function: Any, reads_turns: bool, **options: Any
) -> Output:
    result = function(episodes, batch.per_token, **options)
    violations = find_layout_violations(episodes, reads_turns=reads_turns)
    return mark_violations(episodes, result, violations)


def _make_dummy_batch(batch: Batch) -> Batch:
    """For an empty batch, one of padding with at least one row and one position, on no mesh."""

    def make_zeros(x: Array) -> Array:
        return jnp.zeros([max(size, 1) for size in x.shape], x.dtype)

    batch = batch.map_arrays(make_zeros, make_zeros)
    unlinked = dict.fromkeys(LINKS) | Placement()._asdict()
    return batch._replace(layout=replace_unchecked(batch.layout, **unlinked))
