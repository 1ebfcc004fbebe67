"""From positions to the table's columns, and back."""

import jax.numpy as jnp
from jax import Array, lax

from tbgae_jax._src.scan import axis
from tbgae_jax._src.scan.affine import Affine
from tbgae_jax._src.scan.bitmask import BitMask
from tbgae_jax._src.scan.xla import fusion_barrier, materialize
from tbgae_jax._src.segments.table import SegmentTable


def segment_sum(table: SegmentTable, flags: BitMask) -> Array:
    """The number of `flags` in each piece's whole chain. It broadcasts to `[..., C, S]`."""
    counts = table.count_in_pieces(flags)
    if table.links is not None:
        return table.links.sum_chains(table.chunks.gather(counts).sum(-1, jnp.int32))[..., None, :]
    if not table.has_carries:
        return counts
    is_first, is_last = table.first == 0, table.last == flags.length - 1
    forward, backward = table.chunks.gather(
        [
            Affine(counts.sum(-1, jnp.int32, keepdims=True, where=x), reset=table.starts.any())
            for x in (is_last, is_first)
        ]
    )
    counts += jnp.where(is_first, table.compute_carries(forward, reverse=False), 0)
    return counts + jnp.where(is_last, table.compute_carries(backward, reverse=True), 0)


def select_chain_ends(table: SegmentTable, sums: Array) -> Array:
    """A `segment_sum` in one piece of each chain, and 0 in the others."""
    return jnp.where(table.ends_chain, sums, 0) if table.has_carries else sums


def take_final(table: SegmentTable, x: Array | BitMask) -> Array:
    """`[..., C, S]`. `x` at each segment's final position, in the piece that holds it."""
    x, end = fusion_barrier((x, table.end))  # Keeps the gather out of the kernels around it.
    return fusion_barrier(x.take(end) if isinstance(x, BitMask) else axis.take(x, end))


def broadcast_segments(table: SegmentTable, x: Array) -> Array:
    """Each piece's entry of `x` at its positions, and an arbitrary entry on padding."""
    if (ids := table.ids) is None:
        return x

    def gather() -> Array:
        return axis.take(materialize(x), fusion_barrier(ids) - 1)

    def sum_differences() -> Array:  # A TPU gathers slowly. Sums of bit patterns are exact.
        bits = lax.bitcast_convert_type(jnp.where(table.last >= 0, x, 0), f"int{8 * x.itemsize}")
        differences = axis.scatter(jnp.zeros_like(ids, bits.dtype), table.first, bits, "add")
        differences = axis.scatter(differences, table.last + 1, -bits, "add")
        return lax.bitcast_convert_type(lax.cumsum(differences, ids.ndim - 1), x.dtype)

    return lax.platform_dependent(tpu=sum_differences, default=gather)


def shift_segments(table: SegmentTable, x: Array) -> Array:
    """The entry before each position in its segment, and 0 at the segment's first."""
    x = axis.shift(x, table.select_previous_chunk(table.chunks.gather(x[..., -1:])))
    return x if table.ids is None else jnp.where(table.starts.unpack(), jnp.zeros((), x.dtype), x)


def propagate_rows(table: SegmentTable, gathered: Array) -> Array | BitMask:
    """From gathered flags per chunk, the positions of the flagged rows and their linked parts."""
    rows = gathered.any(-1, keepdims=True)
    if table.links is None:
        return rows
    flags = jnp.broadcast_to(rows[..., 0], table.links.is_last.shape).astype(jnp.int32)
    in_chain = table.links.sum_chains(flags)[..., None, :] > 0
    if table.ids is None:
        return in_chain
    firsts = table.starts.scatter(table.first, in_chain)
    # A flagged row's own table may be wrong, so set all of it.
    return (firsts | (firsts.fill(table.starts, reverse=False) & ~table.starts)).set_rows(rows)
