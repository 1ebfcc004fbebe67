"""Plays a batch of episodes on Tunix's trajectory engine, and survives crashed environments."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
from tunix.rl.agentic.agents.agent_types import Trajectory, TrajectoryStatus

from tbgae_jax.tunix._imports import TrajectoryCollectEngine
from tbgae_jax.tunix._sampler import BatchedSampler, PromptTooLong

_logger = logging.getLogger("tbgae_jax.tunix")


@dataclasses.dataclass
class Episode:
    """One prompt's rollout.

    Attributes:
        task: Its row of the dataset.
        trajectory: Tunix's record, with `status`, `steps` and their rewards.
        messages: The conversation.
        reward: The sum of the environment's rewards and of `reward_fns`.
        used: False if it stays out of the loss.
        prompt_too_long: It was not played, because of `max_prompt_length`.
    """

    task: dict[str, Any]
    trajectory: Trajectory
    messages: list[dict[str, Any]]
    reward: float = 0.0
    used: bool = False
    prompt_too_long: bool = False


class _EnvironmentCrash(Exception):
    pass


def _guard(function: Callable) -> Callable:
    def guarded(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (Exception, asyncio.CancelledError) as error:
            raise _EnvironmentCrash from error

    return guarded


class _GuardedEnvironment:
    """Marks an environment's errors, so that those of the sampler or agent still stop the run."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._env, name)
        return _guard(value) if callable(value) else value


async def play(
    tasks: Sequence[dict[str, Any]],
    create_pair: Callable[[int], tuple[Any, Any]],
    sampler: BatchedSampler,
    key: jax.Array,
) -> list[Episode]:
    """One episode per task, in order. `create_pair(i)` gives task i's agent and environment."""
    config, engine = sampler.config, sampler.engine
    slots = asyncio.Semaphore(config.max_concurrency)

    async def play_one(index: int) -> Episode:
        try:
            async with slots:
                agent, env = await asyncio.to_thread(_guard(create_pair), index)
                trajectory = await TrajectoryCollectEngine(
                    agent,
                    _GuardedEnvironment(env),
                    model_call=sampler,
                    tokenizer=engine.tokenizer,
                    chat_parser=sampler.chat_parser,
                    timeout=config.episode_timeout,
                    max_response_length=config.max_response_length,
                    overlong_filter=config.overlong_filter,
                    filter_statuses=config.filter_statuses,
                    policy_version=engine.global_steps,
                    perf_v2=engine.perf_v2,
                ).collect(mode="Trajectory")
        except _EnvironmentCrash, TimeoutError:  # The latter: its reset or its grader hung.
            _logger.exception("An environment crashed. Its episode stays out of the loss.")
            return Episode(tasks[index], Trajectory(status=TrajectoryStatus.FAILED), [])
        except PromptTooLong as error:
            _logger.warning("%s Its episode is left out.", error)
            trajectory = Trajectory(status=TrajectoryStatus.MAX_CONTEXT_LIMIT_REACHED)
            return Episode(tasks[index], trajectory, [], prompt_too_long=True)
        used = bool(trajectory.steps) and not trajectory.masked_out
        return Episode(tasks[index], trajectory, agent.chat_completions, used=used)

    episodes = [asyncio.create_task(play_one(index)) for index in range(len(tasks))]
    try:
        await sampler.serve(episodes, key)
    finally:  # After an error, this closes the other environments.
        for episode in episodes:
            episode.cancel()
        await asyncio.gather(*episodes, return_exceptions=True)
    return [episode.result() for episode in episodes]
