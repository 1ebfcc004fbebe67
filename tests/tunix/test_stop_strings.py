"""A turn that is split between calls, on a model of vLLM, which does not run on a CPU."""

import dataclasses
import types

import pytest

from tests.helpers import tunix_setup as setup

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("first_call_length", [1, 2, 3, 4])
def test_a_stop_string_ends_the_turn_wherever_the_calls_split_it(monkeypatch, first_call_length):
    from tbgae_jax.tunix import _sampler

    engine = setup.make_engine(rollout={"rollout_vllm_sampling_kwargs": {"stop": "b c"}})
    engine.cluster_config = dataclasses.replace(engine.cluster_config, rollout_engine="vllm")
    script = engine.tokenizer.encode("a b c a a a a a a a a a")

    def generate(prompt_token_ids, max_generation_steps, **_):
        """As vLLM does, it looks for the string in this call's output alone."""
        outputs = [[] for _ in prompt_token_ids]
        for prompt, tokens in zip(prompt_token_ids, outputs, strict=True):
            while len(tokens) < max_generation_steps and "b c" not in engine.tokenizer.decode(
                tokens
            ):
                tokens.append(script[len(prompt) + len(tokens)])
        return types.SimpleNamespace(tokens=outputs, logprobs=[[-1.0] * len(x) for x in outputs])

    monkeypatch.setattr(engine, "generate", generate)
    monkeypatch.setattr(_sampler, "is_vanilla", lambda _: False)
    sampler = _sampler.BatchedSampler(
        engine, setup.make_config(), None, setup.rl_cluster.Mode.TRAIN, None
    )
    turn, other = (_sampler._Request((0, 0), [], x, None, [], []) for x in (8, first_call_length))
    requests = [turn, other]
    while requests:
        flags = sampler._extend(requests, 2, None)
        requests = [x for x, continues in zip(requests, flags, strict=True) if continues]
    assert (turn.tokens, turn.log_probs) == (script[:3], [-1.0] * 3)
