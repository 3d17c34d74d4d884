"""A framework that is installed but broken is reported as that. The real ones run, above a broken dependency."""

import json
import os
import subprocess
import sys

import pytest

from tests.project import project

SETTINGS = """
[tool.parity.pairs]
first = { keras = "model.py:build", torch = "port.py:Net" }
second = { keras = "model.py:build", torch = "port.py:Net" }
"""
RAISES = "raise AttributeError('built for another NumPy')"


@pytest.fixture
def run(tmp_path):
    """Run Python in a project where importing one module runs `failure` instead."""
    (project.write(tmp_path) / "pyproject.toml").write_text(SETTINGS)
    (site := tmp_path / ".site").mkdir()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path]), "GITHUB_ACTIONS": ""}

    def broken(module, *arguments, failure=RAISES):
        (site / "sitecustomize.py").write_text(
            "import os, sys\n"
            "class Broken:\n"
            "    def find_spec(name, *_):\n"
            f"        if name == {module!r}: {failure}\n"
            "sys.meta_path.insert(0, Broken)"
        )
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

    return broken


@pytest.mark.parametrize(
    ("module", "title"),
    [("ml_dtypes", "TensorFlow"), ("keras.src", "Keras"), ("tf_keras.src", "tf_keras"), ("torch.nn", "PyTorch")],
)
def test_the_command_gives_every_pair_the_real_cause(run, tmp_path, module, title):
    (tmp_path / "model.py").write_text(f"import tf_keras\n{project.KERAS}")

    result = run(module, "-m", "parity", "check", "--json", "-")

    (reason,) = {report["reason"] for report in json.loads(result.stdout)["pairs"]}
    assert result.returncode == 2
    assert reason.startswith(f"{title} is installed, but fails to import: AttributeError: built for another NumPy")


def test_an_import_that_kills_the_process_is_reported_too(run):
    result = run("ml_dtypes", "-m", "parity", "check", "first", failure="os.kill(os.getpid(), 15)")

    assert result.returncode == 2
    assert "TensorFlow is installed, but fails to import: the process died of signal 15" in result.stderr


def test_a_missing_dependency_is_not_a_missing_framework(run):
    missing = "raise ModuleNotFoundError(f'No module named {name}', name=name)"

    assert "TensorFlow is not installed" in run("tensorflow", "-m", "parity", "check", "first", failure=missing).stderr
    assert "No module named ml_dtypes" in run("ml_dtypes", "-m", "parity", "check", "first", failure=missing).stderr


def test_the_plugin_gives_the_real_cause(run):
    result = run("ml_dtypes", "-m", "pytest", "-p", "no:parity", "-p", "parity.plugin")

    assert "2 failed" in result.stdout and "TensorFlow is installed, but fails to import" in result.stdout


@pytest.mark.parametrize(
    ("module", "call", "title"),
    [("torch.nn", "check('a.parity', None)", "PyTorch"), ("ml_dtypes", "record(None, 'a.parity')", "TensorFlow")],
)
def test_python_raises_cannot_check(run, module, call, title):
    result = run(module, "-c", f"import parity; parity.{call}")

    assert f"CannotCheck: {title} is installed, but fails to import: AttributeError" in result.stderr
