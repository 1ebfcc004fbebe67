"""Prints the check's report."""

import math
import platform

import jax

from tbgae_jax._src.check import compare, reference, timing

TOLERANCE = 1e-5


def run_check(version: str) -> bool:
    """Whether every result matches the reference. All processes of a pod must call it."""

    def say(line: str = "") -> None:
        if jax.process_index() == 0:
            print(line, flush=True)

    device, devices = jax.devices()[0], jax.device_count()
    say(f"tbgae_jax {version}, JAX {jax.__version__}, Python {platform.python_version()}")
    say(f"{devices} x {device.device_kind} ({device.platform}), {jax.process_count()} process(es)")
    say(
        f"\n{'Largest error against float64':<30}"
        + "".join(f"{clock:>18}" for clock in reference.CLOCKS)
    )
    passed = True
    for name, kind in compare.KINDS.items():
        errors = list(compare.largest_errors(kind))
        matches = all(error <= TOLERANCE for error in errors)
        say(f"{name:<30}" + "".join(f"{x:>18.1e}" for x in errors) + "  MISMATCH" * (not matches))
        passed &= matches

    shape = (4 if device.platform == "cpu" else -(-256 // devices)) * devices, 262_144
    say(f"\n{f'{shape[0]} x {shape[1]:,} tokens':<30}{'ms':>18}{'GB/s per device':>18}")
    for name, seconds in timing.median_seconds(shape):
        rate = timing.BYTES_PER_TOKEN * math.prod(shape) / devices / seconds / 1e9
        say(f"{name:<30}{seconds * 1e3:>18.2f}{rate:>18.1f}")
    say("\nOK" if passed else f"\nFAILED: an error is above {TOLERANCE:g}.")
    return passed
