"""`parity check --watch` as a process. The tests share one watcher, and each leaves the pair matching."""

import json
import os
import signal
import subprocess
import sys
from queue import SimpleQueue
from threading import Thread

import h5py
import psutil
import pytest

from parity.command.arguments import parser
from parity.project.stamps import has_changed, stamp

KERAS = """
import tempfile
from pathlib import Path

import h5py
import keras
import tensorflow as tf
from shared import EPSILON

print("Keras runs")


def build():
    with h5py.File("../outside/scale.h5") as file:  # Python sees neither of these files being opened
        scale = float(file["scale"][()]) * float(tf.io.read_file("factor.txt").numpy())
    with tempfile.TemporaryDirectory() as folder:  # what the code writes itself is no save
        h5py.File(f"{folder}/scratch.h5", "w").close()
    Path("built.txt").write_text("yes")
    layers = [keras.layers.Dense(4), keras.layers.LayerNormalization(epsilon=EPSILON), keras.layers.Rescaling(scale)]
    return keras.Sequential([keras.Input((5,)), *layers])
"""
TORCH = """
import os
import time

import torch
from torch import nn

from _settings import EPSILON


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Linear(5, 4), nn.LayerNorm(4, eps=EPSILON)
        with open("../outside/scale.txt") as file:
            self.scale = float(file.read())

    def forward(self, x):
        return self.norm(self.dense(x)) * self.scale


build = Net
"""


class Watch:
    def __init__(self, root, *flags):
        self.root = root
        command = [sys.executable, "-m", "parity", "check", "--watch", "--json", "report.json", *flags]
        self.process = psutil.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self._lines = SimpleQueue()
        Thread(target=lambda: [*map(self._lines.put, self.process.stdout), self._lines.put("")], daemon=True).start()

    def until(self, text):
        self.output = ""
        while text not in self.output:
            line = self._lines.get(timeout=120)
            assert line, self.output
            self.output += line

    def verdicts(self):
        self.until("Watching for changes")
        self.reports = json.loads((self.root / "report.json").read_text())["pairs"]
        return [report["verdict"] for report in self.reports]

    def write(self, name, text):
        """By renaming, as many editors do, and with the old time, as if within the same second."""
        file, temporary = self.root / name, self.root / ".saving"
        temporary.write_text(text)
        if file.exists():
            os.utime(temporary, ns=(file.stat().st_atime_ns, file.stat().st_mtime_ns))
        temporary.replace(file)

    def save(self, name, text):
        self.write(name, text)
        return self.verdicts()

    def port(self, text):
        return self.save("models_torch/net.py", text)


def write_scale(root, scale):
    with h5py.File(root / "../outside/.scale.h5", "w") as file:
        file["scale"] = scale
    (root / "../outside/.scale.h5").replace(root / "../outside/scale.h5")


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    root = tmp_path_factory.mktemp("watched") / "project"
    files = {
        "models_keras/net.py": KERAS,
        "models_torch/net.py": TORCH,
        "models_torch/_settings.py": "EPSILON = 1e-3",
        "factor.txt": "1",
        "shared.py": "EPSILON = 1e-3",
        "../outside/scale.txt": "2",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    subprocess.run([sys.executable, "-m", "compileall", "-q", root], check=True)
    write_scale(root, 2)
    watch = Watch(root)
    try:
        assert watch.verdicts() == ["match"], watch.output
        yield watch
        children = watch.process.children(recursive=True)
        watch.process.send_signal(signal.SIGINT)
        watch.until("parity: interrupted")
        assert watch.process.wait(60) == 130
        assert "Traceback" not in watch.output
        assert children and not any(child.is_running() for child in children)
    finally:
        if watch.process.is_running():
            watch.process.kill()


def test_an_edit_to_a_module_of_the_port_is_seen_and_keras_is_not_run_again(watch):
    assert watch.save("models_torch/_settings.py", "EPSILON = 1e-5") == ["mismatch"]
    assert watch.reports[0]["findings"][0]["rule"] == "norm-epsilon"
    assert "Keras runs" not in watch.output
    assert watch.save("models_torch/_settings.py", "EPSILON = 1e-3") == ["match"]


def test_a_new_constant_in_the_port_gets_its_own_probe(watch):
    assert watch.port(TORCH.replace("self.dense(x)", "self.dense(x).clamp(max=5000)")) == ["mismatch"]
    assert "Keras runs" not in watch.output
    assert watch.port(TORCH) == ["match"]


@pytest.mark.parametrize(
    ("line", "reason"), [("def (", "SyntaxError"), ("1 / 0", "ZeroDivisionError"), ("os._exit(0)", "PyTorch died")]
)
def test_a_broken_port_is_shown_and_survived(watch, line, reason):
    assert watch.port(TORCH + line) == ["error"]
    assert reason in watch.output
    assert watch.port(TORCH) == ["match"]


def test_a_patch_goes_with_the_code_that_made_it(watch):
    assert watch.port(TORCH + "nn.LayerNorm.forward = lambda self, x: x * self.weight + self.bias") != ["match"]
    assert watch.port(TORCH) == ["match"]


def test_a_save_ends_a_check_that_is_stuck(watch):
    watch.write("models_torch/net.py", TORCH + "print('stuck', flush=True); time.sleep(600)")
    watch.until("stuck")
    assert watch.port(TORCH) == ["match"]


def test_data_files_on_either_side_and_outside_the_project(watch):
    assert watch.save("../outside/scale.txt", "6") == ["mismatch"]
    write_scale(watch.root, 3)
    assert watch.verdicts() == ["mismatch"]
    assert "Keras runs" in watch.output
    assert watch.save("factor.txt", "2") == ["match"]


def test_keras_code_is_run_afresh_after_a_patch_or_a_crash(watch):
    patch = "import keras; keras.layers.Rescaling.call = lambda self, x: x; EPSILON = 1e-3"
    assert watch.save("shared.py", patch) == ["mismatch"]
    assert watch.save("shared.py", "import os; os._exit(3)") == ["error"]
    assert "exit status 3" in watch.output
    assert watch.save("shared.py", "EPSILON = 1e-3") == ["match"]


def test_the_pairs_are_read_again(watch):
    assert watch.save("pyproject.toml", "[tool.parity") == ["error"]
    listed = 'keras = "models_keras/net.py:build"\ntorch = "models_torch/net.py:Net"\nweights = "torch"'
    assert watch.save("pyproject.toml", f"[tool.parity.pairs.other]\n{listed}") == ["match", "match"]
    other_weights = TORCH.replace("build = Net", "build = Net\ntorch.manual_seed(7)")
    assert watch.port(other_weights) == ["match", "match"]
    assert "Keras runs" not in watch.output
    kept = watch.reports

    cold = subprocess.run([sys.executable, "-m", "parity", "check", "--json", "-"], cwd=watch.root, capture_output=True)
    assert json.loads(cold.stdout)["pairs"] == kept


def test_a_change_is_seen_even_where_the_clock_does_not_show_it(tmp_path):
    file = tmp_path / "port.py"
    file.write_text("1e-3")
    then = stamp(str(file))
    assert not has_changed(str(file), then)
    file.write_text("1e-5")
    assert has_changed(str(file), then._replace(status=stamp(str(file)).status))


@pytest.mark.parametrize("flag", ["--fix", "--diff"])
def test_it_does_not_edit(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        parser().parse_args(["check", "--watch", flag])
    assert "not allowed with" in capsys.readouterr().err
