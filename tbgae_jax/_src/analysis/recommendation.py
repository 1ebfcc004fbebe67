"""The result of `recommend_settings`, and its text."""

import dataclasses
from typing import Literal, NamedTuple

from tbgae_jax._src.estimators.clocks import Clock

type Status = Literal["measured", "too_few_episodes", "too_few_directions"]


class Setting(NamedTuple):
    """One measured clock and λ.

    Attributes:
        error: 1 − cos² between the true gradient and this setting's mean gradient.
        standard_error: That of `error`, for the given directions.
        is_tied: Its paired difference from the best is within two standard errors. Unless the
            status is `"measured"`, every setting is tied.
    """

    clock: Clock
    lambda_: float
    error: float
    standard_error: float
    is_tied: bool


@dataclasses.dataclass(frozen=True)
class Recommendation:
    """The result of `recommend_settings`. Print it for the verdict and a table.

    Attributes:
        clock: The clock to use.
        lambda_: Its λ. Unless `status` is `"measured"`, these are the turn clock and 0.95.
        status: `"measured"`, `"too_few_episodes"` or `"too_few_directions"`.
        settings: Each measured setting, from the lowest error to the highest. It has `clock`,
            `lambda_`, `error`, `standard_error`, and `is_tied` with the best.
        excluded_clocks: The reason for each clock that was not measured.
        verdict: The above in a few sentences, one per line.
    """

    clock: Clock
    lambda_: float
    status: Status
    settings: tuple[Setting, ...]
    excluded_clocks: dict[Clock, str]
    verdict: str

    def __str__(self) -> str:
        rows = [
            f"{x.clock:18}{x.lambda_:<10.7g}{x.error:<10.3g}{x.standard_error:<16.2g}"
            + ("yes" if x.is_tied else "no")
            for x in self.settings
        ]
        header = f"{'Clock':18}{'λ':10}{'Error':10}{'Standard error':16}Tied with the best"
        return "\n".join([self.verdict, "", header, *rows])
