"""`parity check --watch` as a process. The tests share one watcher, and each leaves the pair matching."""

import json
import os
import shutil
import signal
import subprocess
import sys
from queue import SimpleQueue
from threading import Thread

import h5py
import numpy as np
import psutil
import pytest
import safetensors.numpy

from parity.command.arguments import parser
from parity.project.stamps import has_changed, stamp
from tests.project.forked import run_module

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

GAIN = 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Linear(5, 4), nn.LayerNorm(4, eps=EPSILON)
        with open("../outside/scale.txt") as file:
            self.scale = float(file.read())

    def forward(self, x):
        return self.norm(self.dense(x)) * self.scale * GAIN


build = Net
"""
INDIRECT = """
import sys
from importlib.util import find_spec
from pathlib import Path

import h5py
from safetensors.torch import load_file

sys.path.append(os.path.abspath("../indirect/lib"))
"""
PATCHES_AND_STARTS_A_PROCESS = """
import os, subprocess, sys

import keras

keras.layers.Rescaling.call = lambda self, x: x
EPSILON = 1e-3
if subprocess.run([sys.executable, "models_torch/_settings.py"]).returncode:
    os._exit(3)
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


def write_hdf5(file, value):
    with h5py.File(file.with_name(".saving"), "w") as written:
        written["scale"] = value
    file.with_name(".saving").replace(file)


def replace_link(link, target):
    link.with_name(".link").symlink_to(target)
    link.with_name(".link").replace(link)


def write_tensor(file, value):
    safetensors.numpy.save_file({"scale": np.array([value])}, file.with_name(".saving"))
    file.with_name(".saving").replace(file)


def write_module(file, value):
    (hidden := file.parent.with_name(".saving")).mkdir()
    (hidden / file.name).write_text(f"GAIN = {value}")
    hidden.rename(file.parent)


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
    write_hdf5(root / "../outside/scale.h5", 2)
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
    write_hdf5(watch.root / "../outside/scale.h5", 3)
    assert watch.verdicts() == ["mismatch"]
    assert "Keras runs" in watch.output
    assert watch.save("factor.txt", "2") == ["match"]


def test_files_that_the_port_uses_without_opening_them_in_python(watch):
    (folder := watch.root.parent / "indirect").mkdir()
    for gain in (1, 3):
        (folder / f"run{gain}").mkdir()
        (folder / f"run{gain}/gain.txt").write_text(str(gain))
    (folder / "latest").symlink_to("run1")
    (folder / "flag").touch()
    write_tensor(folder / "gain.safetensors", 1)
    write_hdf5(folder / "gain.h5", 1)
    cases = {
        "3 if os.path.exists('.env') else 1": (watch.root / ".env").touch,
        "1 if Path('../indirect/flag').is_file() else 3": (folder / "flag").unlink,
        "int(Path('../indirect/latest/gain.txt').resolve().read_text())": lambda: replace_link(
            folder / "latest", "run3"
        ),
        "load_file('../indirect/gain.safetensors')['scale'].item()": lambda: write_tensor(
            folder / "gain.safetensors", 3
        ),
        "int(h5py.File('../indirect/gain.h5')['scale'][()])": lambda: write_hdf5(folder / "gain.h5", 3),
        "__import__('late').GAIN if find_spec('late') else 1": lambda: write_module(folder / "lib/late.py", 3),
    }
    for gain, change in cases.items():
        assert watch.port(f"{TORCH}{INDIRECT}GAIN = {gain}") == ["match"], watch.output
        change()
        assert watch.verdicts() == ["mismatch"], gain
    assert watch.port(TORCH) == ["match"]


@pytest.mark.parametrize(
    "line",
    [
        "with open('../outside/runs.txt', 'a+') as file: file.write('ran')",
        "os.path.exists(name := f'../outside/{time.time_ns()}.pt') or torch.save({}, name)",
    ],
)
def test_a_port_that_writes_a_file_each_time_gets_its_verdict(watch, line):
    assert watch.port(TORCH + line) == ["match"]
    assert watch.port(TORCH) == ["match"]


def test_keras_is_run_afresh_after_a_patch_a_crash_and_new_pairs_in_a_new_folder(watch):
    """One test, since each step costs an import of TensorFlow and so must also undo the step before."""
    assert watch.save("shared.py", PATCHES_AND_STARTS_A_PROCESS) == ["mismatch"]
    assert watch.save("models_torch/_settings.py", "EPSILON = 1e-3\nassert __name__ != '__main__'") == ["error"]
    assert "exit status 3" in watch.output
    assert watch.save("pyproject.toml", "[tool.parity") == ["error"]

    new = shutil.copytree(watch.root, watch.root.with_name("new"))
    listed = 'keras = "models_keras/net.py:build"\ntorch = "models_torch/net.py:Net"\nweights = "torch"'
    (new / "pyproject.toml").write_text(f"[tool.parity.pairs.other]\n{listed}")
    (new / "shared.py").write_text("EPSILON = 1e-3")
    shutil.rmtree(watch.root.rename(watch.root.with_name("old")))
    watch.until("Watching for changes")
    assert f"{watch.root} does not exist" in watch.output
    new.rename(watch.root)
    assert watch.verdicts() == ["match", "match"]

    other_weights = TORCH.replace("build = Net", "build = Net\ntorch.manual_seed(7)")
    assert watch.port(other_weights) == ["match", "match"]
    assert "Keras runs" not in watch.output
    kept = watch.reports

    cold = run_module(watch.root, "parity", "check", "--json", "-")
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
