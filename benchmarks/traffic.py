"""A model of a compiled GPU program's memory traffic, read from its HLO text.

A kernel moves its results and each distinct operand once. The operand of a scatter in place is
free, and so is one far larger than the result of a gather. Loops are not counted.
"""

import math
import re
from typing import NamedTuple

KERNEL_OPCODES = {"fusion", "custom-call", "copy", "sort"}
GATHER_RATIO = 64
"""An operand this many times the size of a gather's result is read sparsely."""


class Instruction(NamedTuple):
    """One line of HLO. `callee` is the name of a fusion's body."""

    name: str
    byte_count: int
    opcode: str
    operands: list[str]
    callee: str | None


def count_bytes(shape_text: str) -> int:
    """The size of an HLO shape, such as `(f32[8,128]{1,0}, pred[8]{0})`."""
    total = 0
    for dtype, dimensions in re.findall(r"(\w+)\[([\d,]*)\]", shape_text):
        item_size = 1 if dtype == "pred" else int(re.sub(r"\D", "", dtype)) // 8
        total += item_size * math.prod(int(x) for x in dimensions.split(",") if x)
    return total


def parse_computations(text: str) -> dict[str, list[Instruction]]:
    """The instructions of each computation. The entry computation is named `ENTRY`."""
    computations: dict[str, list[Instruction]] = {}
    for line in text.splitlines():
        if line.endswith("{") and not line.startswith(" "):
            instructions = computations[line.split()[0]] = []
        elif match := re.search(r"(%\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)", line):
            name, shape, opcode, operands = match.groups()
            callee = re.search(r"calls=(%[\w.-]+)", line)
            operands = re.findall(r"%[\w.-]+", operands)
            instructions.append(
                Instruction(name, count_bytes(shape), opcode, operands, callee and callee[1])
            )
    return computations


def count_traffic(text: str) -> list[int]:
    """The bytes that each kernel of the program moves."""
    computations = parse_computations(text)
    buffers: dict[str, Instruction] = {}
    traffic = []
    for instruction in computations["ENTRY"]:
        is_alias = instruction.opcode == "bitcast"
        buffers[instruction.name] = buffers[instruction.operands[0]] if is_alias else instruction
        if instruction.opcode not in KERNEL_OPCODES:
            continue
        written = instruction.byte_count
        read = list({buffers[x].name: buffers[x].byte_count for x in instruction.operands}.values())
        opcodes = {x.opcode for x in computations.get(instruction.callee or "", [])}
        if "scatter" in opcodes:
            if written in read:
                read.remove(written)
                written = 0
        elif "gather" in opcodes and "reduce" not in opcodes:
            read = [x for x in read if x <= GATHER_RATIO * written]
        traffic.append(written + sum(read))
    return traffic
