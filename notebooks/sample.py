"""The notebooks' sample data, which needs no download."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

DATA = Path(__file__).parent / "data"


def sample_tokenizer() -> PreTrainedTokenizerFast:
    """Byte pairs learned from the sample, with a ChatML template that drops old reasoning."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    core.train([str(DATA / "sample_log.jsonl")], trainer)
    template = (DATA / "tool_calls.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=template
    )


def load_real_episodes() -> list[list[tuple[str, int]]]:
    """111 episodes from tau-bench and SWE-agent, as the role and length of each span."""
    episodes = json.loads((DATA.parents[1] / "tests/helpers/data/episodes.json").read_bytes())
    return [list(map(tuple, episode["spans"])) for episode in episodes]
