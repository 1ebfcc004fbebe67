"""Random batches, with junk in every slot that must not be read."""

import numpy as np

import tbgae_jax as tb
from tests.helpers import oracle

FEATURES = ("outcome", "rewards", "turn_ends", "segment_ids", "next_value", "next_advantage")
PER_TOKEN = ("values", "action_mask", "rewards", "turn_ends", "segment_ids")
EVERYTHING = frozenset(FEATURES)
COLUMNS = 5


def random_features(rng, clock):
    """A set of arguments that go together. "adaptive" stands for `LengthAdaptive`."""
    features = {name for name in (*FEATURES, "adaptive") if rng.random() < 0.5}
    if not features & {"outcome", "rewards"}:
        features.add(str(rng.choice(["outcome", "rewards"])))
    if "next_value" not in features or "adaptive" in features:
        features.discard("next_advantage")
    if clock == "turn" and "next_value" in features:
        features.add("turn_ends")
    return features


def random_mask(rng, length):
    """Runs from one token to the whole row."""
    flips = rng.random(length) < rng.choice(
        [0.0, 0.03, 0.15, 0.5, 1.0], p=[0.1, 0.2, 0.3, 0.3, 0.1]
    )
    return (np.cumsum(flips) + rng.integers(2)) % 2 == 1


def random_ids(rng, length):
    """Up to `COLUMNS` episodes, in any order, with padding anywhere between them."""
    ids = rng.permutation(COLUMNS) + 1 if rng.random() < 0.5 else np.arange(COLUMNS) + 1
    ids = np.insert(ids, rng.integers(COLUMNS + 1, size=rng.integers(3)), 0)
    ids = ids[: rng.integers(1, len(ids) + 1)]
    cuts = np.sort(rng.integers(length + 1, size=len(ids) - 1))
    return np.repeat(ids, np.diff([0, *cuts, length]))


def random_case(rng, shape, clock, features=("outcome",), junk=True, dtype=np.float32):
    """The arguments of one call of `tb.gae`."""
    *rows, length = shape

    def by_row(draw):
        return np.reshape([draw(rng, length) for _ in np.ndindex(*rows)], shape)

    def spoil(x, used, choices=(np.nan, np.inf, -np.inf, 1e30)):
        return np.where(used | (not junk), x, rng.choice(choices, x.shape)).astype(dtype)

    def rate():
        return float(rng.choice([0.0, 1.0, 0.999999, rng.random(), 1 - rng.random() / 10]))

    mask, case = by_row(random_mask), {"clock": clock, "gamma": rate(), "lambda_": rate()}
    if "adaptive" in features:
        case["lambda_"] = tb.LengthAdaptive(float(rng.choice([0.05, 0.5, 1.5])))
    ids = np.ones(shape, np.int32)
    if "segment_ids" in features:
        ids = case["segment_ids"] = by_row(random_ids).astype(np.int32)
        mask &= ids > 0
    if "turn_ends" in features:
        case["turn_ends"] = mask & (rng.random(shape) < rng.choice([0.05, 0.3, 0.9]))
    if "rewards" in features:
        scale = max(8, length**0.5)  # Returns stay of order 1, as the absolute tolerance assumes.
        rewards = spoil(rng.normal(size=shape) * mask / scale, mask, (0, np.nan, np.inf))
        case["rewards"] = spoil(rewards, ids > 0)
    read = np.zeros(shape, bool)
    used = np.zeros((*rows, COLUMNS) if "segment_ids" in features else rows, bool)
    for row, slot, nodes, _, _ in oracle.walk(mask, clock, 1, None, case.get("segment_ids")):
        read[row][nodes] = used[slot] = True
    for name in ("outcome", "next_value", "next_advantage"):
        if name in features:
            case[name] = spoil(rng.uniform(-1, 1, used.shape), used)
    return {"values": spoil(rng.uniform(-1, 1, shape), read), "action_mask": mask, **case}


def map_tokens(function, case):
    return {name: function(x) if name in PER_TOKEN else x for name, x in case.items()}


def split_arrays(case):
    """The arrays of a case, and its other settings."""
    arrays = {name: x for name, x in case.items() if isinstance(x, np.ndarray)}
    return arrays, {name: x for name, x in case.items() if name not in arrays}
