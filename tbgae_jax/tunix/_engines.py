"""What differs between Tunix's rollout engines: stop tokens and seeds."""

import contextlib
import itertools
from collections.abc import Iterator

import jax
from tunix.rl.rl_cluster import RLEngine
from tunix.rl.rollout.base_rollout import RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout


def is_vanilla(engine: RLEngine) -> bool:
    return isinstance(engine.rollout, VanillaRollout)


def stop_tokens(engine: RLEngine, rollout: RolloutConfig) -> list[int]:
    """Only the vanilla sampler goes on past the tokenizer's EOS when it is given others."""
    tokens = [*(rollout.eos_tokens or ()), engine.rollout.eos_id()]
    return tokens[:1] if is_vanilla(engine) else tokens


def get_stop_strings(engine: RLEngine, rollout: RolloutConfig) -> list[str]:
    """The strings that end a turn, which only vLLM takes."""
    is_vllm = engine.cluster_config.rollout_engine == "vllm"
    strings = rollout.rollout_vllm_sampling_kwargs.get("stop") if is_vllm else None
    return [strings] if isinstance(strings, str) else list(strings or ())


@contextlib.contextmanager
def seeded(engine: RLEngine, rollout: RolloutConfig, key: jax.Array) -> Iterator[None]:
    """Gives one call to the sampler its own random numbers."""
    seed, name = rollout.seed, engine.cluster_config.rollout_engine
    if name == "vllm":  # It would give every request this seed, and so the same numbers.
        rollout.seed = None
    elif name == "vanilla_v2":  # Its one stream would start over in a resumed run.
        sampler = engine.rollout._sampler
        sampler._request_counter = itertools.count()  # A request's number picks its device.
        runner = sampler._engine._model_runner
        runner._rng = jax.device_put(key, runner._rng.sharding)
    elif is_vanilla(engine):
        rollout.seed = key
    try:
        yield
    finally:
        rollout.seed = seed
