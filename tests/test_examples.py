"""The tool task's rules, the estimators of the PPO example, and the method of the comparison."""

import collections
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.helpers import oracle
from tests.helpers.support import ROOT, assert_close, default_promotion

sys.path.append(str(ROOT / "examples"))

import clock_report
import compare_clocks
import measure_clocks
import train_ppo
from estimators import ESTIMATORS
from recall_task import RecallTask
from tool_task import ERROR, KEYS, Task

pytestmark = pytest.mark.optimized

MASK = np.array([[0, 1, 1, 1, 0, 0, 1, 1, 0, 1], [0, 1, 0, 1, 1, 1, 1, 0, 0, 0]], bool)
ENDS = np.array([[0, 0, 0, 1, 0, 0, 0, 1, 0, 1], [0, 1, 0, 0, 0, 0, 1, 0, 0, 0]], bool)
VALUES = np.random.default_rng(0).random(MASK.shape, np.float32)
OUTCOME = np.float32([1, 0.25])


def play(task, episodes=4096):
    """The untrained actor's rollouts, as `[B, turns, tokens]` calls, `[B, 1 + turns]` results."""
    actor = train_ppo.init(0, task).actor
    roll_out = jax.jit(task.roll_out, static_argnums=2)
    tokens, outcome = map(np.asarray, roll_out(actor, jax.random.key(0), episodes))
    calls = tokens[:, task.action_mask].reshape(episodes, task.turns, task.turn_tokens)
    return calls, tokens[:, result_positions(task)], outcome


def result_positions(task):
    period = task.turn_tokens + 1 + task.filler
    return [0, *(1 + task.turn_tokens + turn * period for turn in range(task.turns))]


@pytest.mark.parametrize("argument_tokens", [1, 2, 4])
def test_exactly_the_argument_decides_success(argument_tokens):
    task = Task(3, 4, 1, argument_tokens, shows_errors=False, initial_success=0.3)
    calls, results, outcome = play(task)
    right = np.ones(len(calls), bool)
    for turn, key, place in np.ndindex(task.turns, KEYS, task.turn_tokens):
        rows = results[:, turn] == KEYS + key
        winning = np.unique(calls[rows & (outcome == 1), turn, place])
        assert len(winning) == (1 if place >= task.turn_tokens - argument_tokens else KEYS)
        right[rows] &= np.isin(calls[rows, turn, place], winning)
    np.testing.assert_array_equal(outcome, right)


def test_an_error_shows_at_once_and_stays():
    calls, results, outcome = play(Task())
    fits = calls[..., -1] == (results[:, :-1] + np.arange(3)) % KEYS
    np.testing.assert_array_equal(results[:, 1:] != ERROR, fits.cumprod(1))
    np.testing.assert_array_equal(outcome, fits.all(1))


@pytest.mark.parametrize("title", [clock_report.HIDDEN_ERRORS, clock_report.BOTH])
def test_the_hidden_tasks_start_alike_and_show_no_error(title):
    _, results, outcome = play(compare_clocks.TASKS[title])
    assert ERROR not in results
    assert outcome.mean() == pytest.approx(0.1, abs=0.015)  # Three standard errors.


def test_training_scores_the_policy_that_sampled():
    task = Task(2, 3, 2, argument_tokens=2, shows_errors=False, initial_success=0.5)
    state = train_ppo.init(0, task)
    actor = state.actor | {"head": jax.random.normal(state.key, state.actor["head"].shape) / 4}
    tokens = task.roll_out(actor, state.key, 20_000).tokens
    log_probs, _ = jax.jit(train_ppo.score, static_argnums=1)((actor, state.critic), task, tokens)
    # The mean of 1 / p(token) is the number of choices if the tokens were drawn from p.
    inverse = np.exp(-np.asarray(log_probs)[:, task.action_mask])
    assert (abs(inverse.mean(0) - KEYS) < 4 * inverse.std(0) / np.sqrt(len(inverse))).all()


@pytest.mark.parametrize(
    "bad", [{"turns": 0}, {"argument_tokens": 0}, {"argument_tokens": 5}, {"initial_success": 1}]
)
def test_a_bad_task_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad)).replace("_", " ")):
        Task(**bad)


