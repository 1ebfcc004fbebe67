"""A new clock takes one function and one table entry, in a copy of the source."""

import shutil
import subprocess
import sys

import pytest

from tests.helpers.support import ROOT, python_in

TRY_IT = """
import numpy as np
import tbgae_jax as tb
from tbgae_jax import plot
from tbgae_jax._src.check import compare, reference

assert tb.CLOCKS[-1] == tb.Clock.__args__[-1] == "observation"
mask, ends, rates = [1, 1, 0, 1, 1], [1, 1, 0, 1, 1], dict(gamma=0.5, lambda_=1.0)
result = tb.gae([0.0] * 5, mask, turn_ends=ends, clock="observation", outcome=1.0, **rates)
assert result.targets.tolist() == [0.5, 0.5, 0, 1, 1]


def find_nodes(episode):
    is_run_end = np.diff(episode.generated, append=False) & episode.generated
    return reference.find_turn_nodes(episode)._replace(decaying=np.flatnonzero(is_run_end))


reference.CLOCKS = {"observation": find_nodes}
for name in ("packed, truncated", "in parts"):
    assert max(compare.largest_errors(compare.KINDS[name])) < 1e-5

for ax in (plot.terminal_weights(mask, **rates), plot.bias_variance(mask, gamma=1.0)):
    assert "Observation" in ax.get_legend_handles_labels()[1]
assert "Observation" in [x.get_text() for x in plot.diagram().texts]
assert "Observation" in plot.heatmap(mask, clock="observation").get_title()
assert plot.explorer(mask, clock="observation").children[1].label == "Observation"
assert len(set(plot.COLORS.values())) == 4
"""


@pytest.mark.slow
def test_the_design_pages_clock(tmp_path):
    function = python_in(ROOT / "docs" / "design.md").split("# In clocks.py:")[1]
    shutil.copytree(ROOT / "tbgae_jax", tmp_path / "tbgae_jax")
    path = tmp_path / "tbgae_jax" / "_src" / "estimators" / "clocks.py"
    table, last = "RULES: dict[str, ClockRule] = {", "reads_turns=True),"
    source = path.read_text().replace(table, f"{function}\n{table}")
    path.write_text(
        source.replace(last, f'{last} "observation": ClockRule(get_observation_masks),')
    )
    command = [sys.executable, "-c", f"import matplotlib; matplotlib.use('agg'){TRY_IT}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
