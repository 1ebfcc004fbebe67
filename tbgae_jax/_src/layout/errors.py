"""The validation errors that data can have, and the message of each."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

_ORDER_FIX = "say so with the order of a tb.Layout: 'zigzag', or 'positions' for any other."


@enum.unique
class ValidationError(enum.Enum):
    """Each kind, with its message. One often causes those below it, so the first is raised."""

    MASK_NOT_BINARY = (
        "{argument} has an entry other than 0 or 1 {at}. Pass flags, not weights, discounts or ids."
    )
    NEGATIVE_SEGMENT_ID = (
        "segment_ids is negative on a generated token {at}. Number episodes from 1."
    )
    GENERATED_IN_PADDING = (
        "action_mask marks a token in padding {at}, where segment_ids is 0. If your ids count "
        "from 0, add 1 to those of the episodes."
    )
    GENERATED_NOT_VALID = (
        "action_mask marks a generated token in padding or repeated history {at}, where valid "
        "is 0. Mark each token only in the part that generated it: action_mask & valid."
    )
    SEGMENT_ID_WITHOUT_COLUMN = (
        "segment_ids names an episode {at} that has no column in {narrowest}. Column s - 1 is "
        "for episode s, so number each row's episodes from 1, or increase S."
    )
    TURN_END_OFF_MASK = (
        "turn_ends is set {at}, where action_mask is 0. Mark each turn's last generated token."
    )
    REWARD_OFF_MASK = (
        "rewards is not 0 {at}, where action_mask is 0. Pass an episode's final reward as "
        "outcome, move rewards that arrived on observations with tb.move_rewards, and keep "
        "a KL penalty to generated tokens with tb.kl_rewards."
    )
    POSITIONS_NOT_RISING = (
        "positions does not rise within its episode {at}, so the tokens are not in {order} order. "
        "If a row has padding or several episodes, give segment_ids. If it was reordered, "
        + _ORDER_FIX
    )
    SEGMENT_ID_RESUMES = (
        "segment_ids resumes an earlier id {at}. An episode is one contiguous run: give its "
        "observations its id too, and give each episode an id of its own. If the row was "
        "reordered, " + _ORDER_FIX
    )
    PART_TWICE = (
        "episode_ids and part_index {at} name the same part as another {segment}, so its links are "
        "unclear. A row or a batch is there twice: give each copy episode_ids of its own."
    )
    PART_MISSING = (
        "A part is missing from the episode {at}, so its credit is unknown. Keep all of an "
        "episode's rows together, or compute advantages and weights before you slice the batch."
    )
    NEXT_SEGMENT_DISAGREES = (
        "next_segment {at} disagrees with episode_ids, part_index and part_count. Remove it to "
        "link by those three, or remove them to link by next_segment."
    )
    NEXT_SEGMENT_OUT_OF_RANGE = (
        "next_segment {at} is out of range. Give the index of a {segment} in this batch, or -1."
    )
    NEXT_SEGMENT_EMPTY = (
        "next_segment {at} names a segment that has no tokens. Segment s of row b has the index "
        "b * S + s - 1."
    )
    NEXT_SEGMENT_NAMED_TWICE = (
        "next_segment {at} names a {segment} that another {segment} names too. Each one "
        "continues at most one other."
    )
    NEXT_SEGMENT_LOOPS = (
        "next_segment {at} leads into a loop. Put -1 at the last part of each episode."
    )
    OUTCOME_ON_EARLIER_PART = (
        "outcome {at} would be lost: it is read at an episode's last part, which has another. "
        "Put the outcome there, and 0 or the same number on the earlier parts."
    )
    TRUNCATED_WITHOUT_BOOTSTRAP = (
        "truncated is set {at}, whose last position is generated, so values has no bootstrap "
        "value for it. Use tb.collate's labels=True, add a position after it, or pass next_value."
    )
    RATE_OUT_OF_RANGE = (
        "{argument} is outside [0, 1] or NaN {at}, where its transition decays. Clip it to [0, 1]."
    )


class Check(NamedTuple):
    """A kind of error, in one argument. Its flags are per token, or else per segment or row."""

    error: ValidationError
    argument: str
    per_token: bool = True

    def __lt__(self, other: Any) -> bool:
        """Sorts in the order of `ValidationError`. JAX sorts the keys of a dict this way."""
        errors = list(ValidationError)
        return (errors.index(self[0]), self[1]) < (errors.index(other[0]), other[1])


@contextlib.contextmanager
def rename_argument(name: str, caller_name: str) -> Iterator[None]:
    """Replaces `name` with `caller_name` in the message of an error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (str(error).replace(name, caller_name),)
        raise