def test_turn_ppo_pools_the_advantages_but_not_the_targets():
    advantages, targets = oracle.gae(
        VALUES, MASK, clock="turn", gamma=0.9, lambda_=0.8, outcome=OUTCOME
    )
    pooled = [
        oracle.pool(*row, None, "turn", "first") for row in zip(advantages, MASK, strict=True)
    ]
    got = ESTIMATORS["turn_ppo"].estimate(VALUES, MASK, OUTCOME, 0.9, 0.8)
    assert_close(got, (pooled, targets))


def test_two_rates_apply_inside_and_between_turns():
    rates = {"gamma": 0.9, "lambda_": np.where(ENDS, 0.3, 0.8)}
    want = oracle.gae(VALUES, MASK, clock="skip_observation", outcome=OUTCOME, **rates)
    assert_close(ESTIMATORS["two_rates"].estimate(VALUES, MASK, OUTCOME, 0.9, (0.8, 0.3)), want)


def test_tuning_is_equal_and_never_sees_a_held_out_seed():
    tuning_runs = collections.Counter()

    def score(name, lambda_, seed):
        """Tuning seeds prefer a low λ, and held-out seeds a high one."""
        held_out = seed in range(200)
        tuning_runs[name] += not held_out
        return np.sum(lambda_) * (1 if held_out else -1)

    result = compare_clocks.measure(score, seeds=200)
    assert tuning_runs == dict.fromkeys(ESTIMATORS, 24)
    assert result["best"] == dict.fromkeys(ESTIMATORS, 0) | {"two_rates": (0.5, 0.5)}
    assert result["tuned"]["turn"] == [0] * 200


def test_differences_are_paired_by_seed(capsys, tmp_path):
    def score(name, lambda_, seed):
        return seed / 10 + 0.25 * (name == "turn")

    results = dict.fromkeys(compare_clocks.TASKS, compare_clocks.measure(score, seeds=3))
    clock_report.print_tables(results)
    tables = capsys.readouterr().out
    assert "| 0.10 ± 0.25 | 0.10 ± 0.25 | 0.35 ± 0.25 |" in tables  # 4.303 × 0.1 / √3.
    assert "| +0.250 ± 0.000 | +0.250 ± 0.000 | −0.250 ± 0.000 | +0.000 ± 0.000 |" in tables
    clock_report.draw(results, tmp_path / "clocks.png")
    assert (tmp_path / "clocks.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["turn_ppo", "two_rates --lambda 1 --lambda-between 0.95"])
def test_the_variants_learn_when_every_token_matters_and_errors_are_hidden(flags):
    task = "--turn-tokens 3 --argument-tokens 3 --filler 0 --hide-errors --initial-success 0.1"
    command = [
        sys.executable,
        "examples/train_ppo.py",
        *f"--steps 300 {task} --clock {flags}".split(),
    ]
    result = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
    assert result["success_before"] < 0.3
    assert result["success_after"] > 0.8


@pytest.mark.slow
def test_the_recommendation_finds_that_decay_inside_a_turn_helps():
    task = compare_clocks.LONG
    with default_promotion():
        state = measure_clocks.train(train_ppo.init(-1, task), task, 125)
        few, many = measure_clocks.recommend(state, task, [64, 8192])
    assert (few.status, many.status) == ("too_few_episodes", "measured")
    assert many.clock != "turn"
    assert 0 < many.lambda_ <= 0.9


def test_partial_credit_counts_the_calls_before_the_first_mistake():
    _, results, outcome = play(Task(rewards_progress=True))
    assert_close(outcome, (results[:, 1:] != ERROR).mean(1))


def test_the_transformer_is_causal_and_is_rewarded_for_recalling_each_key():
    task = RecallTask(turns=2)
    actor = train_ppo.init(0, task).actor
    actor["head"] = jax.random.normal(jax.random.key(0), actor["head"].shape) / 8
    with default_promotion():
        rollouts = jax.jit(task.roll_out, static_argnums=2)(actor, jax.random.key(1), 8000)
        tokens, outcome = map(np.array, rollouts)
        np.testing.assert_array_equal(outcome, (tokens[:, [4, 9]] == tokens[:, :2] - KEYS).all(1))
        log_probs = np.asarray(jax.jit(task.compute_log_probs)(actor, tokens))
        tokens[:, 8:] = 0
        assert_close(jax.jit(task.compute_log_probs)(actor, tokens)[:, 1:8], log_probs[:, 1:8])
    inverse = np.exp(-log_probs[:, task.action_mask])
    assert (abs(inverse.mean(0) - KEYS) < 4 * inverse.std(0) / np.sqrt(len(inverse))).all()
