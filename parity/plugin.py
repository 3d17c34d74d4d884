"""The pytest plugin: each twin, and each pair under `[tool.parity]`, is one test.

pytest loads this module in every project, so it imports the rest of the package only once it finds a pair.
"""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parity.errors import CannotCheck

if TYPE_CHECKING:
    from parity.pairs.pair import Pair
    from parity.pairs.runner import Runner
    from parity.report.data import Report

TWIN_FOLDERS = ("models_torch", "models_keras")
SETTINGS_FILE = "pyproject.toml"

_PAIRS = pytest.StashKey["dict[Path, list[Pair]]"]()
_RUNNER = pytest.StashKey["Runner"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("parity", "Keras and PyTorch parity").addoption(
        "--parity-update", action="store_true", help="write each pair's recording from its Keras model, then check it"
    )


def pytest_configure(config: pytest.Config) -> None:
    # `testpaths` lists where the tests are. Without this, a project that sets it would pass with no pair checked.
    if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        for name in (*TWIN_FOLDERS, SETTINGS_FILE):
            path = config.rootpath / name
            listed = any(path.is_relative_to(config.rootpath / argument) for argument in config.args)
            if not listed and (path.is_dir() or _may_list_pairs(path)):
                config.args.append(name)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> PairFile | None:
    if file_path.suffix == ".py" and file_path.parent.name in TWIN_FOLDERS:
        return PairFile.from_parent(parent, path=file_path, root=file_path.parents[1])
    if _may_list_pairs(file_path):
        return PairFile.from_parent(parent, path=file_path, root=file_path.parent)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    result = yield
    if isinstance(item, PairItem) and result.when == "call":
        # Plain values on pytest's own report are what xdist carries back from its workers.
        vars(result).update(parity_report=item.report and item.report.to_dict(), parity_written=item.written)
    return result


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    results = [vars(result) for kind in ("failed", "passed") for result in terminalreporter.stats.get(kind, [])]
    if written := sorted(result["parity_written"] for result in results if result.get("parity_written")):
        terminalreporter.section("parity")
        for path in written:
            terminalreporter.line(f"wrote {path}")
        terminalreporter.line("A recording holds the model's weights and the inputs given.")
    reports = [result["parity_report"] for result in results if result.get("parity_report")]
    if reports and not hasattr(config, "workerinput"):
        import msgspec

        from parity.report import github
        from parity.report.data import Report

        terminalreporter.ensure_newline()  # an annotation counts only at the start of a line
        terminalreporter.flush()
        try:
            github.publish(msgspec.convert(sorted(reports, key=lambda report: report["name"]), list[Report]))
        except CannotCheck as error:
            terminalreporter.line(f"parity: {error}")


class PairFile(pytest.File):
    def __init__(self, *, root: Path, **node: Any) -> None:
        super().__init__(**node)
        self.root = root

    def collect(self) -> Iterator[PairItem]:
        from parity.pairs.discover import discover

        found = self.config.stash.setdefault(_PAIRS, {})
        if self.root not in found:
            found[self.root] = []  # a wrong setting is reported once, not for every twin
            try:
                found[self.root] = discover(self.root)
            except CannotCheck as error:
                raise self.CollectError(str(error)) from error
        for pair in found[self.root]:
            if _home(pair) == self.path:
                yield PairItem.from_parent(self, name=pair.name, pair=pair)


class PairItem(pytest.Item):
    def __init__(self, *, pair: Pair, **node: Any) -> None:
        super().__init__(**node)
        self.pair = pair
        self.report: Report | None = None
        self.written: str | None = None

    def runtest(self) -> None:
        from parity.report import text

        self.report = self._check()
        if self.report.verdict == "error":
            pytest.fail(text.details(self.report), pytrace=False)
        if not self.report.ok:
            pytest.fail(f"{text.headline(self.report)}\n\n{self.report}", pytrace=False)
        self.add_report_section("call", "parity", str(self.report))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"parity: {self.name}"

    def _check(self) -> Report:
        from parity.report.data import Report
        from parity.report.wording import relative

        pair, runner = self.pair, _runner(self.config)
        if self.config.getoption("parity_update") and pair.recording and pair.keras:
            try:
                pair.recording.parent.mkdir(parents=True, exist_ok=True)
                runner.record(pair, pair.recording)
            except (CannotCheck, OSError) as error:
                return Report(pair.name, "error", pair.whose_weights, reason=str(error))
            self.written = relative(str(pair.recording))
        return runner.check(pair)


def _may_list_pairs(path: Path) -> bool:
    """A glance, since `discover` takes longer to import. Naming the package as a dependency does not count."""
    return path.name == SETTINGS_FILE and path.is_file() and bool(re.search(rb"(?<![\w-])parity", path.read_bytes()))


def _home(pair: Pair) -> Path:
    """The one file that a pair's test belongs to."""
    twin_files = (pair.root / folder / f"{pair.name}.py" for folder in TWIN_FOLDERS if pair.twin)
    return next((file for file in twin_files if file.is_file()), pair.root / SETTINGS_FILE)


def _runner(config: pytest.Config) -> Runner:
    """One for the whole run, so that TensorFlow is loaded once."""
    if _RUNNER not in config.stash:
        from parity.pairs.runner import Runner

        scope = ExitStack()
        config.add_cleanup(scope.close)
        config.stash[_RUNNER] = scope.enter_context(Runner())
    return config.stash[_RUNNER]
