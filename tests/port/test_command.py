"""`parity port` as a process."""

import runpy
import shlex
import shutil
import subprocess
import sys

import parity
from tests.docs.pages import ROOT

MODEL = """
import keras

def build():
    odd = keras.layers.Lambda(lambda x: keras.ops.nancumsum(x, 1))
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), odd, keras.layers.Dense(2)])
"""


def run(folder, command):
    arguments = [sys.executable, "-m", *shlex.split(command)]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=120)


def test_a_projects_missing_twin_is_written_once_and_then_checked(tmp_path):
    (tmp_path / "models_keras").mkdir()
    shutil.copy(ROOT / "models_keras/cnn.py", tmp_path / "models_keras")

    written, again = run(tmp_path, "parity port cnn"), run(tmp_path, "parity port cnn")
    checked = run(tmp_path, written.stdout.splitlines()[-1])

    assert (written.returncode, again.returncode, checked.returncode) == (0, 2, 0), written.stderr + checked.stdout
    assert "models_torch/cnn.py exists" in again.stderr
    assert "training steps" in written.stdout and "training steps" in checked.stdout


def test_a_gap_is_status_2_and_the_printed_command_checks_the_finished_file(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    parity.record(runpy.run_path(str(tmp_path / "model.py"))["build"](), tmp_path / "my model.parity")

    written = run(tmp_path, "parity port --keras 'my model.parity' -o port.py")
    port = tmp_path / "port.py"
    port.write_text(port.read_text().replace("raise NotImplementedError(what)", "return operands[0].cumsum(1)"))
    checked = run(tmp_path, written.stderr.splitlines()[-1])

    assert written.returncode == 2 and "model.py:5" in written.stderr
    assert checked.returncode == 0, checked.stdout + checked.stderr
