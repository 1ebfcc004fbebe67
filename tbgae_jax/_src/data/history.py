"""Finds how much of a prompt repeats the previous request's prompt and completion."""

import numpy as np


def count_shared_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def find_surviving_suffix(history: np.ndarray, prompt: np.ndarray, shared: int) -> tuple[int, int]:
    """The longest suffix of `history` that ends in `prompt` at or after the index `shared`.

    It returns where that suffix first ends, and its length. Without one they are `shared` and 0.
    """
    end, length, too_long = shared, 0, min(len(history), len(prompt)) + 1
    while length + 1 < too_long:  # If a suffix survives, so do all shorter ones.
        size = min(4 * length + 16, (length + too_long) // 2)
        start = max(shared - size, 0)
        index = _encode_ids(prompt[start:]).find(_encode_ids(history[-size:]))
        if index < 0:
            too_long = size
        else:
            end, length = start + index // 5 + size, size
    return end, length


def _encode_ids(ids: np.ndarray) -> bytes:
    """Five bytes per id. Only the first has its top bit set, so a match starts at an id."""
    encoded = np.empty((len(ids), 5), np.uint8)
    for column in range(5):
        encoded[:, column] = ids.view(np.uint32) >> (28 - 7 * column) & 127
    encoded[:, 0] |= 128
    return encoded.tobytes()
