"""Relations between calls that hold whatever the oracle says."""

import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.cases import map_tokens, random_case
from tests.helpers.support import CLOCKS, assert_close

SHAPE = (16, 40)
RATES = {"gamma": 0.9, "lambda_": 0.8}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_clocks_agree_without_decay(rng):
    case = random_case(rng, SHAPE, "turn", {"outcome", "rewards"}, junk=False)
    first, *others = (tb.gae(**case | {"clock": c, "gamma": 1, "lambda_": 1}) for c in CLOCKS)
    for other in others:
        assert_close(other.advantages, first.advantages)


@pytest.mark.parametrize("clock", ["skip_observation", "turn"])
def test_longer_observations_change_nothing(rng, clock):
    case = random_case(rng, SHAPE[1:], clock, {"outcome", "rewards"}) | RATES
    mask = case["action_mask"] = np.arange(40) % 5 < 3
    case |= {"values": rng.random(40), "rewards": rng.random(40) * mask}
    longer = map_tokens(lambda x: np.repeat(x, np.where(mask, 1, 11)), case)
    got = tuple(x[longer["action_mask"]] for x in tb.gae(**longer))
    assert_close(got, tuple(x[mask] for x in tb.gae(**case)))


def test_turns_of_one_token_are_skip_observation(rng):
    case = random_case(rng, SHAPE, "skip_observation", {"outcome", "rewards"}) | RATES
    assert_close(tb.gae(**case | {"clock": "turn"}, turn_ends=case["action_mask"]), tb.gae(**case))


@pytest.mark.parametrize("clock", CLOCKS)
def test_packed_equals_unpacked(rng, clock):
    case = random_case(rng, SHAPE, clock, {"outcome", "rewards"}) | RATES
    packed = map_tokens(np.ravel, case) | {"segment_ids": np.repeat(np.arange(16) + 1, 40)}
    assert_close(tb.gae(**packed), tuple(x.ravel() for x in tb.gae(**case)))


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_split_continues_exactly(rng, clock):
    case = random_case(rng, SHAPE, clock, {"outcome"}, junk=False) | RATES
    mask = case["action_mask"]
    mask[:, -1] = True
    if clock == "all_token":
        mask[:, 19:21] = True
    case["turn_ends"] = mask & (rng.random(SHAPE) < 0.4)
    tail = map_tokens(lambda x: x[:, 20:], case)
    first = np.arange(16), tail["action_mask"].argmax(-1)
    head = map_tokens(lambda x: x[:, :20], case) | {
        "outcome": 0.0,
        "next_value": tail["values"][first],
        "next_advantage": np.asarray(tb.gae(**tail).advantages)[first],
    }
    assert_close(tb.gae(**head), tuple(x[:, :20] for x in tb.gae(**case)))


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("name", ["values", "rewards", "outcome"])
def test_nan_stays_in_its_episode(rng, clock, name):
    case = random_case(rng, SHAPE, clock, {"outcome", "rewards", "segment_ids"}) | RATES
    want, spoiled = oracle.gae(**case), case["segment_ids"] == 2
    case[name][(..., 1) if name == "outcome" else spoiled] = np.nan
    got = tb.gae(**case)
    assert np.isnan(got.advantages[spoiled & case["action_mask"]]).all()
    assert_close(tuple(x[~spoiled] for x in got), tuple(x[~spoiled] for x in want))
