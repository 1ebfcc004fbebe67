"""The actor's and the critic's outputs on a micro-batch."""

import functools
from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from tunix.sft.utils import is_lora_enabled

import tbgae_jax as tb
from tbgae_jax.tunix._imports import common

_NO_TOKEN = -1  # Tunix hides every token that equals `pad_id`, which is often the stop token too.


@flax.struct.dataclass(frozen=True)
class TrainExample(common.TrainExample):
    """Tunix's example, where `completion_mask` is 1 on generated tokens, and what PPO adds.

    Attributes:
        completion_attention_mask: 1 on every response token, observations included.
        rewards: Each turn's reward on its last token, less the KL penalty on every token.
        outcome: Per row, what `reward_fns` added.
        returns: The value targets.
        old_values: The pre-token values before this step's updates.
        critic_mask: Where the critic has targets.
        policy_weights: Loss weights that sum over the whole batch.
        value_weights: The same for the critic.
        batch_share: Each row's share of the batch, by which Tunix divides a mini-batch's loss.
        source: In packed rows, where each token came from.
    """

    completion_mask: Any = None
    advantages: Any = None
    ref_per_token_logps: Any = None
    old_per_token_logps: Any = None
    completion_attention_mask: Any = None
    rewards: Any = None
    outcome: Any = None
    returns: Any = None
    old_values: Any = None
    critic_mask: Any = None
    policy_weights: Any = None
    value_weights: Any = None
    batch_share: Any = None
    source: Any = None


def log_probs(
    model: nnx.Module,
    example: TrainExample,
    *,
    temperature: float,
    chunk_size: int,
    entropy: bool = False,
) -> Any:
    """The log-probability of each response token, and if asked, the entropy before it."""
    rows = {"token_mask": jnp.hstack([example.prompt_mask, example.completion_attention_mask])}
    if example.segment_ids is not None:
        model, rows = _Packed(model), _segments(example)
    return common.compute_per_token_logps(
        *nnx.split(model),
        example.prompt_ids,
        example.completion_ids,
        pad_id=_NO_TOKEN,
        eos_id=_NO_TOKEN,
        stop_gradient=False,
        return_entropy=entropy,
        temperature=temperature,
        chunk_size=chunk_size,
        **rows,
    )


def sample_scores(model: nnx.Module, example: TrainExample, key: Array, **options: Any) -> Array:
    """`tb.sample_scores` in the parameters that Tunix trains. `options` are static."""
    trained = nnx.LoRAParam if is_lora_enabled(model) else nnx.Param
    return _sample_scores(*nnx.split(model, trained, ...), example, key, **options)


@functools.partial(jax.jit, static_argnames=("direction_count", "temperature", "chunk_size"))
def _sample_scores(
    graph: Any,
    params: Any,
    rest: Any,
    example: TrainExample,
    key: Array,
    *,
    direction_count: int,
    **options: Any,
) -> Array:
    def compute_log_probs(params: Any) -> Array:
        return log_probs(nnx.merge(graph, params, rest), example, **options)

    return tb.sample_scores(compute_log_probs, params, key, direction_count=direction_count)


def values(model: nnx.Module, example: TrainExample) -> Array:
    """The value before each response token, and after the last position."""
    prompt, response, rows = example.prompt_ids, example.completion_ids, {}
    if example.segment_ids is not None:
        model, rows = _Packed(model), _segments(example)
    else:
        prompt = jnp.where(example.prompt_mask, prompt, _NO_TOKEN)
        response = jnp.where(example.completion_attention_mask, response, _NO_TOKEN)
    scores = common.compute_score(
        model, prompt, response, _NO_TOKEN, _NO_TOKEN, stop_gradient=False, **rows
    )
    return jnp.pad(scores, ((0, 0), (1, 0)))[:, prompt.shape[1] :].astype(jnp.float32)


def _segments(example: TrainExample) -> dict[str, Any]:
    return {"segment_ids": example.segment_ids, "segment_positions": example.segment_positions}


class _Packed(nnx.Module):
    """Tunix gives packed rows no attention mask, and most of its models then see the whole row."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(
        self, tokens: Array, *, segment_ids: Array, skip_lm_head: bool = False, **rest: Any
    ) -> Any:
        causal = jnp.tri(tokens.shape[1], dtype=bool)[None]
        rest["attention_mask"] = causal & (segment_ids[:, :, None] == segment_ids[:, None, :])
        if common.model_call_contains(self.model, "segment_ids"):
            rest["segment_ids"] = segment_ids
        return self.model(tokens, **rest, **({"skip_lm_head": True} if skip_lm_head else {}))

    def compute_final_logits(self, hidden: Array) -> Array:
        return self.model.compute_final_logits(hidden)
