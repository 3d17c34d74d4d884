"""The plugin as a user meets it: pytest run in a project of their own."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from parity import plugin
from tests.project.forked import run_module
from tests.recording import version_1

KERAS = """
import keras


def build():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(4, activation="tanh", name="hidden")], name="net")
"""
TORCH = """
from torch import nn


def build():
    return nn.Sequential(nn.Linear(5, 4), nn.{activation}())
"""
PORT = """
from torch import nn


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.scores = nn.Linear(5, 4), nn.Linear(4, 2)
        self.norm = nn.BatchNorm1d(4, eps={eps}, momentum=0.01)

    def forward(self, x):
        x = self.hidden(x).tanh()
        x = self.norm(x)
        return self.scores(x)
"""
RECORDED = """
[tool.parity.pairs.{name}]
recording = "model.parity"
torch = "{name}.py:Port"
"""
# The same whether or not the package's entry point is installed.
PLUGIN = ("-p", "no:parity", "-p", "parity.plugin")


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def write(files):
        for name, text in files.items():
            path = pytester.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    return write


@pytest.fixture
def recorded(project, pytester):
    """A right and a wrong port, and no Keras code."""
    shutil.copy(version_1.PATH, pytester.path / "model.parity")
    settings = RECORDED.format(name="right") + RECORDED.format(name="wrong")
    project({"pyproject.toml": settings, "right.py": PORT.format(eps=1e-3), "wrong.py": PORT.format(eps=1e-5)})


@pytest.fixture
def run(pytester, monkeypatch):
    """Not in this process: pytester unloads what a run imported, and PyTorch cannot be imported twice."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(*arguments):
        done = run_module(pytester.path, "pytest", *PLUGIN, *arguments)
        return pytest.RunResult(done.returncode, done.stdout.splitlines(), done.stderr.splitlines(), duration=0)

    return run


def collected(result):
    return [line for line in result.outlines if "::" in line]


def test_an_unused_plugin_imports_nothing_more(project, pytester):
    project(
        {
            "pyproject.toml": "project.dependencies = ['keras-torch-parity']\n"
            "[tool.pytest.ini_options]\ntestpaths = ['tests']",
            "tests/test_other.py": "def test_other(): assert 1 + 1 == 2",
        }
    )
    script = (
        "import sys, pytest; status = pytest.main(sys.argv[1:]);"
        "print(int(status), *sorted(m for m in sys.modules if m.startswith(('parity', 'numpy', 'torch', 'keras'))))"
    )

    done = subprocess.run([sys.executable, "-c", script, *PLUGIN], capture_output=True, text=True, cwd=pytester.path)

    assert done.stdout.splitlines()[-1] == "0 parity parity.errors parity.plugin parity.project parity.project.projects"


@pytest.mark.parametrize("testpaths", ["", "testpaths = ['tests']", "testpaths = ['.']"])
def test_each_twin_and_each_listed_pair_is_one_item(project, run, testpaths):
    settings = "[tool.parity.pairs.net]\nseed = 1\n" + RECORDED.format(name="listed")
    files = ["models_keras/net.py", "models_torch/net.py", "models_keras/half.py", "models_torch/_shared.py"]
    project(dict.fromkeys(files, "raise SystemExit('imported')") | {"tests/test_other.py": "def test_other(): ..."})
    project({"pyproject.toml": f"[tool.pytest.ini_options]\n{testpaths}\n{settings}"})
    project({"a/b/models_torch/net.py": "", "a/pyproject.toml": RECORDED.format(name="nested")})
    project(
        {f"{folder}/models_torch/net.py": "" for folder in (".cache", "env", "ignored", "old1")}
        | {"env/pyvenv.cfg": ""}
    )

    assert sorted(collected(run("--collect-only", "-q", "--ignore=ignored", "--ignore-glob=old?"))) == [
        "a/b/models_torch/net.py::net",
        "a/pyproject.toml::nested",
        "models_keras/half.py::half",
        "models_torch/net.py::net",
        "pyproject.toml::listed",
        "tests/test_other.py::test_other",
    ]


def test_arguments_choose_among_the_items(project, run):
    project({"models_torch/a.py": "", "models_torch/b.py": "", "tests/test_other.py": "def test_other(): ..."})
    project({"pyproject.toml": RECORDED.format(name="c") + RECORDED.format(name="d")})

    result = run("--collect-only", "-q", "tests", "models_torch/a.py::a", "pyproject.toml::c")

    assert collected(result) == ["tests/test_other.py::test_other", "models_torch/a.py::a", "pyproject.toml::c"]


