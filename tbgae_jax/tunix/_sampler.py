"""Samples the turns of many episodes in one call to Tunix's sampler.

Tunix's agentic learner calls the sampler once per turn of each episode. The vanilla sampler then
compiles for each new length, draws the same random numbers in each call, and drops the stop token,
so that a policy cannot learn when to stop. This file makes up for all three.
"""

import asyncio
import bisect
import math
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import numpy as np
from tunix.rl.agentic.utils import convert_messages_to_string
from tunix.rl.rl_cluster import Mode, RLEngine
from tunix.rl.rollout.base_rollout import RolloutOutput

from tbgae_jax.tunix._config import AgenticPPOConfig
from tbgae_jax.tunix._engines import get_stop_strings, is_vanilla, seeded, stop_tokens

_POLL_SECONDS = 0.002
_BATCH_TIMEOUT_SECONDS = 1.0  # How long waiting turns are held back for a slow environment.


class _Request(NamedTuple):
    """A turn. An unknown log-probability is NaN."""

    episode: tuple[int, int]
    prompt: np.ndarray
    budget: int
    reply: asyncio.Future
    tokens: list[int]
    log_probs: list[float]


class PromptTooLong(Exception):
    """An episode's first prompt is over `max_prompt_length`."""


class BatchedSampler:
    """The `model_call` of one batch of episodes. `serve` must run beside them."""

    def __init__(
        self,
        engine: RLEngine,
        config: AgenticPPOConfig,
        chat_parser: Any,
        mode: Mode,
        thread: Executor,
    ) -> None:
        self.engine, self.config, self.chat_parser = engine, config, chat_parser
        rollouts = engine.cluster_config.rollout_config
        self.mode = mode if isinstance(rollouts, dict) and mode in rollouts else Mode.TRAIN
        self.rollout = engine.get_rollout_config(self.mode)
        self.thread, self.stops = thread, stop_tokens(engine, self.rollout)
        self.stop_strings = get_stop_strings(engine, self.rollout)
        self.waiting: list[_Request] = []

    async def __call__(
        self,
        messages: list[dict[str, Any]],
        env: Any,
        *,
        max_generation_steps: int,
        prompt_token_ids: np.ndarray | None = None,
    ) -> RolloutOutput:
        prompt = self._encode(messages) if prompt_token_ids is None else prompt_token_ids
        budget = min(max_generation_steps, self.config.turn_length)
        reply = asyncio.get_running_loop().create_future()
        episode = env.extra_kwargs["group_id"], env.extra_kwargs.get("pair_index", 0)
        self.waiting.append(_Request(episode, prompt, budget, reply, [], []))
        return await reply

    async def serve(self, episodes: Collection[asyncio.Task], key: jax.Array) -> None:
        """Answers requests until every episode is over. It raises what an episode raises."""
        rows = self.engine.cluster_config.training_config.rollout_micro_batch_size
        rows = rows or min(len(episodes), self.config.max_concurrency)
        idle_since = time.monotonic()
        while episodes:
            over, episodes = await asyncio.wait(episodes, timeout=_POLL_SECONDS)
            for episode in over:
                episode.result()
            all_waiting = len(self.waiting) >= min(len(episodes), self.config.max_concurrency)
            if all_waiting or time.monotonic() - idle_since > _BATCH_TIMEOUT_SECONDS:
                requests, self.waiting = sorted(self.waiting, key=lambda x: x.episode), []
                for start in range(0, len(requests), rows):
                    key, subkey = jax.random.split(key)
                    await self._answer(requests[start : start + rows], rows, subkey)
                idle_since = time.monotonic()

    def has_stopped(self, tokens: Sequence[int]) -> bool:
        """Whether a turn ends with a stop token, or holds a stop string."""
        return not len(tokens) or tokens[-1] in self.stops or self._has_stop_string(tokens)

    def _has_stop_string(self, tokens: Sequence[int]) -> bool:
        text = self.engine.tokenizer.decode(list(map(int, tokens))) if self.stop_strings else ""
        return any(x in text for x in self.stop_strings)

    def _trim_after_stop_string(self, request: _Request) -> None:
        """vLLM reads only one call's output, so it misses a string that began in an earlier one."""
        tokens = request.tokens
        if self._has_stop_string(tokens):
            lengths = range(len(tokens))
            end = bisect.bisect_left(lengths, True, key=lambda n: self._has_stop_string(tokens[:n]))
            del tokens[end:], request.log_probs[end:]

    def _encode(self, messages: list[dict[str, Any]]) -> np.ndarray:
        """The first prompt as ids. Given text, the sampler hides any token that is the pad id."""
        messages = [convert_messages_to_string(message) for message in messages]
        text = self.chat_parser.parse(messages, add_generation_prompt=True, is_first_msg=True)
        tokenizer = self.engine.tokenizer
        start = [tokenizer.bos_id()] if tokenizer.bos_id() else []
        prompt = np.array(tokenizer.dedup_bos_ids(start + tokenizer.encode(text)), np.int32)
        if len(prompt) > self.rollout.max_prompt_length:
            raise PromptTooLong(
                f"A prompt has {len(prompt)} tokens, and max_prompt_length is "
                f"{self.rollout.max_prompt_length}. Raise it, or shorten the prompt."
            )
        return prompt

    async def _answer(self, requests: list[_Request], rows: int, key: jax.Array) -> None:
        loop = asyncio.get_running_loop()
        while requests:
            own, key = key, jax.random.fold_in(key, 1)  # The sampler donates its key.
            going_on = await loop.run_in_executor(self.thread, self._extend, requests, rows, own)
            for request, goes_on in zip(requests, going_on, strict=True):
                if not goes_on and not request.reply.cancelled():  # Or its episode timed out.
                    request.reply.set_result(self._turn(request))
            requests = [x for x in requests if not x.reply.done()]

    def _extend(self, requests: list[_Request], rows: int, key: jax.Array) -> list[bool]:
        """Adds sampled tokens to each request, and says which turns go on.

        A call has one budget for all its rows. Engines refuse one that a row has no room for, so
        it is the smallest, and the turns that it cuts go on in the next call.
        """
        prompts = [np.append(x.prompt, x.tokens).astype(np.int32) for x in requests]
        steps = min(x.budget - len(x.tokens) for x in requests)
        if vanilla := is_vanilla(self.engine):
            prompts += prompts[:1] * (rows - len(prompts))
            steps = self.config.turn_length
        with seeded(self.engine, self.rollout, key):
            output = self.engine.generate(
                prompt_token_ids=prompts, mode=self.mode, max_generation_steps=steps
            )
        going_on = []
        for row, x in enumerate(requests):
            # Under the vanilla sampler, a turn that is shorter than its budget met the stop token.
            tokens = [*map(int, output.tokens[row]), *self.stops * vanilla][: x.budget]
            known = list(output.logprobs[row]) if output.logprobs else []
            x.tokens.extend(tokens)
            x.log_probs.extend((known + [math.nan] * len(tokens))[: len(tokens)])
            self._trim_after_stop_string(x)
            is_truncated = len(tokens) == steps and not self.has_stopped(x.tokens)
            going_on.append(is_truncated and len(x.tokens) < x.budget)
        return going_on

    def _turn(self, request: _Request) -> RolloutOutput:
        """Its text has no stop token."""
        words = request.tokens
        words = words[:-1] if words and words[-1] in self.stops else words
        return RolloutOutput(
            text=[self.engine.tokenizer.decode(words)],
            logits=None,
            tokens=[np.array(request.tokens, np.int32)],
            logprobs=[np.array(request.log_probs, np.float32)],
            left_padded_prompt_tokens=request.prompt[None],
            prompt_lengths=np.array([len(request.prompt)]),
        )
