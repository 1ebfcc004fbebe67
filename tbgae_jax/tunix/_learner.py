"""Multi-turn PPO: play a batch, estimate over all of it, then let Tunix's trainers update."""

import asyncio
import contextlib
import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from tunix.rl.agentic.agentic_rl_learner import AgenticRLLearner
from tunix.rl.agentic.agents.model_agent import ModelAgent
from tunix.rl.agentic.environments.task_environment import TaskEnvironment
from tunix.rl.rl_cluster import Mode, RLEngine, Role

import tbgae_jax as tb
from tbgae_jax.tunix import _rewards
from tbgae_jax.tunix._advantages import estimate
from tbgae_jax.tunix._checkpoints import Checkpoints
from tbgae_jax.tunix._checks import check_engine
from tbgae_jax.tunix._config import AgenticPPOConfig
from tbgae_jax.tunix._episodes import Episode, play
from tbgae_jax.tunix._models import TrainExample
from tbgae_jax.tunix._recommend import recommend_settings
from tbgae_jax.tunix._rows import Rows, to_rows
from tbgae_jax.tunix._sampler import BatchedSampler
from tbgae_jax.tunix._trainers import Trainers

type Batch = Mapping[str, Any]

_MAX_EMPTY_STEPS = 10  # With no usable episode, in a row. Then the environment is taken to be down.


class Rollouts(NamedTuple):
    """A batch of episodes, ready to train on.

    Attributes:
        episodes: `num_generations` for each prompt, in order.
        example: What reaches the losses, with a row per episode.
        metrics: Tunix's `{name: (value, reduction)}`.
    """

    episodes: list[Episode]
    example: TrainExample
    metrics: dict[str, Any]


