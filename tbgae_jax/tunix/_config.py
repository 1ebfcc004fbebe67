"""The learner's settings."""

import dataclasses
import math
from typing import Literal, get_args

from tunix.rl.agentic.agentic_rl_learner import AgenticRLConfig

import tbgae_jax as tb
from tbgae_jax._src.estimators.clocks import check_clock
from tbgae_jax._src.inputs.arrays import check_choice
from tbgae_jax._src.training.groups import Method

KL_ESTIMATORS: dict[str, Literal["k1", "k2", "k3"]] = {
    "kl": "k1",
    "mse_kl": "k2",
    "low_var_kl": "k3",
}

# The inherited options that take effect. Any other must keep its default.
_HONOURED = {
    "beta",
    "episode_timeout",
    "filter_statuses",
    "force_compute_kl",
    "max_concurrency",
    "max_response_length",
    "num_generations",
    "num_iterations",
    "off_policy_steps",
    "overlong_filter",
    "reward_num_workers",
    "reward_worker_timeout_seconds",
    "sampler_is",
    "sampler_is_threshold",
    "system_prompt",
    "use_rollout_logps",
}

_RANGES = {
    "gamma": (0, 1),
    "gae_lambda": (0, 1),
    "gae_lambda_between": (0, 1),
    "critic_lambda": (0, 1),
    "entropy_coef": (0, math.inf),
    "off_policy_steps": (0, math.inf),
    "critic_updates": (1, math.inf),
    "num_generations": (1, math.inf),
    "beta": (0, math.inf),
    "epsilon": (0, math.inf),
    "epsilon_high": (0, math.inf),
    "clip_range_value": (0, math.inf),
    "critic_warmup_steps": (0, math.inf),
    "max_turn_length": (1, math.inf),
    "max_response_length": (1, math.inf),
    "max_concurrency": (1, math.inf),
    "num_iterations": (1, math.inf),
}


