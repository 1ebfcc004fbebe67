"""Is a critic worth it? Runs the quick task of tunix_agent.py with Tunix's GRPO and each clock.

    python examples/tunix_baseline.py

It also runs the turn clock after a critic warm-up, in which the actor is idle or trains on group
advantages. It prints the success in training against the episodes played: the mean over seeds, and
their range.
"""

import argparse
import logging
import threading
from concurrent.futures import Future
from typing import Any

import box_task
import jax
import numpy as np
import tunix_models
from tunix.rl.agentic.agentic_grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.agentic.parser.chat_template_parser.parser import QwenChatTemplateParser
from tunix.rl.rl_cluster import Mode
from tunix.rl.rollout.base_rollout import RolloutOutput
from tunix_agent import QUICK, build_engine, build_learner

import tbgae_jax as tb

GROUP, COLUMNS = 8, 5
WARMUP = {"num_generations": GROUP, "critic_warmup_steps": 20}
WARMUPS = {"idle_warmup": WARMUP, "group_warmup": WARMUP | {"warmup_advantages": "grpo"}}


class Baseline(GRPOLearner):
    """Tunix's learner, with the help that ours gives the vanilla sampler.

    Without a fresh seed for each call, a group's episodes would all be the same.
    """

    def __init__(self, *arguments: Any, seed: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.key, self.lock = jax.random.PRNGKey(seed), threading.Lock()
        self.waiting: list[tuple[np.ndarray, int, Future]] = []

    def _model_call(
        self, messages: Any, env: Any, max_generation_steps: int, prompt_token_ids: Any = None
    ) -> RolloutOutput:
        env.task["policy_version"] = self.policy_version
        if prompt_token_ids is None:
            text = self.chat_parser.parse(messages, add_generation_prompt=True, is_first_msg=True)
            prompt_token_ids = self.tokenizer.dedup_bos_ids(self.tokenizer.encode(text))
        budget = min(max_generation_steps, QUICK.turn_length)
        self.waiting.append((np.array(prompt_token_ids, np.int32), budget, reply := Future()))
        with self.lock:
            if not reply.done():
                self.answer([self.waiting.pop(0) for _ in range(len(self.waiting))])
        return reply.result()

    def answer(self, requests: list[tuple[np.ndarray, int, Future]]) -> None:
        engine, prompts = self.rl_engine, [prompt for prompt, _, _ in requests]
        self.key, engine.get_rollout_config(Mode.TRAIN).seed = jax.random.split(self.key)
        prompts += prompts[:1] * (QUICK.sampler_rows - len(prompts))
        output = engine.generate(prompt_token_ids=prompts, max_generation_steps=QUICK.turn_length)
        for row, (prompt, budget, reply) in enumerate(requests):
            tokens = [*output.tokens[row], self.tokenizer.eos_id()][:budget]
            turn = RolloutOutput(
                text=[self.tokenizer.decode(output.tokens[row][:budget])],
                logits=None,
                tokens=[np.array(tokens, np.int32)],
                logprobs=None,
                left_padded_prompt_tokens=prompt[None],
                prompt_lengths=np.array([len(prompt)]),
            )
            reply.set_result(turn)


def successes(method: str, seed: int, steps: int) -> list[bool]:
    """Whether each training episode succeeded."""
    found: list[bool] = []

    def record(rewards: np.ndarray, **_: Any) -> dict[str, Any]:
        found.extend(np.asarray(rewards) >= 1)
        return {}

    models = tunix_models.tiny(box_task.BOXES + box_task.CODES, seed)
    prompts = QUICK.batch_size // GROUP if method not in tb.CLOCKS else QUICK.batch_size
    if method == "GRPO":
        sizes = ("mini_batch_size", "train_micro_batch_size", "compute_logps_micro_batch_size")
        engine = build_engine(QUICK, *models, seed, critic=False, **dict.fromkeys(sizes, prompts))
        config = GRPOConfig(
            num_generations=GROUP,
            num_iterations=QUICK.iterations,
            beta=QUICK.beta,
            system_prompt=box_task.SYSTEM_PROMPT,
            max_response_length=QUICK.response_length,
            max_concurrency=QUICK.batch_size,
            use_rollout_logps=False,
        )
        task = {"env_class": box_task.BoxTask, "metric_fns": [record], "seed": seed}
        learner = Baseline(engine, config, chat_parser=QwenChatTemplateParser(models[1]), **task)
    else:
        engine, clock = build_engine(QUICK, *models, seed), "turn" if method in WARMUPS else method
        learner = build_learner(engine, QUICK, clock, record, **WARMUPS.get(method, {}))
    batches = np.random.default_rng(seed).choice(box_task.puzzles()[0], (steps, prompts))
    learner.train([{"puzzle": x, "prompts": x} for x in batches])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    methods = ["GRPO", *tb.CLOCKS, *WARMUPS]
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, nargs="+", default=[6, 7, 8])
    parser.add_argument("--steps", type=int, default=QUICK.steps)
    options = parser.parse_args()
    logging.getLogger("absl").setLevel(logging.ERROR)
    ends = np.arange(1, COLUMNS + 1) * options.steps * QUICK.batch_size // COLUMNS
    print("| Episodes played |", " | ".join(f"To {x:,}" for x in ends), "|")
    print("|---" * (COLUMNS + 1) + "|")
    for method in options.methods:
        runs = [successes(method, seed, options.steps) for seed in options.seeds]
        rates = 100 * np.array([list(map(np.mean, np.array_split(x, COLUMNS))) for x in runs])
        cells = (f"{x.mean():.0f}% ({x.min():.0f} to {x.max():.0f})" for x in rates.T)
        print(f"| {method} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
