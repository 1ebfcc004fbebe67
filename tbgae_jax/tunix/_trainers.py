"""Runs the models on a batch, in Tunix's mini-batches and micro-batches."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from tunix.rl.rl_cluster import Mode, RLEngine, Role
from tunix.sft.sharding_utils import shard_input

from tbgae_jax.tunix import _losses, _models
from tbgae_jax.tunix._config import AgenticPPOConfig
from tbgae_jax.tunix._models import TrainExample
from tbgae_jax.tunix._packing import pack, unpack

_MOST_CHANGE = 0.05  # Of a model's outputs by packing, over their spread. Rounding stays below it.


class Trainers:
    """Gives an engine's trainers their losses, and cuts batches to size for its models.

    As in Tunix, batch sizes count prompts, each with its `num_generations` episodes.
    """

    def __init__(self, engine: RLEngine, config: AgenticPPOConfig) -> None:
        self.engine, self.config = engine, config
        self.training = engine.cluster_config.training_config
        self.row_length = self.training.max_seq_tokens_per_device
        self.mini_batch = self._episodes(self.training.mini_batch_size)
        self.micro_batch = (
            getattr(self.training, "train_trajectory_micro_batch_size", None)  # From Tunix 0.1.9.
            or self._episodes(self.training.train_micro_batch_size)
            or self.mini_batch
        )
        self.roles = [Role.CRITIC, Role.ACTOR] + [Role.REFERENCE] * config.requires_reference_kl
        axes = jax.tree.leaves(self.training.data_sharding_axis[:1])
        meshes = [engine.r2m[role].shape for role in self.roles]
        self.packed_rows = math.lcm(*(math.prod(x.get(a, 1) for a in axes) for x in meshes))
        options = self._get_options(Mode.TRAIN)
        engine.actor_trainer.with_loss_fn(
            lambda model, x: _losses.actor_loss(
                _models.log_probs(model, x, entropy=True, **options), x, config
            )
        )
        engine.critic_trainer.with_loss_fn(
            lambda model, x: _losses.critic_loss(_models.values(model, x)[:, :-1], x, config)
        )
        for trainer in (engine.actor_trainer, engine.critic_trainer):
            trainer.with_gen_model_input_fn(lambda x: {"x": x})
        if self.row_length:
            self._check_packing()

    def _episodes(self, prompts: int | None) -> int | None:
        return prompts and prompts * self.config.num_generations

    def forward(self, example: TrainExample, mode: Mode = Mode.TRAIN) -> list[np.ndarray]:
        """The values, the actor's log-probabilities, and the reference's if they are needed."""
        log_probs = functools.partial(_models.log_probs, **self._get_options(mode))
        functions = {x: _models.values if x == Role.CRITIC else log_probs for x in self.roles}
        return self._run_models(functions, example)

    def sample_scores(self, example: TrainExample, key: jax.Array, count: int) -> np.ndarray:
        """The actor's, along `count` directions."""
        options = self._get_options(Mode.TRAIN)
        function = functools.partial(
            _models.sample_scores, key=key, direction_count=count, **options
        )
        return self._run_models({Role.ACTOR: function}, example)[0]

    def _get_options(self, mode: Mode) -> dict[str, Any]:
        """For log-probabilities at the temperature that the sampler has in this mode."""
        return {
            "temperature": self.engine.get_rollout_config(mode).temperature,
            "chunk_size": self.training.compute_logps_chunk_size,
        }

    def _run_models(self, functions: dict[Role, Any], example: TrainExample) -> list[np.ndarray]:
        if not self.row_length:
            size = self._episodes(self.training.compute_logps_micro_batch_size) or self.micro_batch
            return [self._run_model(*x, example, size) for x in functions.items()]
        rows = pack(example, self.row_length, self.packed_rows)
        outputs = (self._run_model(*x, rows, self.packed_rows) for x in functions.items())
        return [unpack(x, rows.source, example) for x in outputs]

    def _run_model(
        self, role: Role, function: Callable, example: TrainExample, size: int | None
    ) -> np.ndarray:
        """The engine's own methods for this read stale weights, or hide the stop token."""
        engine = self.engine
        engine.release_rollout_for_training()
        with engine._get_mesh_and_logical_axis_rules_cm(role):
            parts = (
                shard_input(x, self.training.data_sharding_axis) for x in _split(example, size)
            )
            return np.concatenate([function(model_of(engine, role), x) for x in parts], -2)

    def mini_batches(self, example: TrainExample) -> Iterator[list[TrainExample]]:
        """The micro-batches of each update."""
        for part in _split(example, self.mini_batch):
            if not self.row_length:
                yield _split(part, self.micro_batch)
                continue
            rows = _split(pack(part, self.row_length, self.packed_rows), self.packed_rows)
            yield [x.replace(is_update_step=np.array(x is rows[-1])) for x in rows]

    def _check_packing(self) -> None:
        """Refuses a model that ignores the mask, or that reads a token's place in its row."""
        size = min(self.row_length // 2, 64)
        ids = np.random.default_rng(0).integers(4, size=(2, 1 + size), dtype=np.int32)
        first = np.arange(size) < size - 1
        two = TrainExample(
            prompt_ids=ids[:, :1],
            prompt_mask=np.ones((2, 1), bool),
            completion_ids=ids[:, 1:],
            completion_attention_mask=np.stack([first, first]),
            batch_share=np.ones(2),
        )
        alone = _split(two, 1)
        for role, both, *each in zip(self.roles, *map(self.forward, (two, *alone)), strict=True):
            both, wanted = both[:, : size - 1], np.concatenate(each)[:, : size - 1]
            if np.abs(both - wanted).mean() > _MOST_CHANGE * wanted.std() + 1e-6:
                raise ValueError(
                    f"AgenticPPOLearner cannot honour max_seq_tokens_per_device={self.row_length}. "
                    f"The {role.value} gives other results when episodes share a row."
                )


def model_of(engine: RLEngine, role: Role) -> Any:
    """The model with its present weights."""
    if role == Role.REFERENCE:
        return engine.inference_worker.get_model("reference")
    return (engine.critic_trainer if role == Role.CRITIC else engine.actor_trainer).model


def _split(example: TrainExample, size: int | None) -> list[TrainExample]:
    rows = len(example.prompt_ids)
    slices = (slice(start, start + (size or rows)) for start in range(0, rows, size or rows))
    return [jax.tree.map(lambda x, part=part: x[part], example) for part in slices]
