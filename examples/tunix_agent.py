"""Trains a language model on a multi-turn tool task, with PPO on Tunix. It needs the `tunix` extra.

    python examples/tunix_agent.py --quick
    python examples/tunix_agent.py --model HuggingFaceTB/SmolLM2-135M-Instruct

The last line is JSON, with the success on held-out puzzles before and after training.
"""

import argparse
import json
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import box_task
import jax
import numpy as np
import optax
import tunix_models
from flax import nnx
from matplotlib.figure import Figure
from tunix.rl import rl_cluster
from tunix.rl.agentic.parser.chat_template_parser.parser import QwenChatTemplateParser
from tunix.rl.rollout.base_rollout import RolloutConfig

import tbgae_jax as tb
from tbgae_jax import plot
from tbgae_jax.tunix import AgenticPPOConfig, AgenticPPOLearner, make_critic

MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))


class Recipe(NamedTuple):
    steps: int
    batch_size: int
    sampler_rows: int
    prompt_length: int
    response_length: int
    turn_length: int
    actor_rate: float
    critic_rate: float
    critic_layers: int
    iterations: int
    eval_episodes: int
    beta: float


QUICK = Recipe(
    steps=100,
    batch_size=96,
    sampler_rows=96,
    prompt_length=8,
    response_length=24,
    turn_length=2,
    actor_rate=2e-3,
    critic_rate=3e-3,
    critic_layers=1,
    iterations=2,
    eval_episodes=192,
    beta=0.05,
)
PRETRAINED = Recipe(
    steps=40,
    batch_size=8,
    sampler_rows=4,
    prompt_length=32,
    response_length=96,
    turn_length=6,
    actor_rate=2e-5,
    critic_rate=1e-4,
    critic_layers=4,
    iterations=1,
    eval_episodes=32,
    beta=0.0,
)


def build_engine(
    recipe: Recipe, actor: Any, tokenizer: Any, seed: int, *, critic: bool = True, **training: Any
) -> rl_cluster.RLEngine:
    def adam(rate: float) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))

    cluster = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, MESH),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=adam(recipe.actor_rate),
            critic_optimizer=adam(recipe.critic_rate),
            rollout_micro_batch_size=recipe.sampler_rows,
            eval_every_n_steps=1,
            **training,
        ),
        rollout_config=RolloutConfig(
            max_prompt_length=recipe.prompt_length,
            max_tokens_to_generate=recipe.response_length,
            kv_cache_size=recipe.prompt_length + recipe.response_length + recipe.turn_length,
            temperature=1.0,
            return_logprobs=True,
            seed=seed,
        ),
    )
    return rl_cluster.RLEngine(
        actor=actor,
        critic=make_critic(actor, layers=recipe.critic_layers) if critic else None,
        reference=nnx.clone(actor) if recipe.beta else None,
        tokenizer=tokenizer,
        cluster_config=cluster,
    )


def build_learner(
    engine: rl_cluster.RLEngine,
    recipe: Recipe,
    clock: tb.Clock,
    metric_fn: Callable,
    **options: Any,
) -> AgenticPPOLearner:
    config = AgenticPPOConfig(
        clock=clock,
        gamma=0.9,
        gae_lambda=0.8,
        system_prompt=box_task.SYSTEM_PROMPT,
        max_response_length=recipe.response_length,
        max_turn_length=recipe.turn_length,
        max_concurrency=recipe.batch_size,
        num_iterations=recipe.iterations,
        beta=recipe.beta,
        sampler_is="token",
        **{"critic_warmup_steps": 1} | options,
    )
    parser = QwenChatTemplateParser(engine.tokenizer)  # It writes ChatML.
    return AgenticPPOLearner(
        engine, config, chat_parser=parser, env_class=box_task.BoxTask, metric_fns=[metric_fn]
    )


def success_metric(rewards: np.ndarray, **_: Any) -> dict[str, Any]:
    """Only the right code brings an episode's reward to 1."""
    return {"task/success": (np.mean(rewards >= 1), np.mean)}


def evaluate(learner: AgenticPPOLearner, puzzles: list[str], size: int) -> tuple[float, Any]:
    """The success on `puzzles`, sampled as in training, and the last batch's rollouts."""
    batches = [
        learner.collect({"puzzle": puzzles[start : start + size]}, seed=start)
        for start in range(0, len(puzzles), size)
    ]
    rewards = np.array([episode.reward for batch in batches for episode in batch.episodes])
    return float(success_metric(rewards)["task/success"][0]), batches[-1]


