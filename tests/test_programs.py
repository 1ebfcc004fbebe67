"""The command line, the import and the examples, each in a process of its own."""

import json
import os
import subprocess
import sys

import pytest

import tbgae_jax as tb
from tbgae_jax.__main__ import main
from tbgae_jax._src.check import compare, timing
from tests.helpers.support import ROOT


def run(*arguments, check=True, **environment):
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert not (check and done.returncode), done.stderr
    return done


def test_worked_example():
    words = " ".join(run("-m", "tbgae_jax").stdout.split())
    assert "all_token 0.1393 skip_observation 0.3732 turn 0.7200" in words
    assert "V 0.20 0.40 0.50 0.80 U 0.81 0.81 1.00 1.00 A 0.61 0.41 0.50 0.20" in words


def test_flags():
    done = run("-m", "tbgae_jax", "--gamma", "1", "--lambda", "0.5", "--observations", "0")
    assert "all_token 0.1250 skip_observation 0.1250 turn 0.5000" in " ".join(done.stdout.split())


@pytest.mark.parametrize("flag", ["--gamma", "--observations"])
def test_a_bad_flag_gets_a_message(flag):
    done = run("-m", "tbgae_jax", flag, "-1", check=False)
    assert done.returncode == 2
    assert f"error: {flag[2:]} is -1" in done.stderr


@pytest.mark.slow
def test_the_benchmark_runs_without_rlax():
    code = "import sys; sys.modules['rlax'] = None; from benchmarks import measure, speed"
    code += (
        "; measure.SECONDS_PER_PROGRAM = 0; speed.LARGE_SHAPES = speed.SHAPES['odd'] = [(2, 99)]"
    )
    report = run("-c", f"{code}; speed.main()", "--only", "large", "odd").stdout
    assert "Installed peers: none" in report
    assert report.count("| 2 × 99 |") == 2


@pytest.mark.parametrize("flags", [["--check", "--gamma", "1"], ["--distributed"]])
def test_a_flag_that_would_do_nothing_is_refused(flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tbgae_jax", *flags])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "--check" in capsys.readouterr().err.splitlines()[-1]


def test_without_tunix_the_error_names_the_python_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "tunix", None)
    with pytest.raises(ImportError, match=r"make_critic needs the tunix extra.*Python 3\.14"):
        from tbgae_jax.tunix import make_critic  # noqa: F401


def test_import_loads_no_extra_and_touches_no_device():
    code = "import sys, tbgae_jax; print({'matplotlib', 'optax', 'tunix'} & set(sys.modules))"
    assert run("-c", code, JAX_PLATFORMS="absent").stdout == "set()\n"


@pytest.mark.slow
@pytest.mark.parametrize(("clock", "devices"), [("turn", "1"), ("all_token", "2")])
def test_ppo_learns(clock, devices):
    done = run("examples/train_ppo.py", "--quick", "--clock", clock, JAX_NUM_CPU_DEVICES=devices)
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["success_before"] < 0.3
    assert result["success_after"] > 0.8


@pytest.mark.slow
def test_check_passes():
    report = run("-m", "tbgae_jax", "--check", JAX_NUM_CPU_DEVICES="4").stdout
    assert "4 x cpu" in report
    assert "sequential scan" in report
    assert report.endswith("OK\n")


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_check_fails_on_a_mismatch(factor, monkeypatch, capsys):
    def wrong_gae(*args, **kwargs):
        return [x * factor for x in tb.gae(*args, **kwargs)]

    monkeypatch.setattr(compare, "gae", wrong_gae)
    monkeypatch.setattr(compare, "KINDS", {"padded": compare.Kind(packed=False)})
    monkeypatch.setattr(timing, "PROGRAMS", {})
    monkeypatch.setattr(sys, "argv", ["tbgae_jax", "--check"])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "MISMATCH" in capsys.readouterr().out
