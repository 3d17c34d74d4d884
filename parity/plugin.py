"""The pytest plugin: each twin, and each pair under `[tool.parity]`, is one test.

pytest loads this module in every project, so it imports the rest of the package only once it finds a pair,
and it must load under any version of pytest and pluggy.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parity.errors import CannotCheck
from parity.project.projects import SETTINGS_FILE, TWIN_FOLDERS, may_list_pairs, pair_locations, projects_below

if TYPE_CHECKING:
    from parity.project.pair import Pair
    from parity.project.runner import Runner
    from parity.report.report import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("parity", "Keras and PyTorch parity").addoption(
        "--parity-update", action="store_true", help="write each pair's recording from its Keras model, then check it"
    )


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(pytest, "version_tuple"):  # it came with pytest 7, as did the collection hook below
        from parity.project.discover import pairs_in

        if any(map(pairs_in, projects_below(config.rootpath))):
            raise pytest.UsageError("Checking parity's pairs needs pytest 7. Upgrade it, or pass `-p no:parity`.")
        return
    config.pluginmanager.register(ParityRun(config))
    # `testpaths` lists where the tests are. Without this, a project that sets it would pass with no pair checked.
    in_root = config.invocation_params.dir == config.rootpath
    if in_root and config.getini("testpaths") and not config.getoption("file_or_dir"):
        config.args = [*config.args, *_outside_testpaths(config)]


def _outside_testpaths(config: pytest.Config) -> Iterator[str]:
    covered = [Path(os.path.abspath(path)) for path in (*config.args, *(config.getoption("ignore") or ()))]
    globs = [os.path.abspath(glob) for glob in config.getoption("ignore_glob") or ()]
    for root in projects_below(config.rootpath, config.getini("norecursedirs")):
        for location in pair_locations(root):
            ignored = any(fnmatch(str(path), glob) for path in (location, *location.parents) for glob in globs)
            if not (ignored or any(map(location.is_relative_to, covered))):
                yield str(location.relative_to(config.rootpath))


class ParityRun:
    """The hooks that collect and report pairs, and what the pairs of one run share."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.pairs: dict[Path, list[Pair]] = {}  # by project
        self.results: dict[str, dict[str, Any]] = {}  # by test

    @cached_property
    def runner(self) -> Runner:
        """One for the whole run, so that TensorFlow is loaded once."""
        from parity.project.runner import Runner

        scope = ExitStack()
        self.config.add_cleanup(scope.close)
        return scope.enter_context(Runner())

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> PairFile | None:
        if file_path.suffix == ".py" and file_path.parent.name in TWIN_FOLDERS:
            return PairFile.from_parent(parent, path=file_path, root=file_path.parents[1], run=self)
        if may_list_pairs(file_path):
            return PairFile.from_parent(parent, path=file_path, root=file_path.parent, run=self)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Plain values on pytest's own report are what xdist carries back from its workers.
        vars(report).update(self.results.pop(report.nodeid, {}))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        results = [vars(result) for kind in ("failed", "passed") for result in terminalreporter.stats.get(kind, [])]
        if written := sorted(result["parity_written"] for result in results if result.get("parity_written")):
            terminalreporter.section("parity")
            for path in written:
                terminalreporter.line(f"wrote {path}")
            terminalreporter.line("A recording holds the model's weights and the inputs given.")
        reports = [result["parity_report"] for result in results if result.get("parity_report")]
        if reports and not hasattr(self.config, "workerinput"):
            import msgspec

            from parity.report import github
            from parity.report.report import Report

            terminalreporter.ensure_newline()  # an annotation counts only at the start of a line
            terminalreporter.flush()
            try:
                github.publish(msgspec.convert(sorted(reports, key=lambda report: report["name"]), list[Report]))
            except CannotCheck as error:
                terminalreporter.line(f"parity: {error}")


class PairFile(pytest.File):
    def __init__(self, *, root: Path, run: ParityRun, **node: Any) -> None:
        super().__init__(**node)
        self.root, self.run = root, run

    def collect(self) -> Iterator[PairItem]:
        from parity.project.discover import pairs_in

        found = self.run.pairs
        if self.root not in found:
            found[self.root] = []  # a wrong setting is reported once, not for every twin
            try:
                found[self.root] = pairs_in(self.root, self.config.rootpath)
            except CannotCheck as error:
                raise self.CollectError(str(error)) from error
        for pair in found[self.root]:
            if _test_file(pair) == self.path:
                yield PairItem.from_parent(self, name=pair.own_name, pair=pair, run=self.run)


class PairItem(pytest.Item):
    def __init__(self, *, pair: Pair, run: ParityRun, **node: Any) -> None:
        super().__init__(**node)
        self.pair, self.run = pair, run
        self.written: str | None = None

    def runtest(self) -> None:
        from parity.report import text

        report = self._check()
        self.run.results[self.nodeid] = {"parity_report": report.to_dict(), "parity_written": self.written}
        if report.verdict == "error":
            pytest.fail(text.details(report), pytrace=False)
        if not report.ok:
            pytest.fail(f"{text.headline(report)}\n\n{report}", pytrace=False)
        self.add_report_section("call", "parity", str(report))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"parity: {self.pair.name}"

    def _check(self) -> Report:
        from parity.project.runner import unchecked
        from parity.report.wording import relative

        pair, runner = self.pair, self.run.runner
        if self.config.getoption("parity_update") and pair.recording and pair.keras:
            try:
                pair.recording.parent.mkdir(parents=True, exist_ok=True)
                if runner.record(pair, pair.recording):
                    self.written = relative(str(pair.recording))
            except (CannotCheck, OSError) as error:
                return unchecked(pair, error)
        return runner.check(pair)


def _test_file(pair: Pair) -> Path:
    """The one file that a pair's test belongs to."""
    twin_files = (pair.root / folder / f"{pair.own_name}.py" for folder in TWIN_FOLDERS if pair.twin)
    return next((file for file in twin_files if file.is_file()), pair.root / SETTINGS_FILE)