def test_an_unknown_setting_is_one_error_that_suggests_the_right_one(project, run):
    project({"pyproject.toml": "[tool.parity.pairs.a]\nignores = []", "models_torch/a.py": "", "models_torch/b.py": ""})

    result = run()

    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*unknown setting 'ignores'*ignore*"])
    result.stdout.no_fnmatch_line("*plugin.py*")


def test_twins_are_checked_live_and_recordings_change_only_under_the_flag(project, run, pytester):
    """One test, so that TensorFlow is imported once."""
    project({"pyproject.toml": '[tool.parity.pairs.net]\nrecording = "recordings/net.parity"'})
    project({f"models_keras/{name}.py": KERAS for name in ("net", "right", "wrong", "half")})
    project({f"models_torch/{name}.py": TORCH.format(activation="Tanh") for name in ("net", "right")})
    project({"models_torch/wrong.py": TORCH.format(activation="Sigmoid")})
    recording, only_recorded = pytester.path / "recordings" / "net.parity", "models_torch/net.py"

    missing = run(only_recorded)
    missing.assert_outcomes(failed=1)
    missing.stdout.fnmatch_lines(["*recordings/net.parity is missing*--parity-update*"])
    assert not recording.parent.exists()

    result = run("--parity-update")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["*_ parity: half _*", "could not check: *models_torch/half.py*"])
    result.stdout.fnmatch_lines(["*_ parity: wrong _*", "wrong * mismatch", '*: at keras "hidden"*', "  cause: *"])
    result.stdout.fnmatch_lines(["wrote recordings/net.parity", "*holds the model's weights and the inputs*"])
    result.stdout.no_fnmatch_line("*plugin.py*")
    written = recording.read_bytes()

    project({"models_keras/net.py": KERAS.replace("tanh", "relu")})
    stale = run(only_recorded)
    stale.assert_outcomes(failed=1)
    stale.stdout.fnmatch_lines(["*recordings/net.parity is out of date*--parity-update*"])
    shutil.rmtree(pytester.path / "models_keras")
    run("--parity-update", only_recorded).assert_outcomes(passed=1)
    assert recording.read_bytes() == written


def test_a_failed_update_keeps_the_old_recording(recorded, project, run, pytester):
    project({"pyproject.toml": RECORDED.format(name="right") + 'keras = "gone.keras"'})

    result = run("--parity-update")

    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["could not check: *gone.keras*"])
    assert (pytester.path / "model.parity").read_bytes() == version_1.PATH.read_bytes()


def test_an_update_replaces_no_input(project, run, pytester):
    settings = '[tool.parity.pairs.net]\nrecording = "net.py"\nkeras = "net.py:build"\ntorch = "port.py:build"'
    project({"net.py": KERAS, "port.py": TORCH.format(activation="Tanh"), "pyproject.toml": settings})

    run("--parity-update").stdout.fnmatch_lines(["could not check: *one of the inputs*"])

    assert (pytester.path / "net.py").read_text() == KERAS


def test_the_plugin_uses_nothing_that_pytest_7_or_an_old_pluggy_lacks():
    assert not re.search(r"wrapper=True|ArgsSource|args_source|StashKey", Path(plugin.__file__).read_text())


def test_a_waiver_passes_and_stays_in_the_report(recorded, project, run):
    project({"pyproject.toml": RECORDED.format(name="wrong") + 'ignore = ["norm-epsilon:norm"]'})

    result = run("-rP")

    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(['waived norm-epsilon at keras "norm"*'])


def test_xdist_spreads_the_pairs_and_github_hears_of_each_once(recorded, run, pytester, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(pytester.path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(pytester.path / "summary.md"))
    with open("pyproject.toml", "a") as settings:
        settings.write("[tool.pytest.ini_options]\ntestpaths = ['tests']")
    pytester.mkdir("tests")

    result = run("-p", "xdist.plugin", "-n", "2", "-v", "--junitxml=junit.xml")

    result.assert_outcomes(passed=1, failed=1)
    assert {line[:5] for line in result.outlines if line.startswith("[gw")} == {"[gw0]", "[gw1]"}
    [annotation] = [line for line in result.errlines if line.startswith("::")]
    assert annotation.startswith("::error file=wrong.py,line=9,title=parity wrong%3A norm-epsilon::")
    assert (pytester.path / "summary.md").read_text().count("1 matched, 1 mismatched") == 1
    assert "norm-epsilon at wrong.py:9" in ElementTree.parse("junit.xml").find(".//failure").get("message")
