"""Advantages and value targets for multi-turn agent rollouts, under three clocks."""

from tbgae_jax._src.analysis.bias import bias_variance
from tbgae_jax._src.analysis.credit import terminal_weights
from tbgae_jax._src.analysis.gradient import GradientError, gradient_error
from tbgae_jax._src.analysis.matching import matching_lambda
from tbgae_jax._src.analysis.recommend import recommend_settings
from tbgae_jax._src.analysis.recommendation import Recommendation
from tbgae_jax._src.analysis.scores import sample_scores
from tbgae_jax._src.analysis.summary import summarize
from tbgae_jax._src.data.collate import collate
from tbgae_jax._src.data.requests import request_spans
from tbgae_jax._src.data.rollouts import collate_rollouts
from tbgae_jax._src.data.shard import shard_batch
from tbgae_jax._src.data.zigzag import from_zigzag, to_zigzag
from tbgae_jax._src.estimators.clocks import CLOCKS, Clock
from tbgae_jax._src.estimators.gae import gae
from tbgae_jax._src.estimators.pmapped import pmap_gae
from tbgae_jax._src.estimators.recursion import Estimate
from tbgae_jax._src.estimators.settings import LengthAdaptive
from tbgae_jax._src.estimators.shorthands import chained_gae, gae_on_shard, sharded_gae
from tbgae_jax._src.estimators.steps import step_gae
from tbgae_jax._src.estimators.sweep import sweep
from tbgae_jax._src.layout.layout import Layout
from tbgae_jax._src.logs.chat import chat_spans
from tbgae_jax._src.logs.chat_log import read_chat_log
from tbgae_jax._src.training.critic import critic_mask, shift_values
from tbgae_jax._src.training.groups import group_advantages
from tbgae_jax._src.training.importance import importance_weights
from tbgae_jax._src.training.losses import policy_loss, value_loss
from tbgae_jax._src.training.means import loss_weights
from tbgae_jax._src.training.pool import pool
from tbgae_jax._src.training.rewards import kl_rewards, move_rewards
from tbgae_jax._src.training.turns import find_turn_ends, turn_ends_from_ids, turn_index
from tbgae_jax._src.training.whiten import whiten
from tbgae_jax._src.training.windows import split_episodes

__version__ = "0.4.0"

__all__ = [
    "CLOCKS",
    "Clock",
    "Estimate",
    "GradientError",
    "Layout",
    "LengthAdaptive",
    "Recommendation",
    "bias_variance",
    "chained_gae",
    "chat_spans",
    "collate",
    "collate_rollouts",
    "critic_mask",
    "find_turn_ends",
    "from_zigzag",
    "gae",
    "gae_on_shard",
    "gradient_error",
    "group_advantages",
    "importance_weights",
    "kl_rewards",
    "loss_weights",
    "matching_lambda",
    "move_rewards",
    "pmap_gae",
    "policy_loss",
    "pool",
    "read_chat_log",
    "recommend_settings",
    "request_spans",
    "sample_scores",
    "shard_batch",
    "sharded_gae",
    "shift_values",
    "split_episodes",
    "step_gae",
    "summarize",
    "sweep",
    "terminal_weights",
    "to_zigzag",
    "turn_ends_from_ids",
    "turn_index",
    "value_loss",
    "whiten",
]
