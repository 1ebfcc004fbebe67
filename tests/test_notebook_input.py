"""The settings of notebooks 2 and 3, in the forms that users have."""

import sys

import numpy as np
import pytest

from tests.helpers.support import ROOT

sys.path.append(str(ROOT / "notebooks"))

import user_input

EPISODE = [
    ("prompt", [1]),
    ("generated", [2, 3]),
    ("context", [1]),
    ("tool", [4]),
    ("generated", [5]),
]
BATCH = user_input.collate_episode([EPISODE], np.ones(1), 0, None)
NAN = np.nan


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        *(
            (x, [[1, 2, 3], [4, 5, 6]])
            for x in ([1, 2, 3, 4, 5, 6], np.arange(1, 7)[None], [[1, 2, 3], [4, 5, 6]])
        ),
        ([[1, 2, 3], np.array([[5, 6]])], [[1, 2, 3], [NAN, 5, 6]]),
        ([[2, 3], [6]], [[NAN, 2, 3], [NAN, NAN, 6]]),
        ([None, 2, 3, NAN, NAN, 6], [[NAN, 2, 3], [NAN, NAN, 6]]),
    ],
)
def test_each_form_of_values(values, expected):
    np.testing.assert_array_equal(user_input.align_values(values, BATCH)[:, :3], expected)


@pytest.mark.parametrize("values", [[[1, 2], [3, 4, 5, 6]], [NAN] * 6, [], 0.5, "abc"])
def test_an_error_names_values(values):
    with pytest.raises(ValueError, match=r"^VALUES"):
        user_input.align_values(values, BATCH)


def test_rewards_on_turns_get_no_outcome_added():
    rewarded = [("prompt", [1]), ("generated", {"token_ids": [2], "rewards": 0.5})]
    batches = (
        user_input.collate_episode([rewarded, EPISODE], np.full(2, NAN), i, None) for i in (0, 1)
    )
    assert [x["outcome"][-1, 0] for x in batches] == [0, 1]


def test_errors_name_the_setting():
    with pytest.raises(ValueError, match="EPISODE is 1"):
        user_input.collate_episode([EPISODE], np.ones(1), 1, None)
    with pytest.raises(ValueError, match=r"^LOG: .*missing\.jsonl"):
        user_input.read_episodes("missing.jsonl", None, None, {})
    with pytest.raises(ValueError, match=r"^MESSAGES: messages is a str"):
        user_input.read_episodes(None, "Hi", None, {})
