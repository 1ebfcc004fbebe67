"""Runs that are stopped, at any point of a save, end with the weights of an unbroken one."""

import shutil

import jax.numpy as jnp
import pytest

from tests.helpers import tunix_setup as setup
from tests.helpers.support import assert_close
from tests.helpers.tunix_setup import make_engine, make_learner, optax, weights

from etils.epath import backend  # isort: skip
from fsspec.implementations.memory import MemoryFileSystem  # isort: skip
from orbax.checkpoint import v1 as ocp  # isort: skip
from tunix.sft.checkpoint_manager import CheckpointManager  # isort: skip
from tunix.sft.checkpoint_options import TunixCheckpointingOptions  # isort: skip
from tbgae_jax.tunix._checkpoints import Checkpoints  # isort: skip

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]

BATCH = {"script": ["one_turn", "three_turns", "crash_on_step", "endless"] * 2}


def start(folder, sampler="vanilla", interval=1, **options):
    """It asks to keep only the newest."""
    saving = TunixCheckpointingOptions(
        save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(interval),
        preservation_policy=ocp.training.preservation_policies.LatestN(1),
    )
    training = {"checkpoint_root_directory": str(folder), "checkpointing_options": saving}
    training |= {"mini_batch_size": 4, "max_steps": 3}
    # Gemma 4 has a scale whose true gradient is 0. A tiny eps would turn its rounding into steps.
    optimizer = optax.adamw(1e-2, eps=1e-4, weight_decay=0.1)
    engine = make_engine(sampler, optimizer=optimizer, training=training, **options)
    return make_learner(engine, critic_warmup_steps=1)


def state(learner):
    engine = learner.rl_engine
    engine.release_rollout_for_training()
    trainers = engine.actor_trainer, engine.critic_trainer
    return tuple(weights(part) for x in trainers for part in (x.model, x.optimizer))


@pytest.mark.parametrize(
    ("sampler", "options", "tried"),
    [
        ("vanilla", {}, [0, 1, 2, 3, 5, 4]),
        ("vanilla", {"rollout": {"data_type": jnp.bfloat16}}, [5]),
        ("vanilla_v2", {"devices": 2}, [5]),
    ],
)
def test_a_save_that_is_cut_at_each_point(tmp_path, monkeypatch, sampler, options, tried):
    run, save, cuts, states = tmp_path / "run", CheckpointManager.save, [], []

    def save_and_copy(self, *arguments, **keywords):
        """Copies what a kill right after this model's save would leave."""
        if saved := save(self, *arguments, **keywords):
            self.wait()
            cuts.append(shutil.copytree(run, tmp_path / f"cut_{len(cuts)}"))
        return saved

    def batches():
        while True:
            states.append(state(learner))
            yield BATCH

    learner = start(run, sampler, **options)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManager, "save", save_and_copy)
        logged = setup.metrics_of(learner.rl_engine)
        learner.train(batches(), eval_dataset=[BATCH])
    states.append(state(learner))
    changed = [[(x != y).any() for x, y in zip(*states[i : i + 2], strict=True)] for i in (0, 1)]
    assert changed == [[False, False, True, True], [True] * 4]  # The first step is the warm-up.
    assert [step for mode, step in logged if mode == "eval"] == [0, 2]

    # The saves are asynchronous, so the actor's may also finish first.
    (cuts[5] / "critic" / "4").rename(cuts[5] / "critic" / "4.orbax-checkpoint-tmp")
    for cut in tried:
        learner, step = start(cuts[cut], sampler, **options), [0, 0, 0, 1, 1, 1][cut]
        assert learner.rl_engine.global_steps == step
        assert_close(state(learner), states[step], atol=0)
    learner.train([None, BATCH, BATCH, None])
    assert_close(state(learner), states[3])
    assert learner.rl_engine.actor_trainer.checkpoint_manager.latest_step() == 6


def make_own_critic():
    return {"critic": setup.HandWrittenCritic(setup.tunix_models.tiny(("a", "b", "c"), seed=2)[0])}


def save_as_version_1(folder):
    """Version 1 has no checkpoint 0. It gives the state that it saved."""
    optimizer = optax.adamw(1e-2, weight_decay=0.1)
    learner = make_learner(make_engine(optimizer=optimizer, models=make_own_critic()))
    learner.train([BATCH])
    for role in ("critic", "actor"):
        trainer = getattr(learner.rl_engine, f"{role}_trainer")
        manager = CheckpointManager(str(folder / role))
        metadata = {"global_step": 1, "role": role}
        manager.save(1, trainer.model, trainer.optimizer, force=True, custom_metadata=metadata)
        manager.close()
    return state(learner)


def test_checkpoints_of_version_1(tmp_path):
    saved = save_as_version_1(tmp_path)
    learner = start(
        shutil.copytree(tmp_path, tmp_path / "copy"), interval=2, models=make_own_critic()
    )
    assert learner.rl_engine.global_steps == 1
    assert_close(state(learner), saved, atol=0)
    learner.train([None, BATCH, BATCH])  # The count goes 1, 3, 5, and each step passes an even one.
    assert (tmp_path / "copy" / "actor" / "3").is_dir()

    (tmp_path / "critic").rename(tmp_path / "away")  # As after a run of a learner without one.
    with pytest.raises(ValueError, match="from different steps"):
        start(tmp_path, models=make_own_critic())
    assert (tmp_path / "actor" / "1").is_dir()

    shutil.rmtree(tmp_path / "actor")  # As after a kill during the first save.
    (tmp_path / "away").replace(tmp_path / "critic")
    with pytest.raises(ValueError, match="run the program again"):
        start(tmp_path, models=make_own_critic())
    assert start(tmp_path).rl_engine.global_steps == 0


def test_a_checkpoint_is_set_aside_in_a_bucket_with_no_directories(monkeypatch):
    class FlatBucket(MemoryFileSystem):
        def mkdir(self, *arguments, **options):
            """As in a flat bucket, a prefix exists only while it holds an object."""

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

    bucket = FlatBucket()
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda _: bucket)
    bucket.pipe({"gs://bucket/run/critic/4/params/0": b"4", "gs://bucket/run/critic/2/0": b"2"})
    checkpoints = Checkpoints(make_engine())
    checkpoints.root = "gs://bucket/run"
    checkpoints._set_aside("critic", 4)
    assert bucket.find("bucket/run/critic") == ["/bucket/run/critic/2/0"]
    assert list(bucket.cat("bucket/run/unpaired/critic_4_*/params/0").values()) == [b"4"]
