"""The last position of a truncated episode, where `gae` reads its bootstrap value."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tbgae_jax._src.inputs.arrays import read_array


def check_truncated(truncated: Any, episodes: int, labels: bool) -> np.ndarray:
    """A flag for each episode."""
    if not labels:
        raise ValueError(
            "Got truncated without labels=True. Only then does an episode's last position hold "
            "the value after its last token, to bootstrap from."
        )
    flags = np.asarray(read_array("truncated", truncated))
    if flags.shape != (episodes,) or not np.isin(flags, (0, 1)).all():
        raise ValueError(
            f"truncated is {flags.dtype}{list(flags.shape)}; expected 0 or 1 for each of the "
            f"{episodes} episodes."
        )
    return flags.astype(bool)


def write_bootstraps(
    batch: dict[str, np.ndarray],
    bootstrap: Mapping[str, Any],
    array_names: Collection[str],
    truncated: np.ndarray | None,
    last_indices: np.ndarray,
) -> None:
    """Marks each truncated episode's last position as valid, and writes `bootstrap` there.

    `last_indices` has each episode's flat index of that position, or −1 if it is empty.
    """
    if bootstrap and (truncated is None or not set(bootstrap) <= set(array_names)):
        raise ValueError(
            f"bootstrap has {list(bootstrap)}; expected truncated too, and only the names of "
            f"arrays that the spans carry and that describe labels: {list(array_names)}."
        )
    if truncated is None:
        return
    episodes = np.flatnonzero(truncated & (last_indices >= 0))
    index = np.divmod(last_indices[episodes], max(batch["action_mask"].shape[1], 1))
    if "valid" in batch:
        batch["valid"][index] = True
    for name, values in bootstrap.items():
        x = np.asarray(read_array(f"bootstrap[{name!r}]", values))
        if x.ndim and x.shape != (len(truncated), *batch[name].shape[2:]):
            raise ValueError(
                f"bootstrap[{name!r}] has shape {x.shape}; expected a number for each of the "
                f"{len(truncated)} episodes. Only those that were truncated are read."
            )
        if batch[name].dtype.kind in "biu":
            batch[name] = batch[name].astype(np.result_type(batch[name], x))
        batch[name][index] = x[episodes] if x.ndim else x
