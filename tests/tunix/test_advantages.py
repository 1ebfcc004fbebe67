"""What reaches the losses, against the oracle, on episodes from Tunix's real sampler."""

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers import tunix_oracle as want
from tests.helpers import tunix_setup as setup
from tests.helpers.support import CLOCKS, assert_close
from tests.helpers.tunix_setup import EVERY_ENDING, LEFT_OUT, STATUS, make_learner, record

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


@pytest.fixture(scope="module", params=setup.SAMPLERS)
def engine(request):
    """It is never updated. Its batches are split in two mini-batches, of two micro-batches each."""
    sizes = {"mini_batch_size": 8, "train_micro_batch_size": 4, "rollout_micro_batch_size": 8}
    return setup.make_engine(request.param, training=sizes)


@pytest.fixture(autouse=True)
def scripted_time(monkeypatch):
    setup.scripted_time(monkeypatch)


def bonus(script, conversations, **_):
    return [0.01 * len(x) + 0.1 * len(y) for x, y in zip(script, conversations, strict=True)]


@pytest.mark.parametrize("truncation", ["terminal", "bootstrap"])
@pytest.mark.parametrize("clock", CLOCKS)
def test_every_status(engine, monkeypatch, clock, truncation):
    learner = make_learner(
        engine, {"reward_fns": bonus}, clock=clock, truncation=truncation, beta=0.3
    )
    collected, logged = record(monkeypatch, learner, "collect"), setup.metrics_of(engine)
    updates = [
        record(monkeypatch, trainer, "train", call=False)
        for trainer in (engine.actor_trainer, engine.critic_trainer)
    ]
    learner.train([EVERY_ENDING])

    engine.release_rollout_for_training()
    episodes = collected[0][1].episodes
    assert [episode.trajectory.status.name for episode in episodes] == list(STATUS.values())
    rows = want.lay_out(episodes, truncation)
    assert (rows["ends"].sum(1) < [len(x.trajectory.steps) for x in episodes])[4]  # Cut mid-turn.
    models = engine.actor_trainer.model, engine.inference_worker.get_model("reference")
    kl = np.subtract(*(want.log_probs(model, rows["tokens"]) for model in models))
    advantages, targets, nodes = want.estimate(
        rows,
        want.values(engine.critic_trainer.model, rows["tokens"]),
        clock,
        penalty=0.3 * kl,
        outcome=bonus(STATUS, [episode.messages for episode in episodes]),
    )
    actor, critic = (jax.tree.map(lambda *x: np.concatenate(x)[:14], *x[0][0]) for x in updates)
    assert_close(actor.advantages, want.responses(rows, advantages))
    assert_close(actor.policy_weights, want.responses(rows, rows["mask"] / rows["mask"].sum()))
    assert_close(critic.returns, want.responses(rows, targets))
    assert_close(critic.value_weights, want.responses(rows, nodes / nodes.sum()))

    metrics = logged["train", 0]
    assert metrics["episodes/failed"] == 5
    assert metrics["episodes/timeout"] == 2
    assert metrics["episodes/left_out"] == len(LEFT_OUT)
    assert metrics["tbgae/episodes"] == len(STATUS) - len(LEFT_OUT)
    assert_close(metrics["tbgae/kl"], kl[rows["mask"] > 0].mean())
    assert metrics["tbgae/sampler_log_prob_gap"] < 1e-5  # The sampler saw the same context.


def test_the_sampler_draws_afresh_and_keeps_the_stop_token(engine):
    learner = make_learner(engine, max_concurrency=5)

    def turns(seed):
        episodes = learner.collect({"script": ["one_turn"] * 16}, seed=seed).episodes
        return [tuple(episode.trajectory.steps[0].assistant_tokens) for episode in episodes]

    first = turns(0)
    assert first == turns(0)
    assert first != turns(1)
    assert first[:5] != first[5:10]
    short = [turn for turn in first if len(turn) < setup.TURN]
    assert short
    assert all(turn[-1] == setup.STOP for turn in short)


