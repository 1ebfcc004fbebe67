"""Training on Tunix. It needs the `tunix` extra, which is imported on first use."""

import importlib.util
from typing import TYPE_CHECKING, Any

from tbgae_jax.tunix._estimator import register

if TYPE_CHECKING:
    from tbgae_jax.tunix._config import AgenticPPOConfig
    from tbgae_jax.tunix._critic import make_critic
    from tbgae_jax.tunix._learner import AgenticPPOLearner

__all__ = ["AgenticPPOConfig", "AgenticPPOLearner", "make_critic", "register"]

_NEED_TUNIX = {
    "AgenticPPOConfig": "_config",
    "AgenticPPOLearner": "_learner",
    "make_critic": "_critic",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TUNIX:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not importlib.util.find_spec("tunix"):
        raise ImportError(
            f"{name} needs the tunix extra, which installs Tunix only on Python 3.14. In a clone: "
            'python3.14 -m venv .venv-tunix && .venv-tunix/bin/pip install ".[tunix]"'
        )
    return getattr(importlib.import_module(f"{__name__}.{_NEED_TUNIX[name]}"), name)
