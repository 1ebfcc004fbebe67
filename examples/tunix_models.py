"""The models of `tunix_agent.py`, tiny and pretrained."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import transformers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl.agentic.parser.chat_template_parser.parser import QwenChatTemplateParser


@dataclasses.dataclass
class WordTokenizer:
    """One token for each of `words` and for the two chat markers. It skips all other text."""

    words: tuple[str, ...]
    bos_token = "<|im_start|>"
    eos_token = "<|im_end|>"

    @property
    def vocabulary(self) -> tuple[str, ...]:
        return (self.eos_token, self.bos_token, *self.words)

    def encode(self, text: str, **_: Any) -> list[int]:
        found = re.findall(r"<\|\w+\|>|\w+", text)
        return [self.vocabulary.index(word) for word in found if word in self.vocabulary]

    def decode(self, ids: list[int]) -> str:
        return "".join(f"{self.vocabulary[i]} " for i in ids)

    def eos_id(self) -> int:
        return 0

    def bos_id(self) -> int:
        return 1

    pad_id = eos_id


def tiny(words: tuple[str, ...], seed: int) -> tuple[llama.Llama3, WordTokenizer]:
    """A one-layer transformer with random weights."""
    tokenizer = WordTokenizer(words)
    config = llama.ModelConfig(
        num_layers=1,
        vocab_size=len(tokenizer.vocabulary),
        embed_dim=64,
        hidden_dim=16,
        num_heads=4,
        head_dim=16,
        num_kv_heads=4,
        rope_theta=1_000_000,
        norm_eps=1e-5,
    )
    model = llama.Llama3(config, rngs=nnx.Rngs(seed))
    # Tunix draws weights of size 0.01, with which attention starts to learn too slowly.
    attention = model.layers[0].attn
    for weight in (attention.v_proj.w, attention.o_proj.w):
        weight[...] *= 12
    model.embedder.input_embedding[...] *= 20
    return model, tokenizer


def pretrained(name: str, mesh: jax.sharding.Mesh) -> tuple[llama.Llama3, Any]:
    """A Llama-style model with a ChatML template, such as SmolLM2, from a folder or the hub."""
    folder = name
    if not Path(name).is_dir():
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "*.jinja", "*.safetensors"]
        )
    source = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if source.model_type != "llama" or source.rope_parameters["rope_type"] != "default":
        raise SystemExit(f"{name} is not a Llama-style model with plain rotary positions.")
    chat = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
    wanted = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    if QwenChatTemplateParser(tokenizer).parse(chat, True, is_first_msg=True) != wanted:
        raise SystemExit(f"The chat template of {name} is not ChatML, which this example parses.")
    config = llama.ModelConfig(
        num_layers=source.num_hidden_layers,
        vocab_size=source.vocab_size,
        embed_dim=source.hidden_size,
        hidden_dim=source.intermediate_size,
        num_heads=source.num_attention_heads,
        head_dim=source.head_dim,
        num_kv_heads=source.num_key_value_heads,
        rope_theta=source.rope_parameters["rope_theta"],
        norm_eps=source.rms_norm_eps,
        weight_tying=source.tie_word_embeddings,
    )
    # Tunix's Llama never reads `config.rope_theta`, and would use 1,000,000.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=config.rope_theta)
    return create_model_from_safe_tensors(folder, config, mesh, jnp.float32), tokenizer