def test_turns_without_a_limit_of_their_own(engine):
    """Each has all that its episode has left, so the rows of one call differ in their budgets."""
    if engine.cluster_config.rollout_engine == "vanilla":
        engine = setup.make_engine(rollout={"kv_cache_size": setup.PROMPT + 2 * setup.RESPONSE})
    learner = make_learner(engine, max_turn_length=None)
    episodes, example, metrics = learner.collect({"script": ["endless"] * 16})
    assert metrics["tbgae/sampler_log_prob_gap"][0] < 1e-5
    full = example.completion_attention_mask.all(1)
    assert 0 < full.sum() < 16
    for episode, is_full in zip(episodes, full, strict=True):
        stopped = [step.assistant_tokens[-1] == setup.STOP for step in episode.trajectory.steps]
        assert all(stopped[:-1])
        assert stopped[-1] or is_full


@pytest.mark.parametrize("variant", ["two rates", "Turn-PPO"])
def test_other_estimators(engine, variant):
    options = {"turn_ppo": True}
    if variant == "two rates":
        options = {"clock": "skip_observation", "gae_lambda_between": 0.3}
    learner = make_learner(engine, critic_lambda=1.0, whiten_advantages=False, **options)
    episodes, example, _ = learner.collect({"script": ["three_turns", "endless"] * 4})
    rows = want.lay_out(episodes)
    arrays = want.values(engine.critic_trainer.model, rows["tokens"]), rows["mask"]
    call = dict(clock=learner.algo_config.clock, gamma=0.9, rewards=rows["rewards"])
    call["turn_ends"] = rows["ends"]
    if variant == "two rates":
        advantages, _ = oracle.gae(*arrays, lambda_=np.where(rows["ends"], 0.3, 0.8), **call)
    else:
        each = zip(
            oracle.gae(*arrays, lambda_=0.8, **call)[0], rows["mask"], rows["ends"], strict=True
        )
        advantages = [oracle.pool(*row, "turn", "first") for row in each]
    assert_close(example.advantages, want.responses(rows, advantages))
    assert_close(example.returns, want.responses(rows, oracle.gae(*arrays, lambda_=1.0, **call)[1]))


def test_several_episodes_per_prompt(engine):
    learner = make_learner(engine, num_generations=4)
    episodes, example, _ = learner.collect({"script": ["three_turns", "one_turn"]})
    assert [len(x.trajectory.steps) for x in episodes] == [3] * 4 + [1] * 4
    assert len(np.unique(example.completion_ids[:4], axis=0)) > 1


def test_a_prompt_that_is_too_long_is_left_out_and_counted(engine):
    learner = make_learner(engine, system_prompt="a a")  # One of the two prompts has a word more.
    episodes, example, metrics = learner.collect({"script": ["three_turns", "one_turn"]})
    assert [x.used for x in episodes] == example.completion_mask[:2].any(1).tolist() == [0, 1]
    assert metrics["episodes/prompt_too_long"][0] == metrics["episodes/left_out"][0] == 1


def test_the_overlong_filter_and_metric_functions(engine):
    def count(script, rewards, advantages, **_):
        return {"rows": ((len(script), len(rewards), len(advantages)), None)}

    learner = make_learner(engine, {"metric_fns": [count]}, overlong_filter=True)
    _, example, metrics = learner.collect(EVERY_ENDING)
    assert np.flatnonzero(example.policy_weights.any(1)).tolist() == [0, 1]
    assert metrics["rows"][0] == (2, 2, 2)


def test_the_default_environment_with_columns_of_lists(engine, monkeypatch):
    from tunix.rl.agentic.environments.task_environment import TaskEnvironment

    monkeypatch.undo()  # This environment does not script its time.

    def reward(prompts, answers, mode, **_):
        assert mode == "eval"
        return [len(x) + len(y) / 4 for x, y in zip(prompts, answers, strict=True)]

    learner = make_learner(engine, {"env_class": TaskEnvironment, "reward_fns": reward})
    _, example, _ = learner.collect({"prompts": ["a", "b c"], "answers": [["a"], ["b", "c"]]})
    assert_close(example.returns[:2, 0], [1.25, 3.5])  # One turn, in which nothing decays.


def test_an_environment_that_is_down_stops_the_run(engine, monkeypatch):
    updates = record(monkeypatch, engine, "update_critic", call=False)
    with pytest.raises(RuntimeError, match="last 10 steps every episode crashed"):
        make_learner(engine).train([{"script": ["crash_on_reset"]}] * 20)
    assert engine.global_steps == 10
    assert not updates


