"""A tool task for Tunix: follow the notes from box to box, and report the code in the last one.

The first colour or digit in a reply is its move. The right colour opens a box. Once the last box
is open, a digit is the final answer. Only the tool tells the next box and the code.
"""

import itertools
import re
from typing import Any

import numpy as np
from tunix.rl.agentic.environments.base_environment import BaseTaskEnv, EnvStepResult

BOXES = ("red", "blue", "green", "black", "white")
CODES = ("1", "2", "3", "4", "5", "6")
SYSTEM_PROMPT = "Reply with one word."
MAX_TURNS = 4
BOX_REWARD = 0.2  # For each box that is opened in the right order. The right code earns 1.


class BoxTask(BaseTaskEnv):
    def __init__(self, task: dict[str, Any], **options: Any) -> None:
        super().__init__(task, max_steps=MAX_TURNS, **options)
        *self.boxes, self.code = task["puzzle"].item().split()

    def _initial_observation(self) -> str:
        return self._note()

    def _step_impl(self, action: str) -> EnvStepResult:
        word = next((x for x in re.findall(r"\w+", action.lower()) if x in BOXES + CODES), None)
        if word in CODES and not self.boxes:
            right = word == self.code
            return EnvStepResult(None, float(right), True, {"success": right})
        if self.boxes and word == self.boxes[0]:
            self.boxes.pop(0)
            return EnvStepResult(self._note(), BOX_REWARD, False, {})
        return EnvStepResult(f"No. {self._note()}", 0.0, False, {})

    def _note(self) -> str:
        if self.boxes:
            return f"Look in the {self.boxes[0]} box. Which box?"
        return f"The code is {self.code}. Which code?"


def puzzles() -> tuple[list[str], list[str]]:
    """Puzzles to train on, and 48 others that are held out. Each has one or two boxes."""
    paths = [path for length in (1, 2) for path in itertools.permutations(BOXES, length)]
    every = [" ".join([*path, code]) for path in paths for code in CODES]
    np.random.default_rng(0).shuffle(every)
    return every[48:], every[:48]
