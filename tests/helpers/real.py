"""The real episodes as arrays."""

import numpy as np

from tests.helpers.support import load


def real_masks():
    return [
        np.concatenate([np.full(n, role == "assistant") for role, n in episode["spans"]])
        for episode in load("episodes")
    ]


def real_outcomes():
    return np.array([episode["outcome"] or 0.0 for episode in load("episodes")], np.float32)


def padded(side):
    masks = real_masks()
    length = max(map(len, masks))
    gaps = [(length - len(m), 0) if side == "left" else (0, length - len(m)) for m in masks]
    return {
        "action_mask": np.array(list(map(np.pad, masks, gaps, strict=True))),
        "outcome": real_outcomes(),
    }


def packed(per_row=37):
    masks = real_masks()
    rows = [masks[i : i + per_row] for i in range(0, len(masks), per_row)]
    length = max(sum(map(len, row)) for row in rows)
    mask, ids = np.zeros((len(rows), length), bool), np.zeros((len(rows), length), np.int32)
    for i, row in enumerate(rows):
        used = sum(map(len, row))
        mask[i, :used] = np.concatenate(row)
        ids[i, :used] = np.repeat(np.arange(len(row)) + 1, list(map(len, row)))
    return {
        "action_mask": mask,
        "segment_ids": ids,
        "outcome": real_outcomes().reshape(-1, per_row),
    }
