"""Links between segments in any rows. Linked segments are the parts of one chain."""

from collections.abc import Hashable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.scan.affine import Affine, compose
from tbgae_jax._src.scan.axis import shift
from tbgae_jax._src.scan.xla import repeat
from tbgae_jax._src.segments.chunks import gather_segments, select_local_segments


class Links(NamedTuple):
    """The chains of the whole batch. Methods take and return `[B, S]`, for this device's rows.

    Attributes:
        successors: For each segment of all the rows along `row_axis`, the flat index of the next
            part of its chain. An index one past the end means none, and reads the identity map.
        predecessors: The same for the previous part.
        last_parts: The flat index of the chain's last part, which identifies the chain.
        is_last: `[B, S]`. Whether each local segment ends its chain.
        errors: `[B, S]`. The local segments with an invalid link, by the name of the error.
    """

    successors: Array
    predecessors: Array
    last_parts: Array
    is_last: Array
    errors: dict[str, Array]
    row_axis: Hashable | None

    def compute_carries(self, maps: Affine, reverse: bool) -> Array:
        """The carry into each part, from the maps of the parts before it, or after it."""
        pointers = self.successors if reverse else self.predecessors
        carries = _jump_pointers(gather_segments(maps, self.row_axis), pointers)
        return select_local_segments(carries, self.is_last.shape, self.row_axis)

    def take_last_part(self, x: Array) -> Array:
        """For each part, the entry of its chain's last part."""
        values = gather_segments(x, self.row_axis)[self.last_parts]
        return select_local_segments(values, x.shape, self.row_axis)

    def sum_chains(self, x: Array) -> Array:
        """For each part, the sum over its chain."""
        values = gather_segments(x, self.row_axis)
        sums = jax.ops.segment_sum(values, self.last_parts, values.size)
        return select_local_segments(sums[self.last_parts], x.shape, self.row_axis)


def build_links(fields: dict[str, Array], is_present: Array, row_axis: Hashable | None) -> Links:
    """Links the segments of all the rows along `row_axis`. `fields` are named as in `Layout`."""
    chex.assert_equal_shape([*jax.tree.leaves(fields), is_present])
    shape, (fields, is_present) = is_present.shape, gather_segments((fields, is_present), row_axis)
    next_segment, errors = find_successors(fields, is_present)
    count = next_segment.size
    has_next = (next_segment >= 0) & (next_segment < count)
    successors, indices = jnp.where(has_next, next_segment, count), jnp.arange(count, dtype="int32")
    predecessors = jnp.full_like(successors, count).at[successors].set(indices, mode="drop")
    last_parts = repeat(
        lambda x: x[x], jnp.where(has_next, successors, indices), count.bit_length()
    )
    in_degrees = jax.ops.segment_sum(jnp.ones_like(successors), successors, count)
    errors |= {
        "next_segment_out_of_range": ~has_next & (next_segment != -1),
        "next_segment_empty": has_next & ~_take_or_zero(is_present, successors),
        "next_segment_named_twice": _take_or_zero(in_degrees, successors) > 1,
        "next_segment_loops": has_next[last_parts],
    }
    is_last, errors = select_local_segments((~has_next, errors), shape, row_axis)
    return Links(successors, predecessors, last_parts, is_last, errors, row_axis)


@jax.jit
def find_successors(fields: dict[str, Array], is_present: Array) -> tuple[Array, dict[str, Array]]:
    """`next_segment` for flat `fields`, and the segments whose part fields are inconsistent."""
    if "part_count" not in fields:
        return jnp.where(is_present, fields["next_segment"], -1), {}
    episode, part, count = fields["episode_ids"], fields["part_index"], fields["part_count"]
    # Sorting puts each episode's parts next to each other, in order.
    is_linked = is_present & ((count != 1) | (part != 0))
    operands = is_linked, episode, part, count, jnp.arange(count.size, dtype=jnp.int32)
    is_linked, episode, part, count, order = lax.sort(operands, num_keys=3)

    same_episode = is_linked & shift(is_linked) & (episode == shift(episode))
    has_previous = same_episode & (part == shift(part) + 1) & (count == shift(count))
    has_next = shift(has_previous, reverse=True)
    is_duplicate = same_episode & (part == shift(part))
    is_duplicate |= shift(is_duplicate, reverse=True)
    has_gap = (has_previous == (part == 0)) | (has_next == (part == count - 1))
    links = jnp.where(has_next, shift(order, reverse=True), -1)
    errors = {"part_twice": is_duplicate, "part_missing": is_linked & ~is_duplicate & has_gap}
    links, errors = jax.tree.map(lambda x: x.at[order].set(x), (links, errors))
    if "next_segment" in fields:
        errors["next_segment_disagrees"] = is_present & (fields["next_segment"] != links)
    return links, errors


@jax.jit
def _jump_pointers(maps: Affine, pointers: Array) -> Array:
    """For each segment, the maps along its path of `pointers`, applied to 0, in log2(B·S) steps."""

    def double_paths(state: tuple[Affine, Array]) -> tuple[Affine, Array]:
        near, ends = state
        far = jax.tree.map(lambda x: _take_or_zero(x, ends), near)
        return compose(far, near), jnp.take(ends, ends, mode="fill", fill_value=ends.size)

    # The first step determines the mesh axes that the loop's state varies along.
    paths, _ = repeat(double_paths, double_paths((maps, pointers)), pointers.size.bit_length() - 1)
    return _take_or_zero(paths.offset, pointers)


def _take_or_zero(x: Array, pointers: Array) -> Array:
    return jnp.take(x, pointers, mode="fill", fill_value=0)
