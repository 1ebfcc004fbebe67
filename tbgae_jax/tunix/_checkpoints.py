"""Saves the actor and the critic together, between steps, and resumes them from the same one.

Left alone, Tunix's two trainers each save on their own timer, in the middle of a batch too, and
each resumes from its own newest checkpoint.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator

from etils import epath
from orbax.checkpoint import v1 as ocp
from tunix.rl.rl_cluster import RLEngine
from tunix.rl.utils import is_sharing_weights
from tunix.sft.checkpoint_manager import CheckpointManager
from tunix.sft.checkpoint_options import resolve_checkpointing_defaults
from tunix.sft.utils import is_lora_enabled

_logger = logging.getLogger("tbgae_jax.tunix")


class Checkpoints:
    """Drives the checkpoint managers of an engine's trainers.

    Attributes:
        saved: The newest checkpoint that both have. Its number counts the critic's updates.
        offered: The last number that the save policy was asked about. A step may pass several.
    """

    def __init__(self, engine: RLEngine) -> None:
        self.engine, training = engine, engine.cluster_config.training_config
        self.trainers = {"critic": engine.critic_trainer, "actor": engine.actor_trainer}
        self.root, self.saved = training.checkpoint_root_directory, None
        options = resolve_checkpointing_defaults(training.checkpointing_options)
        # One model's newest may not be finished, so the other must keep the one before.
        policies = ocp.training.preservation_policies
        kept = policies.AnyPreservationPolicy([options.preservation_policy, policies.LatestN(2)])
        self.options = dataclasses.replace(options, preservation_policy=kept)
        if self.root:
            self._resume()
        self.offered = engine.critic_trainer.train_steps

    def _resume(self) -> None:
        steps = {
            role: {x.step for x in trainer.checkpoint_manager._checkpointer.checkpoints}
            for role, trainer in self.trainers.items()
        }
        # A model without a checkpoint still has its first weights, which are checkpoint 0.
        paired = (steps["actor"] or {0}) & (steps["critic"] or {0})
        if not paired and not steps["actor"] and len(steps["critic"]) == 1:
            self._set_aside("critic", *steps["critic"])
            raise ValueError(
                f"The first save in {self.root} was cut, and has replaced the critic's first "
                "weights. It is now set aside: run the program again."
            )
        if not paired:
            raise ValueError(
                f"The checkpoints in {self.root} are all from different steps: {steps}. Move "
                "them away, or use a new checkpoint_root_directory."
            )
        step = max(paired)
        self.saved = step if all(steps.values()) else None
        for role, trainer in self.trainers.items():
            if max(steps[role], default=0) > step:
                self._rewind(role, step)
            trainer.checkpoint_manager.close()
            for unpaired in (x for x in steps[role] if x > step):
                self._set_aside(role, unpaired)
            trainer.checkpoint_manager = CheckpointManager(
                trainer.config.checkpoint_root_directory, self.options
            )

    def _rewind(self, role: str, step: int) -> None:
        """Redoes what the trainer did when it was built, for an earlier step."""
        trainer = self.trainers[role]
        # After a sync, a sampler that shares the actor's weights would no longer follow them.
        shared = is_sharing_weights(self.trainers["actor"].model, self.engine.rollout.model())
        self.engine.release_rollout_for_training()
        trainer._train_steps, trainer._restored_custom_metadata = (
            trainer.checkpoint_manager.maybe_restore(
                trainer.model, trainer.optimizer, step, is_lora_enabled(trainer.model)
            )
        )
        trainer._iter_steps = step * (trainer.config.gradient_accumulation_steps or 1)
        if not shared:
            self.engine.sync_weights(increment_global_steps=False)

    def _set_aside(self, role: str, step: int) -> None:
        root, name = epath.Path(self.root), self.options.step_name_format.build_name(step)
        target = root / "unpaired" / f"{role}_{step}_{time.time_ns()}"
        _logger.warning("Only the %s has checkpoint %d. It moves to %s.", role, step, target)
        target.parent.mkdir(exist_ok=True)
        # In a flat bucket, a directory exists only once it holds a file.
        (target.parent / "README.txt").write_text("Checkpoints that only one model has.\n")
        (root / role / name).rename(target)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps the trainers from saving by themselves."""
        managers = {trainer: trainer.checkpoint_manager for trainer in self.trainers.values()}
        for trainer in managers:
            trainer.checkpoint_manager = CheckpointManager()  # It has no folder, and saves nothing.
        try:
            yield
        finally:
            for trainer, manager in managers.items():
                trainer.checkpoint_manager = manager

    def save(self, *, force: bool = False) -> None:
        """Saves both models if the save policy asks for it, or if nothing is saved yet."""
        critic = self.engine.critic_trainer
        updates = critic.train_steps
        new, self.offered = range(self.offered + 1, updates + 1), updates
        if not self.root or updates == self.saved:
            return
        is_due = critic.checkpoint_manager._checkpointer.should_save
        if not (force or self.saved is None or any(map(is_due, new))):
            return
        self.wait()  # So that the previous pair is whole before an older one is deleted.
        self.engine.release_rollout_for_training()  # The sampler may hold the actor's buffers.
        for role, trainer in self.trainers.items():
            if trainer.checkpoint_manager.latest_step() != updates:
                trainer.checkpoint_manager.save(
                    updates,
                    trainer.model,
                    trainer.optimizer,
                    save_only_lora_params=is_lora_enabled(trainer.model),
                    force=True,
                    custom_metadata={"global_step": self.engine.global_steps, "role": role},
                )
        self.saved = updates

    def wait(self) -> None:
        for trainer in self.trainers.values():
            trainer.checkpoint_manager.wait()
