"""Compares `gae` with the float64 reference, under each clock and each kind of layout."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from tbgae_jax._src.check import reference
from tbgae_jax._src.data.collate import collate
from tbgae_jax._src.data.shard import shard_batch
from tbgae_jax._src.estimators.gae import gae
from tbgae_jax._src.inputs.host import to_host
from tbgae_jax._src.layout.layout import Layout
from tbgae_jax._src.layout.placement import Order
from tbgae_jax._src.scan.backends import Implementation

GAMMA, LAMBDA = 0.9999, 0.999


class Kind(NamedTuple):
    """A way to lay episodes out."""

    longest_span: int = 30
    packed: bool = True
    truncated: bool = False
    in_parts: bool = False
    on_mesh: bool = False
    order: Order = "contiguous"
    implementation: Implementation = "auto"


KINDS = {
    "padded, long": Kind(longest_span=8192, packed=False),
    "packed, truncated": Kind(truncated=True),
    "packed, reference backend": Kind(implementation="associative_scan"),
    "in parts": Kind(in_parts=True),
    "shuffled order": Kind(order="positions"),
    "sharded": Kind(on_mesh=True),
    "zigzag, all at once": Kind(truncated=True, in_parts=True, on_mesh=True, order="zigzag"),
}


def largest_errors(kind: Kind) -> Iterator[float]:
    """The largest error in the advantages and targets, for each clock in turn."""
    rng = np.random.default_rng(0)
    episodes = [reference.sample_episode(rng, kind.longest_span) for _ in range(12)]
    is_truncated = [kind.truncated and index % 2 == 0 for index in range(len(episodes))]
    layout, numbers, outcome = _lay_out(kind, episodes, is_truncated, rng)

    def spread(per_episode: list[np.ndarray], elsewhere: float) -> np.ndarray:
        """Token t of an episode has the number after token t − 1's, and one is left for its end."""
        padded = [
            np.pad(x, (0, len(e.values) - len(x)))
            for x, e in zip(per_episode, episodes, strict=True)
        ]
        return np.concatenate([[elsewhere], *padded])[numbers]

    values = spread([x.values for x in episodes], np.nan).astype(np.float32)
    rewards = spread([x.rewards * x.generated for x in episodes], 0).astype(np.float32)
    for clock in reference.CLOCKS:
        actual = gae(
            values,
            layout,
            clock=clock,
            gamma=GAMMA,
            lambda_=LAMBDA,
            outcome=outcome,
            rewards=rewards,
            implementation=kind.implementation,
        )
        expected = [
            reference.compute_estimate(x, clock, GAMMA, LAMBDA, y)
            for x, y in zip(episodes, is_truncated, strict=True)
        ]
        errors = [to_host(x) - spread([y[i] for y in expected], 0) for i, x in enumerate(actual)]
        yield float(np.abs(errors).max())


def _lay_out(
    kind: Kind,
    episodes: list[reference.Episode],
    is_truncated: list[bool],
    rng: np.random.Generator,
) -> tuple[Layout, np.ndarray, Any]:
    """The layout, the number of the token that each position describes or 0, and the outcomes."""
    firsts = 1 + np.cumsum([0, *(len(x.values) for x in episodes)])
    shards = math.gcd(4, jax.device_count()) if kind.on_mesh else 1
    replicas = jax.device_count() // shards if kind.on_mesh else 1
    batch: dict[str, Any] = collate(
        [
            x.get_spans(first, in_parts=kind.in_parts)
            for x, first in zip(episodes, firsts, strict=False)
        ],
        per_episode={"outcome": [x.outcome for x in episodes]},
        truncated=is_truncated if kind.truncated else None,
        labels=True,
        chains=kind.in_parts,
        pack=kind.packed,
        row_multiple=replicas,
    )
    # An episode's last position has no label, and holds the value after its last token.
    is_end = np.isin(batch["token_ids"], firsts[1:] - 2)
    batch["labels"] = np.where(is_end, batch["token_ids"] + 1, batch["labels"])
    if not kind.packed:
        return (
            Layout(batch["action_mask"], turn_ends=batch["turn_ends"]),
            batch["labels"],
            batch["outcome"][:, 0],
        )
    if kind.order == "positions":
        order = rng.permutation(is_end.shape[1])
        batch |= {name: x[:, order] for name, x in batch.items() if x.shape == is_end.shape}
    if not kind.on_mesh:
        return Layout.from_batch(batch, order=kind.order), batch["labels"], batch["outcome"]
    mesh = jax.make_mesh((replicas, shards), ("data", "time"), (jax.sharding.AxisType.Auto,) * 2)
    batch, layout = shard_batch(
        batch, mesh=mesh, batch_axis="data", time_axis="time", order=kind.order
    )
    return layout, to_host(batch["labels"]), batch["outcome"]
