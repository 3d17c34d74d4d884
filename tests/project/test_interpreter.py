"""`keras_python`, as far as it shows without an old TensorFlow. `tests/environments` has the rest."""

import os
import pickle
import site
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from parity.command.arguments import parser
from parity.command.selection import select
from parity.project.interpreter import interpreter_of
from parity.project.messages import pickled
from parity.project.pair import Pair
from parity.project.runner import Runner
from tests.project import project


@pytest.fixture
def check(tmp_path):
    def check(python, **settings):
        pair = Pair("net", project.write(tmp_path), "model.py:build", "port.py:Net", keras_python=python, **settings)
        with Runner() as runner:
            return runner.check(pair)

    return check


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path.name


def test_an_environment_without_tensorflow_does_not_get_ours(check, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", symlinks=True)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(site.getsitepackages()))

    assert f"TensorFlow is not installed for {tmp_path}/bare/bin/python. " in check("bare").reason


def test_an_old_tensorflow_is_refused_and_left_as_it_was(check, tmp_path):
    venv.create(tmp_path / "old", symlinks=True)
    (libraries,) = tmp_path.glob("old/lib/*/site-packages")
    (libraries / "tensorflow.py").write_text("__version__ = '2.9.3'")

    assert "has TensorFlow 2.9.3, and parity needs 2.10 or later" in check("old/bin/python").reason
    assert os.listdir(libraries) == ["tensorflow.py"]


def test_what_is_no_interpreter_says_so(check, tmp_path):
    (tmp_path / "link").symlink_to("gone")
    reasons = {
        "missing/python": "does not exist",
        "link": "is a broken link",
        "port.py": "is not a program",
        script(tmp_path / "text", "hello"): "cannot be started",
        script(tmp_path / "other", "#!/bin/sh\necho usage; exit 3"): "does not run as a Python interpreter",
    }
    for python, reason in reasons.items():
        assert reason in check(python).reason


def test_a_wrapper_that_prints_serves_with_data_that_we_read(check, tmp_path):
    wrapper = script(tmp_path / "activated", f'#!/bin/sh\nprintf Activated\n"{sys.executable}" "$@"')
    np.savetxt(tmp_path / "x.csv", np.random.default_rng(0).normal(size=(3, 50)), delimiter=",")
    np.savez(tmp_path / "data.npz", y_train=np.eye(3), y_test=np.eye(2))
    training = {"torch_loss": "port.py:loss", "torch_optimizer": "port.py:optimizer"}

    report = check(wrapper, inputs="x.csv", targets="data.npz:y_train", **training)

    assert report.ok and report.training, str(report)


def test_a_flag_starts_from_here_and_a_setting_from_the_project(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.parity.pairs.a]\nkeras_python = "old/python"')
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")

    def interpreter(*flags):
        return interpreter_of(*select(parser().parse_args(["check", *flags])))

    assert interpreter() == tmp_path / "old/python"
    assert interpreter("--keras-python", "old/python") == tmp_path / "below/old/python"


def test_a_message_names_no_module_that_has_moved():
    cube = np.arange(24.0).reshape(2, 3, 4)
    arrays = [cube.transpose(1, 0, 2), cube[::2, 1], cube[:0], np.array(True), np.array([["a"], ["é"]], object)]
    sent = [*arrays, np.float32(0.5), np.str_("a"), Path("a/b")]

    data = b"".join(pickled(sent))

    assert b"numpy" not in data and b"pathlib" not in data
    assert list(map(repr, pickle.loads(data))) == list(map(repr, sent))
