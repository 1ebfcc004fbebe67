"""Where each episode's tokens lie in a layout that is on the host and is valid."""

import jax
import jax.numpy as jnp
import numpy as np

from tbgae_jax._src.layout.episodes import get_link_fields
from tbgae_jax._src.layout.layout import Layout
from tbgae_jax._src.segments.chunks import get_time_order
from tbgae_jax._src.segments.links import find_successors

type Index = tuple[np.ndarray, ...]
"""An index into a per-token array."""

type Chain = list[tuple[int, ...]]
"""An episode's parts in order, each as its row and its segment id − 1."""


def find_chains(layout: Layout) -> list[Chain]:
    """Every episode, in the order of their first parts."""
    ids = _segment_ids(layout)
    parts = [
        (*row, id_ - 1)
        for row in np.ndindex(ids.shape[:-1])
        for id_ in np.unique(ids[row]).tolist()
        if id_ > 0
    ]
    following: dict[tuple[int, ...], tuple[int, ...]] = {}
    if layout.has_links and parts:
        given = jax.tree.map(lambda x: x.reshape(len(ids), -1), get_link_fields(layout))
        present = np.zeros(jax.tree.leaves(given)[0].shape, bool)
        present[tuple(np.transpose(parts))] = True
        found, _ = find_successors(jax.tree.map(jnp.ravel, given), present.ravel())
        links = np.reshape(found, present.shape)
        linked = (part for part in parts if links[part] >= 0)
        following = {part: divmod(int(links[part]), links.shape[1]) for part in linked}
    later = set(following.values())
    chains = [[part] for part in parts if part not in later]
    for chain in chains:
        while chain[-1] in following:
            chain.append(following[chain[-1]])
    return chains


def find_tokens(layout: Layout, chain: Chain) -> Index:
    """An episode's positions in time order, without padding or repeated history."""
    ids, parts = _segment_ids(layout), []
    for part in chain:
        row = part[:-1]
        order = _time_order(layout, row)
        parts.append(in_row(row, order[ids[row][order] == part[-1] + 1]))
    index = tuple(map(np.concatenate, zip(*parts, strict=True)))
    if layout.valid is not None and len(index[-1]):
        is_kept = np.asarray(layout.valid)[index] != 0
        if layout.truncated is not None and not np.asarray(layout.valid)[parts[-1]].any():
            is_kept[-1] = bool(layout.truncated[chain[-1]])  # As in `SegmentTable.end`.
        index = tuple(x[is_kept] for x in index)
    return index


def in_row(row: tuple[int, ...], positions: np.ndarray) -> Index:
    """Some positions of one row."""
    return (*(np.full_like(positions, i) for i in row), positions)


def _segment_ids(layout: Layout) -> np.ndarray:
    if layout.segment_ids is None:
        return np.broadcast_to(1, layout.action_mask.shape)
    return np.asarray(layout.segment_ids)


def _time_order(layout: Layout, row: tuple[int, ...]) -> np.ndarray:
    if layout.positions is not None and layout.order == "positions":
        return np.argsort(layout.positions[row], kind="stable")
    shards = layout.placement.count_shards(layout.time_axis)
    return get_time_order(layout.action_mask.shape[-1], shards, zigzag=layout.order == "zigzag")
