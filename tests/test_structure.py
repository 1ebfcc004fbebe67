"""The rules that keep the source easy to read."""

import ast
import inspect

import pytest

import tbgae_jax as tb
from tbgae_jax._src.check import reference
from tests.helpers.support import CLOCKS, ROOT

SOURCE = ROOT / "tbgae_jax"
FOLDERS = ["inputs", "scan", "segments", "layout", "estimators", "data", "logs"]
FOLDERS += ["training", "analysis", "check"]


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (package + alias.name for alias in node.names)


def test_imports_run_one_way():
    for path in (SOURCE / "_src").glob("*/**/*.py"):
        allowed = FOLDERS[: FOLDERS.index(path.relative_to(SOURCE).parts[1]) + 1]
        for name in imports(path):
            if name.startswith("tbgae_jax"):
                assert name.startswith(tuple(f"tbgae_jax._src.{x}." for x in allowed)), (path, name)


def test_no_test_module_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [
            name for name in imports(path) if name.startswith("tests.") and ".test_" in name
        ]


def test_only_one_file_has_an_experimental_import():
    for path in SOURCE.rglob("*.py"):
        assert path.name == "xla.py" or not any("jax.experimental" in x for x in imports(path))


def test_layouts_and_estimators_leave_the_compiler_and_the_shards_to_lower_layers():
    hidden = {"layout": [".scan.xla"], "estimators": [".scan.xla", ".chunks", ".table", ".links"]}
    for package, modules in hidden.items():
        for path in (SOURCE / "_src" / package).glob("*.py"):
            assert not [x for x in imports(path) for module in modules if module in x], path


def test_the_check_has_a_reference_of_its_own():
    assert tuple(reference.CLOCKS) == tb.CLOCKS
    roots = {x.split(".")[0] for x in imports(SOURCE / "_src" / "check" / "reference.py")}
    assert not roots & {"tbgae_jax", "jax"}


def test_no_file_compares_clock_names():
    for path in SOURCE.rglob("*.py"):
        for node in nodes(path):
            if isinstance(node, ast.Compare) and "clock" in ast.unparse(node.left):
                assert not any(repr(clock) in ast.unparse(node) for clock in CLOCKS), path


@pytest.mark.parametrize("name", [n for n in tb.__all__ if inspect.isfunction(getattr(tb, n))])
def test_signatures_are_readable(name):
    assert len(str(inspect.signature(getattr(tb, name)))) < 850


def test_names_and_versions_agree():
    assert tb.CLOCKS == CLOCKS == tb.Clock.__args__
    assert f"## {tb.__version__}" in (ROOT / "CHANGELOG.md").read_text()
    assert f"version: {tb.__version__}" in (ROOT / "CITATION.cff").read_text()