@dataclasses.dataclass(kw_only=True)
class AgenticPPOConfig(AgenticRLConfig):
    """Tunix's `AgenticRLConfig`, with the settings of multi-turn PPO.

    An inherited option that the learner cannot honour is refused by name. The first three
    settings are required. The others are off, unless they name a default.

    Attributes:
        clock: `"turn"`, `"skip_observation"` or `"all_token"`.
        gamma: γ, per step of the clock.
        gae_lambda: λ, per step of the clock, or a `tb.LengthAdaptive`.
        gae_lambda_between: λ on the transition out of a turn, with `gae_lambda` elsewhere.
        critic_lambda: λ for the critic's targets, if it differs from the actor's.
        turn_ppo: Gives every token of a turn the advantage of its first.
        truncation: What follows an episode that a limit or a time-out cut. `"terminal"`, the
            default, is nothing. `"bootstrap"` is the critic's value at the end of the transcript.
        epsilon: The policy's clip range, by default 0.2.
        epsilon_high: Its upper side, if that differs.
        epsilon_c: The dual clip, above 1.
        ratio_mask: SAO's loss in place of the clip. It drops a token whose ratio to the sampler
            leaves `(low, high)`.
        entropy_coef: The weight of an entropy bonus.
        critic_updates: The critic's updates for each of the actor's.
        clip_range_value: The critic's clip range, by default 0.2. `math.inf` turns it off.
        kl_method: The estimator of the KL penalty, which `beta` takes off each token's reward.
            `"kl"`, the default, is k1, `"mse_kl"` k2 and `"low_var_kl"` k3.
        critic_warmup_steps: In this many first steps only the critic trains.
        warmup_advantages: A `method` of `tb.group_advantages`, with which the actor trains in
            those steps too. It compares the returns of each prompt's `num_generations` episodes.
        whiten_advantages: Whitens them over the whole batch. It is on by default.
        loss_mean: The `mean` of `tb.loss_weights` over the whole batch, by default `"token"`.
        max_turn_length: The most tokens per turn. By default, all that the episode has left. A
            longer turn is cut, gets no stop token, and goes to the environment.
    """

    clock: tb.Clock
    gamma: float
    gae_lambda: float | tb.LengthAdaptive
    gae_lambda_between: float | None = None
    critic_lambda: float | tb.LengthAdaptive | None = None
    turn_ppo: bool = False
    truncation: Literal["terminal", "bootstrap"] = "terminal"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    epsilon_c: float | None = None
    ratio_mask: tuple[float, float] | None = None
    entropy_coef: float = 0.0
    critic_updates: int = 1
    clip_range_value: float = 0.2
    kl_method: Literal["kl", "mse_kl", "low_var_kl"] = "kl"
    critic_warmup_steps: int = 0
    warmup_advantages: Method | None = None
    whiten_advantages: bool = True
    loss_mean: Literal["token", "episode", "episode_sum"] = "token"
    max_turn_length: int | None = None

    algo_variant: str = "ppo"
    advantage_estimator: str = "gae"
    policy_loss_fn: str = "ppo"

    def __post_init__(self) -> None:
        fixed = {field.name for field in dataclasses.fields(AgenticRLConfig)} - _HONOURED
        for field in dataclasses.fields(self):
            if field.init and field.name in fixed and getattr(self, field.name) != field.default:
                raise ValueError(
                    f"AgenticPPOLearner cannot honour {field.name}="
                    f"{getattr(self, field.name)!r}. Leave it at {field.default!r}."
                )
        check_choice("clock", self.clock, tb.CLOCKS)
        check_choice("truncation", self.truncation, ("terminal", "bootstrap"))
        check_choice("kl_method", self.kl_method, tuple(KL_ESTIMATORS))
        check_choice("loss_mean", self.loss_mean, ("token", "episode", "episode_sum"))
        if self.warmup_advantages is not None:
            check_choice("warmup_advantages", self.warmup_advantages, get_args(Method))
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, tb.LengthAdaptive | None) or low <= value <= high):
                raise ValueError(f"{name} is {value!r}; expected a number in [{low}, {high}].")
        if self.epsilon_c is not None and not self.epsilon_c > 1:
            raise ValueError(f"epsilon_c is {self.epsilon_c!r}; expected a number above 1.")
        if self.ratio_mask is not None and not 0 <= self.ratio_mask[0] < 1 < self.ratio_mask[1]:
            raise ValueError(f"ratio_mask is {self.ratio_mask!r}; expected (low, high) around 1.")
        self._check_together()
        super().__post_init__()

    def _check_together(self) -> None:
        for name in ("sampler_is", "ratio_mask", "off_policy_steps"):
            if getattr(self, name) and not self.use_rollout_logps:
                raise ValueError(
                    f"{name} needs the sampler's log-probabilities. Set use_rollout_logps=True."
                )
        for name in ("epsilon", "epsilon_high", "epsilon_c", "sampler_is"):
            if self.ratio_mask and getattr(self, name) != self.__dataclass_fields__[name].default:
                raise ValueError(f"ratio_mask replaces {name}. Leave out one of them.")
        per_turn = check_clock(self.clock).reads_turns
        if self.turn_ppo and not per_turn:
            raise ValueError("turn_ppo needs clock='turn'.")
        is_adaptive = isinstance(self.gae_lambda, tb.LengthAdaptive)
        if self.gae_lambda_between is not None and (per_turn or is_adaptive):
            raise ValueError(
                "gae_lambda_between needs a clock that decays inside turns, such as "
                "'skip_observation', and a number as gae_lambda."
            )
        if self.warmup_advantages and (self.num_generations < 2 or not self.critic_warmup_steps):
            raise ValueError(
                "warmup_advantages needs num_generations above 1, and critic_warmup_steps."
            )
        if self.filter_statuses and not self.overlong_filter:
            raise ValueError("filter_statuses takes effect only with overlong_filter=True.")

    @property
    def turn_length(self) -> int:
        """The most tokens that one turn can have."""
        return min(self.max_turn_length or self.max_response_length, self.max_response_length)
