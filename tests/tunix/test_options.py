"""Options that are refused by name, and the private names of Tunix that the learner leans on."""

import contextlib
import dataclasses
import inspect
import re

import pytest

from tests.helpers.support import ROOT
from tests.helpers.tunix_setup import make_config, make_engine, make_learner, tunix_models

pytestmark = pytest.mark.filterwarnings("ignore")

CONFIG = {
    "num_generations": 0,
    "off_policy_steps": -1,
    "gae_lambda_between": 0.5,
    "ratio_mask": (1.5, 6.0),
    "sub_batch_checkpointing": True,
    "advantage_estimator": "rloo",
    "policy_loss_fn": "grpo",
    "reward_mode": "reward_fn",
    "kl_clamp_value": 5.0,
    "sampler_rs": "token",
    "seq_logprob_error_threshold": 2.0,
    "score_centering": True,
    "filter_statuses": {"TIMEOUT"},
    "clock": "token",
    "truncation": "drop",
    "gamma": 1.5,
    "gae_lambda": float("nan"),
    "epsilon_c": 1.0,
    "max_turn_length": 0,
    "warmup_advantages": "grpo",
}
ENGINE = [
    ("models", "critic", None),
    ("models", "reference", None),
    ("cluster", "offload_to_cpu", True),
    ("training", "max_seq_tokens_per_device", 32),
    ("rollout", "return_routed_experts", True),
    ("rollout", "return_logprobs", False),
    ("rollout", "beam_size", 2),
    ("rollout", "top_p", None),
    ("rollout", "episode_timeout", 5.0),
    ("rollout", "eos_tokens", [0, 1]),
    ("rollout", "kv_cache_size", 40),
]
PRIVATE = {
    "_create_agent_env_pair": ["self", "single_example", "group_id", "pair_index"],
    "_get_mesh_and_logical_axis_rules_cm": ["self", "role"],
}


@pytest.mark.parametrize("name", CONFIG)
def test_config(name):
    with pytest.raises(ValueError, match=name):
        make_config(**{name: CONFIG[name]})


@pytest.mark.parametrize(("group", "name", "value"), ENGINE)
def test_engine(group, name, value):
    engine = make_engine(**{group: {name: value}})
    with pytest.raises(ValueError, match=name):
        make_learner(engine, beta=0.1)


def test_what_is_missing_or_would_be_ignored():
    for options in ({"sampler_is": "token"}, {"off_policy_steps": 1}, {"ratio_mask": (0.7, 6)}):
        with pytest.raises(ValueError, match="use_rollout_logps"):
            make_config(**options, use_rollout_logps=False)
    with pytest.raises(ValueError, match="replaces epsilon"):
        make_config(ratio_mask=(0.7, 6), epsilon=0.1)
    with pytest.raises(ValueError, match="turn_ppo"):
        make_config(turn_ppo=True, clock="all_token")
    engine = make_engine(models={"reward": tunix_models.tiny(("a",), seed=0)[0]})
    with pytest.raises(ValueError, match="chat_parser"):
        make_learner(engine, {"chat_parser": None})
    with pytest.raises(ValueError, match="reward"):
        make_learner(engine)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({}, None),
        ({"top_p": 0.9, "temperature": 1.0, "rollout_vllm_logprobs_mode": "raw_logprobs"}, None),
        ({"top_p": 0.9}, "logprobs_mode"),
        ({"top_k": 20}, "logprobs_mode"),
        ({"rollout_vllm_logprobs_mode": "raw_logprobs"}, "logprobs_mode"),
        ({"rollout_vllm_kwargs": {}}, "generation_config"),
        ({"rollout_vllm_sampling_kwargs": {"seed": 1}}, "sampling_kwargs"),
        ({"kv_cache_size": 39}, "kv_cache_size"),
    ],
)
def test_the_settings_of_vllm(changes, error):
    """vLLM does not run on this CPU, so only the checks are tried."""
    rollout = {"rollout_vllm_kwargs": {"generation_config": "vllm"}} | changes
    engine = make_engine(rollout=rollout | {"rollout_vllm_server_mode": True})
    engine.cluster_config = dataclasses.replace(engine.cluster_config, rollout_engine="vllm")
    with pytest.raises(ValueError, match=error) if error else contextlib.nullcontext():
        assert make_learner(engine).rl_engine is engine


def test_the_private_names_of_tunix_have_not_moved():
    from tunix.rl.agentic.agentic_rl_learner import AgenticRLLearner
    from tunix.rl.rl_cluster import RLEngine

    fix = "Update tbgae_jax/tunix/_learner.py, and the range of the tunix extra."
    private = {name: x for owner in (AgenticRLLearner, RLEngine) for name, x in vars(owner).items()}
    for name, parameters in PRIVATE.items():
        assert name in private, f"Tunix no longer has {name}. {fix}"
        found = list(inspect.signature(private[name]).parameters)
        assert found == parameters, f"Tunix's {name} now takes {found}. {fix}"
    assert AgenticRLLearner.__abstractmethods__ == {"_process_results"}, fix
    source = "".join(path.read_text() for path in (ROOT / "tbgae_jax" / "tunix").glob("*.py"))
    assert set(re.findall(r"\.(_[a-z]\w+)", source)) & set(private) == {
        *PRIVATE,
        "_process_results",
    }