def write_curve(path: Path, curve: list[float], before: float, after: float) -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.arange(len(curve)), curve, label="training batch")
    axes.plot([0, len(curve)], [before, after], "o", label="held out")
    axes.set(xlabel="step", ylabel="success", ylim=(-0.05, 1.05))
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    figure.savefig(path, dpi=110)


def write_transcript(path: Path, learner: AgenticPPOLearner, rollouts: Any) -> None:
    """The batch's longest episode, with each generated token coloured by its advantage."""
    example, config = rollouts.example, learner.algo_config
    row = example.completion_attention_mask.sum(1).argmax()
    prompt = example.prompt_ids[row][example.prompt_mask[row]]
    real = example.completion_attention_mask[row]
    ids = [*prompt, *example.completion_ids[row][real]]
    values, mask, rewards = (
        np.pad(x[row][real], (len(prompt), 0))
        for x in (example.old_values, example.completion_mask, example.rewards)
    )
    texts = [learner.tokenizer.decode([int(token)]) for token in ids]
    rates = {"clock": config.clock, "gamma": config.gamma, "lambda_": config.gae_lambda}
    page = plot.transcript(texts, values, mask, **rates, rewards=rewards)
    path.write_text(f'<!doctype html><meta charset="utf-8">{page.html}', encoding="utf-8")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--quick", action="store_true", help="a tiny transformer, from scratch")
    model.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--clock", choices=tb.CLOCKS, default="turn")
    parser.add_argument(
        "--steps", type=int, help=f"default: {QUICK.steps} with --quick, else {PRETRAINED.steps}"
    )
    parser.add_argument(
        "--minutes", type=float, default=np.inf, help="stop training after this long"
    )
    parser.add_argument(
        "--recommend", type=int, metavar="BATCHES", help="then choose a clock and λ on this many"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--out", type=Path, default=Path("build/tunix_agent"), help="default: %(default)s"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    recipe = QUICK if options.quick else PRETRAINED
    logging.getLogger("absl").setLevel(logging.ERROR)  # Tunix warns of each episode that is cut.
    options.out.mkdir(parents=True, exist_ok=True)
    if options.quick:
        actor, tokenizer = tunix_models.tiny(box_task.BOXES + box_task.CODES, options.seed)
    else:
        actor, tokenizer = tunix_models.pretrained(options.model, MESH)
    engine = build_engine(recipe, actor, tokenizer, options.seed)
    learner = build_learner(engine, recipe, options.clock, success_metric)
    puzzles, held_out = box_task.puzzles()
    held_out = list(np.resize(held_out, recipe.eval_episodes))
    print(f"Playing {len(held_out)} held-out episodes.", flush=True)
    before, _ = evaluate(learner, held_out, recipe.batch_size)
    print(f"Success before training: {before:.2f}", flush=True)
    curve: list[float] = []
    start = time.monotonic()

    def show(buffer: rl_cluster.MetricsBuffer) -> None:
        names = "task/success", "rewards/mean", "tbgae/turns_per_episode"
        if names[0] in buffer.metrics:
            success, reward, turns = (np.mean(buffer.metrics[name][0]) for name in names)
            curve.append(success)
            print(
                f"step {len(curve):3}  success {success:.2f}  reward {reward:.2f}  "
                f"turns {turns:.1f}  {time.monotonic() - start:.0f} s",
                flush=True,
            )

    def batches() -> Iterator[dict[str, np.ndarray]]:
        rng = np.random.default_rng(options.seed)
        for _ in range(recipe.steps if options.steps is None else options.steps):
            if time.monotonic() - start < 60 * options.minutes:
                yield {"puzzle": rng.choice(puzzles, recipe.batch_size)}

    learner.rl_engine.with_external_metrics_logger(show)
    learner.train(batches())
    after, rollouts = evaluate(learner, held_out, recipe.batch_size)
    if options.recommend:
        tasks = np.random.default_rng(0).choice(puzzles, (options.recommend, recipe.batch_size))
        print(learner.recommend_settings({"puzzle": x} for x in tasks))
    write_curve(options.out / "curve.png", curve, before, after)
    write_transcript(options.out / "transcript.html", learner, rollouts)
    print(f"Wrote curve.png and transcript.html to {options.out}")
    print(json.dumps({"success_before": before, "success_after": after, "steps": len(curve)}))


if __name__ == "__main__":
    main()