def test_a_fault_of_the_sampler_is_no_crashed_episode(engine, monkeypatch):
    def broken(**_):
        raise MemoryError("no room")

    monkeypatch.setattr(engine, "generate", broken)
    with pytest.raises(MemoryError, match="no room"):
        make_learner(engine).train([EVERY_ENDING])


def test_environments_that_never_answer_do_not_block_the_others(engine):
    class Stuck(setup.Scripted):
        def close(self):
            stuck.append(self)

    stuck = []
    learner = make_learner(engine, {"env_class": Stuck}, max_concurrency=1)
    try:
        episodes, _, _ = learner.collect({"script": ["hangs"] * 3 + ["one_turn"]})
    finally:
        for env in stuck:
            env.closed.set()
    assert [x.trajectory.status.name for x in episodes] == ["ENV_TIMEOUT"] * 3 + ["SUCCEEDED"]


def test_bad_batches(engine):
    with pytest.raises(ValueError, match="columns have lengths"):
        make_learner(engine).collect({"script": ["one_turn"], "other": []})


@pytest.mark.parametrize("evaluation", [{"temperature": 0.3}, {"temperature": 0.0, "top_p": None}])
def test_evaluation_is_scored_at_its_own_temperature(evaluation):
    learner = make_learner(setup.make_engine(evaluation=evaluation))
    _, _, metrics = learner.collect({"script": ["three_turns"] * 4})
    assert metrics["tbgae/sampler_log_prob_gap"][0] < 1e-5


def test_the_actor_trains_on_group_advantages_while_the_critic_warms_up(monkeypatch):
    engine, batch = setup.make_engine(), {"script": ["three_turns", "crash_on_step", "endless"]}
    options = dict(num_generations=4, critic_warmup_steps=1, whiten_advantages=False)
    learner = make_learner(engine, warmup_advantages="rloo", **options)
    collected = record(monkeypatch, learner, "collect")
    updates = record(monkeypatch, engine, "update_actor", call=False)
    record(monkeypatch, engine, "update_critic", call=False)
    learner.train([batch] * 2)
    returns = np.reshape([x.reward for x in collected[0][1].episodes], (3, 4))
    expected = (returns - (returns.sum(1, keepdims=True) - returns) / 3).reshape(-1, 1)
    (warmup,), (later,) = (examples for examples, _ in updates)
    assert expected.any()
    assert_close(warmup.advantages, expected * warmup.completion_mask)
    assert_close(later.advantages, (later.returns - later.old_values) * later.completion_mask)


@pytest.mark.parametrize(
    "training",
    [{"mini_batch_size": 2}, {"max_seq_tokens_per_device": 48, "compute_logps_chunk_size": 16}],
)
def test_a_recommendation_reads_the_learner_s_own_models(monkeypatch, training):
    engine, calls = setup.make_engine(training=training), []
    learner = make_learner(engine, num_generations=2, truncation="bootstrap")
    played, recommend = record(monkeypatch, learner, "_finish"), tb.recommend_settings
    monkeypatch.setattr(
        tb, "recommend_settings", lambda *x, **y: calls.append((*x, y)) or recommend(*x, **y)
    )
    result = learner.recommend_settings(
        [{"script": ["three_turns", "endless"]}] * 2, direction_count=3, lambdas=[0.5]
    )
    assert (result.status, len(result.settings)) == ("too_few_directions", 3)

    ((values, layout, arguments),) = calls
    rows = want.lay_out([x for _, (rollouts, _) in played for x in rollouts.episodes], "bootstrap")
    graph, params = setup.nnx.split(engine.actor_trainer.model)
    scores = tb.sample_scores(
        lambda x: want.log_probs(setup.nnx.merge(graph, x), rows["tokens"]),
        params,
        jax.random.key(0),
        direction_count=3,
    )
    mask = layout.action_mask[:, :-1]
    assert_close(
        arguments["scores"][..., :-1] * mask, [want.responses(rows, x) * mask for x in scores], 1e-3
    )
    assert_close(
        values[:, :-1] * mask,
        want.responses(rows, want.values(engine.critic_trainer.model, rows["tokens"])) * mask,
    )
    assert_close(arguments["rewards"][:, :-1], want.responses(rows, rows["rewards"]))
    assert np.unique_inverse(arguments["group_ids"]).inverse_indices.ravel().tolist() == [
        0,
        0,
        1,
        1,
        2,
        2,
        3,
        3,
    ]
    assert (arguments["batch_size"], arguments["gamma"]) == (4, 0.9)
