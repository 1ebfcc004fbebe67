"""Packs episodes into rows for the models, and puts the outputs back."""

import dataclasses

import numpy as np

import tbgae_jax as tb
from tbgae_jax.tunix._models import TrainExample


def pack(example: TrainExample, length: int, row_multiple: int) -> TrainExample:
    """Rows of whole episodes, with the prompts among the completion's tokens, as Tunix has them.

    `source` is the flat index of each token in `[B, prompt + response]`, or −1 on padding.
    """
    real = np.hstack([example.prompt_mask, example.completion_attention_mask])
    places = np.arange(real.size, dtype=np.int32).reshape(real.shape)
    episodes = [[("prompt", {"source": x[used]})] for x, used in zip(places, real, strict=True)]
    rows = tb.collate(episodes, pack=True, length=length, fill={"source": -1})
    used = rows["segment_ids"].any(1)
    padding = (0, -used.sum() % row_multiple), (0, 0)
    source = np.pad(rows["source"][used], padding, constant_values=-1)

    def packed(response: np.ndarray, prompt: np.ndarray | None = None) -> np.ndarray:
        prompt = np.zeros_like(example.prompt_ids, response.dtype) if prompt is None else prompt
        return np.append(np.hstack([prompt, response]), np.zeros(1, response.dtype))[source]

    arrays = {x.name: getattr(example, x.name) for x in dataclasses.fields(example)}
    fields = {
        name: packed(x) for name, x in arrays.items() if np.ndim(x) == 2 and "prompt" not in name
    }
    fields |= {
        "prompt_ids": np.zeros((len(source), 0), np.int32),
        "prompt_mask": np.zeros((len(source), 0), bool),
        "completion_ids": packed(example.completion_ids, example.prompt_ids),
        "segment_ids": np.pad(rows["segment_ids"][used], padding),
        "segment_positions": np.pad(rows["positions"][used], padding),
        "batch_share": np.full(len(source), example.batch_share.sum() / len(source), np.float32),
    }
    return example.replace(**fields, source=source, outcome=None)


def unpack(outputs: np.ndarray, source: np.ndarray, example: TrainExample) -> np.ndarray:
    """What a model gives for `example`, from what it gave for the packed rows.

    A critic gives one entry more than there are tokens, so each value after a token is kept.
    """
    rows, prompt = example.prompt_ids.shape
    *leading, _, length = outputs.shape
    whole = np.zeros((*leading, rows * (prompt + example.completion_ids.shape[1])), outputs.dtype)
    extra = length - source.shape[1]
    whole[..., source[source >= 0]] = outputs[..., extra:][..., source >= 0]
    return whole.reshape(*leading, rows, -1)[..., prompt - extra :]
