"""The command as a process: what it prints where, its exit status, and what it leaves behind."""

import json
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from xml.etree import ElementTree

import h5py
import numpy as np
import psutil
import pytest

from parity.command.arguments import parser
from parity.command.selection import select
from parity.rules.catalog import RULES
from tests.project import project
from tests.project.forked import run_module

PARITY = [sys.executable, "-m", "parity"]
LIVE = ["--keras", "model.py:build", "--torch", "port.py:Net"]
RECORDED = ["--keras", "saved/net.parity", "--torch", "port.py:Net"]
LISTED = '[tool.parity.pairs.net]\nkeras = "load.py:model"\ntorch = "port.py:Net"\nrecording = "saved/net.parity"'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A project with one recorded pair, whose Keras code imports one file and opens another."""
    root = project.write(tmp_path_factory.mktemp("my project"))
    (root / "pyproject.toml").write_text(LISTED)
    (root / "load.py").write_text("import h5py, model as m\nh5py.File('extra.h5').close()\nmodel = m.build()")
    h5py.File(root / "extra.h5", "w").close()
    written = run(root, "record", "net")
    assert written.returncode == 0, written.stderr
    assert "holds the model's weights and the inputs given" in written.stdout
    return root


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("GITHUB_ACTIONS", "TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS"):
        monkeypatch.delenv(name, raising=False)


def run(folder, *arguments, **options):
    return run_module(folder, "parity", *arguments, **options)


def test_help_imports_no_framework():
    command = [sys.executable, "-X", "importtime", "-m", "parity", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "torch", "keras", "tensorflow", "rich"}


def test_json_on_stdout_is_all_that_is_there_and_tensorflow_is_quiet(tmp_path):
    """The pair takes text from a file, so `--inputs` and `--torch-inputs` must both arrive."""
    np.save(project.write(tmp_path) / "words.npy", np.array(["a", "c", "b"]))
    models = ["--keras", "model.py:of_words", "--torch", "port.py:of_words"]
    command = [*PARITY, "check", *models, "--inputs", "words.npy", "--torch-inputs", "port.py:ids", "--json", "-"]

    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["pairs"][0]["verdict"] == "match"
    lines = result.stderr.splitlines()
    assert sorted(lines[:4]) == ["Keras prints", "Keras's C code prints", "PyTorch prints", "PyTorch's C code prints"]
    assert "weights" in lines[4]  # the report's first line


def test_a_mismatch_is_status_1_in_every_report_and_a_recording_needs_no_worker(folder, tmp_path):
    (tmp_path / "alone.py").write_text(f"{project.TORCH}\nimport psutil\nassert not psutil.Process().children()")
    reports = [f"--{name}={tmp_path / name}" for name in ("json", "junit", "html")]

    result = run(folder, "check", *RECORDED[:2], "--torch", tmp_path / "alone.py:Wrong", *reports)

    assert result.returncode == 1, result.stderr
    (finding,) = json.loads((tmp_path / "json").read_text())["pairs"][0]["findings"]
    assert finding["rule"] in result.stdout
    assert finding["rule"] in (tmp_path / "html").read_text()
    assert ElementTree.parse(tmp_path / "junit").find(".//failure") is not None


def test_a_terminal_shows_progress_and_a_model_that_exits_is_status_2(folder):
    screen, terminal = pty.openpty()
    command = [*PARITY, "check", *RECORDED[:2], "--torch", "port.py:Exits"]
    with subprocess.Popen(command, cwd=folder, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError), open(screen, "rb", buffering=0) as reader:  # Linux ends a terminal with an error
            while chunk := reader.read(4096):
                shown += chunk

    assert process.returncode == 2
    assert b"port: loading the PyTorch model" in shown
    assert b"could not check" in shown and b"Traceback" not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--keras", "model.py:build"], "--torch is missing"),
        (["check", "--bundled", "mpl"], "Did you mean 'mlp'?"),
        (["check"], "--bundled"),
        (["check", "mlp"], "no twins"),
        (["convert", "mlp", "-o", "mlp.pt"], "no twins"),
        (["record", "mlp", "-o", "mlp.parity"], "no twins"),
        (["record", "--keras", "model.py:build"], "with -o"),
        (["check", "--bundled", *LIVE], "not both"),
        (["check", *LIVE[:2], "--torch", "port:Net", "--json", "port.py"], "is one of the inputs"),
        (["check", "mlp", *LIVE], "not both"),
        (["check", *LIVE, "--mapping", "dense"], "KERAS_LAYER=TORCH_MODULE"),
        (["check", *LIVE, "--inputs", ""], "it is empty"),
        (["check", *LIVE, "--json", "port.py"], "is one of the inputs"),
        (["check", *LIVE, "--json", "r", "--html", "./r"], "two outputs"),
        (["check", *LIVE, "--html", "absent/r.html"], "the folder absent does not exist"),
        (["convert", *LIVE, "-o", "net.onnx"], "does not say what to write"),
        (["convert", *LIVE, "--torch-weights", "a.pt", "-o", "b.pt"], "would get Keras's weights"),
        (["convert", *LIVE, "--weights", "own", "-o", "b.pt"], "means --weights keras"),
        (["convert", *RECORDED, "-o", "net.keras"], "cannot take PyTorch's weights"),
        (["record", "--keras", "model.py:build", "-o", "net.bin"], "name it net.parity"),
        (["explain", "norm-epsilom"], "Did you mean 'norm-epsilon'?"),
    ],
)
def test_misuse_is_status_2_with_the_cause(folder, tmp_path, arguments, message):
    (project.write(tmp_path) / "saved").symlink_to(folder / "saved")

    result = run(tmp_path, *arguments)

    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


def test_a_wrong_path_is_an_error_in_the_json_too(folder):
    result = run(folder, "check", "--keras", "absent.keras", "--torch", "port.py:Net", "--json", "-")

    (report,) = json.loads(result.stdout)["pairs"]
    assert (result.returncode, report["verdict"], report["reason"]) == (2, "error", "absent.keras does not exist.")


def test_convert_never_writes_over_an_input_even_through_a_link(folder, tmp_path):
    (tmp_path / "a.keras").write_text("precious")
    (tmp_path / "b.keras").symlink_to(tmp_path / "a.keras")

    result = run(folder, "convert", "--keras", tmp_path / "a.keras", *LIVE[2:], "-o", tmp_path / "b.keras")

    assert result.returncode == 2 and "is one of the inputs" in result.stderr
    assert (tmp_path / "a.keras").read_text() == "precious"


def test_flags_add_to_a_listed_pairs_waivers_and_replace_its_other_settings(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.parity.pairs.net]\nignore = ["a"]\nseed = 1\ninputs = "x.npy"')
    monkeypatch.chdir(tmp_path)

    (pair,) = select(
        parser().parse_args(["check", "--ignore", "b:bn", "--seed", "2", "--mapping", "d=fc", "--torch-logits"])
    )

    assert (pair.ignore, pair.seed, pair.inputs) == (("a", "b:bn"), 2, "x.npy")
    assert (pair.mapping, pair.torch_logits) == ((("d", "fc"),), True)


def test_in_a_subfolder_the_pairs_are_the_projects_and_flags_are_relative_to_here(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.parity.pairs.mlp]\nkeras = "net.keras"')
    (here := tmp_path / "sub").mkdir()
    (here / "data.py").touch()
    monkeypatch.chdir(here)
    flags = ["--inputs", "x.npy", "--targets", "data:y", "--torch-loss", "torch.nn:MSELoss"]

    (pair,) = select(parser().parse_args(["check", "mlp", *flags]))

    assert (pair.root, pair.keras, pair.torch_loss) == (tmp_path, "net.keras", "torch.nn:MSELoss")
    assert (pair.inputs, pair.targets) == (str(here / "x.npy"), f"{here / 'data.py'}:y")


def test_a_port_that_changes_folder_moves_no_output(folder, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "port.py").write_text(project.TORCH + "os.chdir('data')")
    for name in ("w.pt", "r.json", "summary.md"):
        (tmp_path / "data" / name).write_text("precious")
    arguments = ["convert", "--keras", folder / "saved/net.parity", *LIVE[2:], "-o", "w.pt", "--json", "r.json"]
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")

    result = run(tmp_path, *arguments)

    assert result.returncode == 0, result.stderr
    assert {path.read_text() for path in (tmp_path / "data").iterdir()} == {"precious"}
    assert (tmp_path / "w.pt").exists() and (tmp_path / "r.json").exists() and (tmp_path / "summary.md").exists()


def test_a_recording_is_stale_once_a_file_of_its_code_changes_and_the_named_command_renews_it(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "my vision")
    (tmp_path / ".git").mkdir()
    assert run(root, "check").returncode == 0
    with h5py.File(root / "extra.h5", "w") as file:
        file["weights"] = 1
    (root / "model.py").write_text(project.KERAS + "# edited")

    stale = run(tmp_path, "check")
    assert stale.returncode == 2 and "out of date: extra.h5 has changed; model.py has changed" in stale.stderr
    assert run(tmp_path, *shlex.split(re.search("`parity (record.*?)`", stale.stderr)[1])).returncode == 0

    renewed = run(tmp_path, "check", "--json", "r.json", "--html", "r.html")
    assert renewed.returncode == 0
    assert json.loads((tmp_path / "r.json").read_text())["pairs"][0]["recording"] == "my vision/saved/net.parity"
    for report in (renewed.stdout, (tmp_path / "r.html").read_text()):
        assert "from the recording my vision/saved/net.parity" in report


def test_explain_lists_the_rules_and_shows_one(tmp_path):
    assert [line.split()[0] for line in run(tmp_path, "explain").stdout.splitlines()] == list(RULES)
    shown, rule = run(tmp_path, "explain", "norm-epsilon").stdout, RULES["norm-epsilon"]
    assert all(line in shown for line in [*rule.wrong.splitlines(), *rule.right.splitlines()])


@pytest.mark.parametrize(("pair", "name"), [(RECORDED, "w.pt"), (RECORDED, "w.safetensors"), (LIVE, "w.weights.h5")])
def test_a_full_disk_leaves_the_old_file_and_no_other(folder, tmp_path, pair, name):
    (tmp_path / name).write_text("precious")

    result = run(folder, "convert", *pair, "--force", "-o", tmp_path / name, largest_file=4096)

    assert result.returncode == 2 and "File too large" in result.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "precious")]


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "killed"])
def test_ending_the_command_ends_all_that_it_started(folder, tmp_path, how, status):
    command = [*PARITY, "record", "--keras", "model.py:stalls", "-o", tmp_path / "net.parity"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        _, *pids = process.stderr.readline().split()
        started = [psutil.Process(int(pid)) for pid in pids]
        process.send_signal(how)
        assert process.wait(60) == status

    deadline = time.monotonic() + 60
    while any(map(is_alive, started)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(started) == 2 and not any(map(is_alive, started))
    assert not list(tmp_path.iterdir())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_output_that_links_into_no_folder_is_refused_before_the_check(folder, tmp_path):
    (tmp_path / "w.pt").symlink_to("unmounted/w.pt")

    result = run(folder, "convert", *RECORDED, "-o", tmp_path / "w.pt")

    assert result.returncode == 2 and "unmounted does not exist" in result.stderr


@pytest.mark.parametrize("content", [b"PK\x03\x04", b"\x89HDF\r\n\x1a\n", b"\x93NUMPY", b"import keras"])
def test_a_report_replaces_no_model_data_or_code(folder, tmp_path, content):
    (path := tmp_path / "precious").write_bytes(content)

    result = run(folder, "check", *RECORDED, "--json", path)

    assert result.returncode == 2 and "is not a report" in result.stderr
    assert path.read_bytes() == content


def test_a_report_replaces_an_earlier_one(folder, tmp_path):
    flags = [word for kind in ("json", "junit", "html") for word in (f"--{kind}", tmp_path / kind)]
    for _ in range(2):
        assert (
            "absent.keras does not exist" in run(folder, "check", "--keras", "absent.keras", *LIVE[2:], *flags).stderr
        )
    assert len(list(tmp_path.iterdir())) == 3