class AgenticPPOLearner(AgenticRLLearner):
    """Multi-turn PPO with a critic, on Tunix's agentic engine.

    The arguments are those of Tunix's agentic learners. The engine needs a critic with one output
    per token, and `chat_parser` is required. Each turn's reward lands on that turn's last token,
    and `reward_fns` add to the outcome.
    """

    def __init__(
        self,
        rl_engine: RLEngine,
        algo_config: AgenticPPOConfig,
        reward_fns: Callable | list[Callable] | None = None,
        chat_parser: Any = None,
        metric_fns: Sequence[Callable] | None = None,
        agent_class: type = ModelAgent,
        agent_kwargs: dict[str, Any] | None = None,
        env_class: type = TaskEnvironment,
        env_kwargs: dict[str, Any] | None = None,
    ) -> None:
        check_engine(rl_engine, algo_config, chat_parser)
        self._checkpoints = Checkpoints(rl_engine)
        super().__init__(
            rl_engine,
            algo_config,
            reward_fns,
            chat_parser,
            metric_fns,
            agent_class,
            agent_kwargs,
            env_class,
            env_kwargs,
        )
        self._training = rl_engine.cluster_config.training_config
        self._estimate = jax.jit(
            functools.partial(estimate, config=algo_config), static_argnames="is_warmup"
        )
        self._trainers = Trainers(rl_engine, algo_config)
        self._sampling = ThreadPoolExecutor(1)  # Runs every call to the sampler, in order.
        self._playing = asyncio.Lock()  # One batch is played at a time.

    def train(
        self,
        train_dataset: Iterable[Batch],
        eval_dataset: Iterable[Batch] | None = None,
        skip_jit: bool = False,
    ) -> None:
        """Takes one step per batch, up to `max_steps`, and then closes the engine.

        A batch is a dict of columns with an entry per prompt. A resumed run skips the batches
        that it has trained on. `eval_dataset` is played before every `eval_every_n_steps`-th step.
        """
        engine, held_out = self.rl_engine, list(eval_dataset or ())
        batches = itertools.islice(train_dataset, engine.global_steps, self._training.max_steps)
        usable: deque[bool] = deque(maxlen=_MAX_EMPTY_STEPS)
        try:
            self._checkpoints.save()  # The first weights, to return to if the next save is cut.
            with contextlib.closing(self._rollouts(batches)) as steps:
                for rollouts in steps:
                    engine.buffer_metrics(rollouts.metrics, mode=Mode.TRAIN)
                    if engine.global_steps % self._training.eval_every_n_steps == 0:
                        for seed, prompts in enumerate(held_out):
                            metrics = self.collect(prompts, seed=seed).metrics
                            engine.buffer_metrics(metrics, Mode.EVAL)
                    usable.append(any(episode.used for episode in rollouts.episodes))
                    if usable[-1]:
                        self._update(rollouts.example, skip_jit)
                    self._end_step()
                    if usable.count(False) == _MAX_EMPTY_STEPS:
                        break
            self._between_samples(self._checkpoints.save, force=True)
        finally:
            self._checkpoints.wait()
        engine.close()
        if usable and not any(usable):
            raise RuntimeError(
                f"In the last {len(usable)} steps every episode crashed, was filtered, had a "
                "prompt over max_prompt_length, or had a reward that is not finite."
            )

    def collect(self, batch: Batch, *, mode: Mode = Mode.EVAL, seed: int = 0) -> Rollouts:
        """Plays a batch and estimates its advantages, without training or logging.

        The random numbers depend on `RolloutConfig.seed`, the step, `mode` and `seed`.
        """
        return self._finish(self._start(batch, self.rl_engine.global_steps, mode, seed), mode)[0]

    def recommend_settings(
        self, dataset: Iterable[Batch], *, direction_count: int = 32, **options: Any
    ) -> tb.Recommendation:
        """`tb.recommend_settings` on the present actor and critic, without training.

        It plays every batch of `dataset` as in training. `options`, such as `lambdas`, go to that
        function. γ, the rewards, the groups and `batch_size` are the learner's.
        """
        batches, key = [], jax.random.key(0)
        for seed, prompts in enumerate(dataset, 1):
            playing = self._start(prompts, self.rl_engine.global_steps, Mode.TRAIN, seed)
            (episodes, example, _), rows = self._finish(playing, Mode.TRAIN)
            scores = self._on_devices(self._trainers.sample_scores, example, key, direction_count)
            batches.append((rows, example, scores))
            options.setdefault("batch_size", self._trainers.mini_batch or len(episodes))
        return recommend_settings(batches, self.algo_config, **options)

    def _rollouts(self, batches: Iterable[Batch]) -> Generator[Rollouts]:
        """Each batch's rollouts, with up to `off_policy_steps` more playing behind them."""
        if not (ahead := self.algo_config.off_policy_steps):
            yield from (self.collect(batch, mode=Mode.TRAIN) for batch in batches)
            return
        playing: deque[Future] = deque()
        try:
            for step, batch in enumerate(batches, self.rl_engine.global_steps):
                playing.append(self._start(batch, step, Mode.TRAIN, 0))
                if len(playing) > ahead:
                    yield self._finish(playing.popleft(), Mode.TRAIN)[0]
            while playing:
                yield self._finish(playing.popleft(), Mode.TRAIN)[0]
        finally:
            for future in playing:
                future.cancel()

    def _start(self, batch: Batch, step: int, mode: Mode, seed: int) -> Future:
        """Plays a batch in the background. The result is its episodes and its sampler."""
        sizes = {name: len(column) for name, column in batch.items()}
        if len(set(sizes.values())) != 1 or not all(sizes.values()):
            raise ValueError(f"A batch's columns have lengths {sizes}; expected one, above 0.")
        config = self.algo_config
        tasks = [
            {name: np.array([x]) for name, x in zip(batch, row, strict=True)}
            for row in zip(*batch.values(), strict=True)
            for _ in range(config.num_generations)
        ]
        sampler = BatchedSampler(self.rl_engine, config, self.chat_parser, mode, self._sampling)

        def create_pair(index: int) -> tuple[Any, Any]:
            group_id, pair_index = divmod(step * len(tasks) + index, config.num_generations)
            return self._create_agent_env_pair(copy.deepcopy(tasks[index]), group_id, pair_index)

        async def in_turn() -> tuple[list[Episode], BatchedSampler]:
            async with self._playing:
                # An environment that hangs keeps its thread, so each batch gets a pool of its own.
                threads = ThreadPoolExecutor(config.max_concurrency + len(tasks))
                self.loop.set_default_executor(threads)
                key = 0 if sampler.rollout.seed is None else sampler.rollout.seed
                key = key if isinstance(key, jax.Array) else jax.random.PRNGKey(key)
                key = functools.reduce(jax.random.fold_in, (step, mode == Mode.EVAL, seed), key)
                return await play(tasks, create_pair, sampler, key), sampler

        return asyncio.run_coroutine_threadsafe(in_turn(), self.loop)

    def _finish(self, playing: Future, mode: Mode) -> tuple[Rollouts, Rows]:
        try:
            episodes, sampler = playing.result()
        finally:
            playing.cancel()
        return self._process_results(episodes, sampler, mode)

    def _between_samples(self, function: Callable, *arguments: Any, **options: Any) -> Any:
        """Runs a function while no call to the sampler is under way."""
        if not self.algo_config.off_policy_steps:
            return function(*arguments, **options)
        return self._sampling.submit(function, *arguments, **options).result()

    def _on_devices(self, function: Callable, *arguments: Any) -> Any:
        """Runs the models. If they share devices with the sampler, the two take turns."""
        if any(self.rl_engine.is_colocated(x, Role.ROLLOUT) for x in self._trainers.roles):
            return self._between_samples(function, *arguments)
        return function(*arguments)

    def _process_results(
        self, episodes: list[Episode], sampler: BatchedSampler, mode: Mode
    ) -> tuple[Rollouts, Rows]:
        """The rollouts, and their rows with the critic's `values`."""
        metrics = _rewards.score(episodes, self.reward_manager, mode) | _rewards.counts(episodes)
        rows = to_rows(episodes, sampler, self._trainers.mini_batch or 1)
        example = TrainExample(
            prompt_ids=rows["prompt_ids"],
            prompt_mask=rows["prompt_mask"],
            completion_ids=rows["labels"][:, :-1],
            completion_mask=rows["action_mask"][:, :-1],
            completion_attention_mask=rows["segment_ids"][:, 1:] > 0,
            batch_share=((rows["episode_index"][:, 0] >= 0) / len(episodes)).astype(np.float32),
            outcome=rows["outcome"][:, 0],
        )
        values, old, *reference = self._on_devices(self._trainers.forward, example, sampler.mode)
        estimates = self._estimate(rows, values, old, *reference, is_warmup=self._is_warmup)
        fields, summary = jax.device_get(estimates)
        example = example.replace(**fields, ref_per_token_logps=next(iter(reference), None))
        metrics |= {f"tbgae/{name}": (float(x), np.mean) for name, x in summary.items()}

        used = [row for row, episode in enumerate(episodes) if episode.used]
        for metric_fn in self.metric_fns if used else ():
            metrics |= metric_fn(
                **_rewards.columns([episodes[row] for row in used]),
                rewards=np.array([episodes[row].reward for row in used]),
                advantages=example.advantages[used],
            )
        return Rollouts(episodes, example, metrics), rows | {"values": values}

    @property
    def _is_warmup(self) -> bool:
        return self.rl_engine.global_steps < self.algo_config.critic_warmup_steps

    def _update(self, example: TrainExample, skip_jit: bool) -> None:
        engine, config = self.rl_engine, self.algo_config
        updates = list(self._trainers.mini_batches(example)) * config.num_iterations
        if not config.off_policy_steps:  # No sampler waits for a turn between them.
            updates = [list(itertools.chain(*updates))]
        with self._checkpoints.paused():
            for parts in updates if config.warmup_advantages or not self._is_warmup else ():
                self._on_devices(engine.update_actor, parts, None, skip_jit)
            for parts in updates * config.critic_updates:
                self._on_devices(self._update_critic, parts, skip_jit)

    def _update_critic(self, parts: list[TrainExample], skip_jit: bool) -> None:
        self.rl_engine.release_rollout_for_training()  # As `update_actor` does.
        self.rl_engine.update_critic(parts, None, skip_jit)

    def _end_step(self) -> None:
        engine = self.rl_engine
        engine.buffer_metrics(engine.perf_v2.export())
        engine.global_steps += 1
        engine.buffer_metrics({})  # Tunix logs a step's metrics once it hears of the next step.
        self._on_devices(self._checkpoints.save)
        if self.should_sync_weights:
            self._between_samples(engine.sync_weights, increment_global_steps=False)
