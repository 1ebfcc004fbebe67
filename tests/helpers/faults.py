"""A clean batch, and each fault that one changed entry puts in it."""

import numpy as np

MASK = np.tile([0, 1, 1, 0, 0, 1, 1, 0], (2, 2))
BASE = {"values": np.full((2, 16), 0.5), "action_mask": MASK, "outcome": np.ones(2)}
BASE |= {"clock": "turn", "gamma": 0.9, "lambda_": 0.8}
IDS = np.repeat([[1, 2], [1, 2]], 8, -1)


FAULTS = [
    ("rewards", 11, 0.5, "rewards is not 0 at row 1, position 11.*move_rewards"),
    ("action_mask", 9, 2, "action_mask has an entry other than 0 or 1 at row 1, position 9"),
    ("action_mask", 9, np.nan, "action_mask has an entry other than 0 or 1 at row 1, position 9"),
    ("turn_ends", 9, 3, "turn_ends has an entry other than 0 or 1 at row 1, position 9"),
    ("turn_ends", 3, 1, "turn_ends is set at row 1, position 3"),
    ("segment_ids", slice(8), 0, "padding at row 1, position 1.*count from 0"),
    ("segment_ids", slice(8), -1, "negative on a generated token at row 1, position 1"),
    ("segment_ids", slice(8, 16), 3, "row 1, position 8 that has no column in outcome"),
    ("segment_ids", slice(13, 16), 1, "resumes an earlier id at row 1, position 13"),
    ("segment_ids", 3, 0, "resumes an earlier id at row 1, position 4"),
]
FULL = BASE | {"action_mask": MASK * 1.0, "rewards": MASK * 0.1, "turn_ends": MASK}
FULL |= {"segment_ids": IDS, "outcome": np.ones((2, 2))}


def spoil(name, where, entry):
    case = FULL | {name: FULL[name].copy()}
    case[name][1, where] = entry
    return case
