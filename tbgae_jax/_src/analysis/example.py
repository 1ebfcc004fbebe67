"""The worked example that the command line and the diagram show."""

import numpy as np

from tbgae_jax._src.inputs.arrays import MAX_LENGTH


def worked_example(observations: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Values, action mask and turn ends of two 2-token turns around an observation."""
    if not 0 <= observations <= MAX_LENGTH - 4:
        raise ValueError(f"observations is {observations}; expected 0 to {MAX_LENGTH - 4:,}.")
    repeats = [1, 1, observations, 1, 1]
    return (
        np.repeat([0.2, 0.4, 0.0, 0.5, 0.8], repeats),
        np.repeat([True, True, False, True, True], repeats),
        np.repeat([False, True, False, False, True], repeats),
    )
