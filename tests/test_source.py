"""Rules that hold for the package's source as a whole."""

import ast
import doctest
import importlib
import sys
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parent.parent


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path for path in sorted(ROOT.glob("parity/**/*.py"))}


@pytest.fixture(scope="module")
def in_worker():
    """All that the worker can import. It loads the Keras side and the families by name."""
    graph = grimp.build_graph(
        "parity", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    roots = {"parity.project.serve", *(n for n in SOURCES if n.startswith(("parity.keras_side", "parity.layers")))}
    modules = roots.union(*map(graph.find_upstream_modules, roots))
    return modules | {name.rpartition(".")[0] for name in modules if name.startswith("parity.")}


def test_the_worker_needs_only_numpy_and_tensorflow(in_worker):
    packages = {name.partition(".")[0] for name in in_worker} - sys.stdlib_module_names - {"parity"}
    assert packages == {"numpy", "tensorflow", "keras", "tf_keras", "h5py"}  # TensorFlow brings the last three


def test_the_worker_parses_on_python_3_8(in_worker):
    names = in_worker & SOURCES.keys()
    assert {"parity", "parity.program.calls", "parity.project.keras_job"} <= names
    for name in names:
        source = SOURCES[name].read_text()
        nodes = list(ast.walk(ast.parse(source, name, feature_version=(3, 8))))
        annotations = (getattr(node, field, None) for node in nodes for field in ("annotation", "returns"))
        if any(isinstance(each, ast.Subscript | ast.BinOp) for each in annotations):  # 3.8 cannot evaluate these
            assert "from __future__ import annotations" in source, name


@pytest.mark.parametrize("name", [name for name, path in SOURCES.items() if ">>> " in path.read_text()])
def test_the_examples_in_docstrings_run(name):
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted and not results.failed
