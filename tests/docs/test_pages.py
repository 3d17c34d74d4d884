"""Follow each page as a reader would, in an empty folder."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import parity
from parity.matching.registry import REGISTERED
from tests.docs import pages
from tests.docs.pages import ROOT
from tests.docs.snippets import seed

FILE_NAME = re.compile(r" *# (\w+\.(?:py|toml))\n")


def is_file(block):
    return FILE_NAME.match(block[1]) and block[0] != "diff"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    yield tmp_path
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)
    REGISTERED.pop("Mirror", None)


def without_measurements(report):
    """Errors, and the place of the worst one, depend on how the processor rounds."""
    report = re.sub(r"\d\.\de[+-]\d+ +\S+|(?<=worst at ).*", "#", report)
    return [line.split() for line in re.sub(r"on .*(?=worst at)", "", report).strip().splitlines()]


def run_console(text):
    command, _, shown = text.removeprefix("$ ").partition("\n")
    result = subprocess.run(shlex.split(command), capture_output=True, text=True)
    assert without_measurements(result.stdout) == without_measurements(shown), result.stdout + result.stderr
    assert (result.returncode, result.stderr) == (int("mismatch" in shown), "")


def run_shell(text):
    for line in text.splitlines():
        match shlex.split(line, comments=True):
            case ["make", target]:  # CI runs these itself
                assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
            case ["pip", "install", package]:
                assert package == "path/to/clone"  # `make install-test` installs it
            case command:
                result = subprocess.run(command, capture_output=True, text=True)
                assert result.returncode == 0, result.stdout + result.stderr


def apply_diff(text):
    path, lines = Path(FILE_NAME.match(text)[1]), text.splitlines(keepends=True)[1:]
    old, new = ("".join(line[2:] for line in lines if not line.startswith(sign)) for sign in "+-")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("page", ["README.md", "docs/migration-guide.md", "docs/api.md"])
def test_every_block_runs(page, folder, monkeypatch):
    for name in ("model", "port"):  # other tests import files of these names
        monkeypatch.delitem(sys.modules, name, raising=False)
    blocks, variables = pages.blocks(page), {}
    runners = {
        "python": lambda text: exec(text, variables),
        "console": run_console,
        "sh": run_shell,
        "diff": apply_diff,
    }
    # The README shows a report before the files that it is about.
    for _, text in filter(is_file, blocks):
        Path(FILE_NAME.match(text)[1]).write_text(text)
    seed()
    for language, text in (block for block in blocks if not is_file(block)):
        runners[language](text)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for link in (link for link in pages.links(page) if "://" not in link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in pages.anchors(target), link


def test_the_readme_lists_every_page():
    listed = {re.search(r"\((.*)\)", page)[1] for page, _ in pages.rows("README.md", "Page", "Contents")}
    assert listed == {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")}


def test_the_interface_page_lists_every_argument():
    rows = pages.rows("docs/api.md", "Argument", "Default", "Meaning")
    assert [name for row in rows for name in pages.code(row[0])] == list(inspect.signature(parity.check).parameters)
