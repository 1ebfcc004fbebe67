"""The example, the docs page, and the import where Tunix is missing."""

import importlib.util
import json
import re
import subprocess
import sys

import pytest

from tests.helpers.support import ROOT, python_in

needs_tunix = pytest.mark.skipif(not importlib.util.find_spec("tunix"), reason="needs Tunix")
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


def output_of(*arguments, cwd=ROOT):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_import_does_not_load_tunix():
    assert (
        output_of("-c", "import sys, tbgae_jax.tunix; print('tunix' in sys.modules)") == "False\n"
    )


@needs_tunix
def test_the_quick_example_learns_and_recommends_a_setting(tmp_path):
    output = output_of("examples/tunix_agent.py", "--quick", "--recommend", "4", "--out", tmp_path)
    result = json.loads(output.splitlines()[-1])
    errors = re.findall(r"^\w+ +[\d.]+ +(\S+) +\S+ +(?:yes|no)$", output, re.MULTILINE)
    assert [0 <= float(x) <= 1 for x in errors] == [True] * 30
    assert re.search(r'clock="\w+", lambda_=', output)
    assert result["success_before"] < 0.3
    assert result["success_after"] > 0.7
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert "&lt;|im_end|&gt;" in (tmp_path / "transcript.html").read_text()


@needs_tunix
def test_the_baseline_plays_as_many_episodes_as_ours():
    program = "from tunix_baseline import successes; print(len(successes('GRPO', 0, 2)))"
    assert output_of("-c", program, cwd=ROOT / "examples").splitlines()[-1] == "192"


CHECKS = """
assert mesh.devices.shape == (2, 2)
assert engine.critic_trainer.train_steps == 2
assert all(x.used for x in episodes) and len(episodes) == 4
assert metrics["tbgae/sampler_log_prob_gap"][0] < 1e-4
assert config.advantage_estimator == "tbgae_turn"
ids, positions, valid = (rows[name][:, :1] for name in ("token_ids", "positions", "valid"))
fitted = critic(ids, positions, None, valid[..., None])
assert abs(fitted[0, 0, 0] - 1) + abs(fitted[1, 0, 0]) < 0.05, fitted
"""


@needs_tunix
def test_the_docs_page_on_a_mesh_outside_the_checkout(tmp_path, monkeypatch):
    """In CI, the package that it imports is an installed wheel."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    page = python_in(ROOT / "docs" / "tunix.md")
    assert output_of("-I", "-c", f"{page}{CHECKS}print('done')", cwd=tmp_path).endswith("done\n")
