"""`--diff` and `--fix` as a user runs them, and the files that they must leave alone."""

import json
import subprocess
import sys

import keras
import pytest

import parity
from parity.errors import CannotCheck
from parity.project.pair import Pair
from parity.project.runner import Runner
from parity.source.edits.saving import save

PORT = """\
from torch import nn

from blocks import norm


def build():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), norm())"""
BLOCKS = "from torch import nn\r\n\r\n\r\ndef norm():\r\n    return nn.LayerNorm(4)  # ∑\r\n".encode()
MENDED = {"port.py": PORT.replace("ReLU", "Tanh").encode(), "blocks.py": BLOCKS.replace(b"(4)", b"(4, eps=0.001)")}


def record(path, epsilon):
    layers = [keras.layers.Dense(4, activation="tanh"), keras.layers.LayerNormalization(epsilon=epsilon)]
    parity.record(keras.Sequential([keras.Input((4,)), *layers]), path)
    return path


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recorded") / "net.parity", 1e-3)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    (tmp_path / "port.py").write_text(PORT)
    (tmp_path / "blocks.py").write_bytes(BLOCKS)
    return tmp_path


def run(folder, recording, *flags):
    command = [sys.executable, "-m", "parity", "check", "--keras", recording, "--torch", "port.py:build", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, timeout=120)


def sources(folder):
    return {name: (folder / name).read_bytes() for name in MENDED}


def mend(folder, *recordings):
    with Runner() as runner:
        return runner.mend([Pair(each.stem, folder, str(each), "port.py:build") for each in recordings])


def test_diff_prints_a_patch_and_changes_nothing(folder, recording):
    result = run(folder, recording, "--diff", "--json", "report.json")

    assert result.returncode == 1
    assert b"--fix would mend 2 findings" in result.stderr
    assert sources(folder) == {"port.py": PORT.encode(), "blocks.py": BLOCKS}
    edit = json.loads((folder / "report.json").read_text())["pairs"][0]["findings"][1]["edit"]
    assert (edit["file"], edit["text"]) == (str(folder / "blocks.py"), ", eps=0.001")
    assert edit["span"] == {"line": 5, "column": 25, "end_line": 5, "end_column": 25}

    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=result.stdout, cwd=folder, check=True)
    assert sources(folder) == MENDED


def test_fix_edits_the_files_and_reports_what_they_then_do(folder, recording):
    (folder / "port.py").chmod(0o750)
    result = run(folder, recording, "--fix")

    assert result.returncode == 0, result.stderr
    assert b"Mended 2 findings in port.py, blocks.py; none left." in result.stdout
    assert sources(folder) == MENDED
    assert (folder / "port.py").stat().st_mode & 0o777 == 0o750


def test_an_edit_that_would_break_another_pair_is_not_made(folder, recording, tmp_path):
    mended = mend(folder, recording, record(tmp_path / "other.parity", 1e-5))

    assert list(mended.files) == [str(folder / "port.py")]
    assert [[finding.rule for finding in report.findings] for report in mended.after] == [["norm-epsilon"], []]


def test_an_installed_package_is_not_edited(folder, recording, monkeypatch):
    (installed := folder / "site-packages").mkdir()
    (folder / "blocks.py").rename(installed / "installed_blocks.py")
    (folder / "port.py").write_text(PORT.replace("blocks", "installed_blocks"))
    monkeypatch.syspath_prepend(installed)

    assert list(mend(folder, recording).files) == [str(folder / "port.py")]


@pytest.mark.parametrize("obstacle", ["has changed", "write-protected"])
def test_nothing_is_written_if_one_file_cannot_be(folder, recording, obstacle):
    files = mend(folder, recording).files
    if obstacle == "has changed":
        (folder / "blocks.py").write_bytes(BLOCKS + b"# saved meanwhile\r\n")
    else:
        (folder / "blocks.py").chmod(0o444)
    before = sources(folder)

    with pytest.raises(CannotCheck, match=obstacle):
        save(files)
    assert sources(folder) == before
