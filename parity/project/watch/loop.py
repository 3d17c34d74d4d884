"""Check, wait for a save, and check again.

This process never runs the user's code. Each check runs in a fork of it, against the Keras side that it keeps.
Events from the file system only wake it: what has changed is always decided by comparing snapshots.
"""

import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import watchfiles

from parity.blame import is_users
from parity.errors import CannotCheck, shown, some
from parity.project.journal import Journal
from parity.project.pair import Pair
from parity.project.watch.forked import ForkedCheck, import_ahead
from parity.project.watch.kept import KeptKeras
from parity.project.watch.snapshot import Snapshot
from parity.report.report import Report

Progress = Callable[[], AbstractContextManager[Callable[[str], None]]]

_QUIET_MILLISECONDS = 15  # a save can be several writes and renames
_LOOK_SECONDS = 0.5  # between looks during a check, and for file systems that send no events
_LOG_SECONDS = 0.1  # for a report to reach a log through a pipe
_OUTPUT_CHECKS = 3  # a file that changes during this many checks in a row is written by them


class KerasOutdated(BaseException):
    """A save has made the Keras side out of date, in the middle of a check."""


class Watcher:
    def __init__(self, select: Callable[[], list[Pair]], outputs: Collection[Path], progress: Progress) -> None:
        """`select` lists the pairs as they are now, and `outputs` are the files that the command itself writes."""
        self._select, self._progress = select, progress
        self._outputs = {os.path.realpath(path) for path in outputs}
        self._folder = Path.cwd()
        self.pairs = select()
        self._scratch = Path(tempfile.mkdtemp(prefix=".parity-"))
        self._keras = KeptKeras(self._scratch / "keras")
        self._torch = Journal(self._scratch / "torch")
        self._files = Snapshot(self._outputs)  # as the last check found them
        self._keras_files = Snapshot(self._outputs)  # as the kept Keras side found them
        self._port_sources: set[str] = set()
        self._streaks: dict[str, int] = {}  # of files not known to be used: the checks in a row that they changed in
        self._modules: list[str] = []  # those that the last check imported

    def run(self, publish: Callable[[Sequence[Report]], None]) -> NoReturn:
        self._keras.start_spares(self.pairs)
        import_ahead(["torch", "parity.project.torch_job"])
        while True:
            if reports := self._check():
                publish(reports)
                print("\nWatching for changes. Ctrl-C ends it.", file=sys.stderr)
                self._keras.start_spares(self.pairs if self._folder.is_dir() else [])
                import_ahead(self._modules)
            time.sleep(_LOG_SECONDS)
            self._ignore_outputs()
            changes = self._wait() if reports else self._files.changes()
            print(f"\nChanged: {some(sorted(map(shown, changes))) or 'a file'}\n", file=sys.stderr)

    def close(self) -> None:
        self._keras.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _check(self) -> list[Report]:
        """The reports, or none if a file was saved during the check."""
        self._files, self._torch = Snapshot(self._outputs), Journal(self._torch.path)
        # Before the settings are read, so that no save is missed.
        self._files.cover(*_paths_to_watch(self._folder, self.pairs))
        try:
            self._enter_folder()
            pairs = self._select()
        except CannotCheck as error:
            self._keras.is_outdated = True
            return [Report("project", "error", reason=str(error))]
        is_reusable = pairs == self.pairs and self._keras.models and not self._keras.is_outdated
        if not (is_reusable and self._is_keras_current()):
            self.pairs, self._keras_files, self._port_sources = pairs, Snapshot(self._outputs), set()
            self._keras.forget()
            for snapshot in (self._files, self._keras_files):
                snapshot.cover(*_paths_to_watch(self._folder, pairs))
        reports = self._run_check()
        saves = self._saves()
        by_keras = self._keras.journal.take_written()
        self._files.accept(by_keras | self._torch.take_written())
        self._keras_files.accept(by_keras)
        return [] if saves else reports

    def _enter_folder(self) -> None:
        """Go to the folder that now has the first one's name. A process stays in one that is moved or deleted."""
        try:
            if not os.path.samefile(self._folder, os.curdir):
                os.chdir(self._folder)
                self._keras.close()  # the workers are in the old one
        except OSError as error:
            raise CannotCheck(f"{self._folder} cannot be entered: {error.strerror}.") from error

    def _run_check(self) -> list[Report]:
        """A save ends the check early, so that a model which never returns can be mended too."""
        saves: set[str] = set()

        def look() -> None:
            saves.update(self._saves())
            if saves:
                check.kill()
                if not self._is_keras_current():  # otherwise the pass that the worker is making is worth waiting for
                    raise KerasOutdated

        with self._progress() as show:
            check = ForkedCheck(self.pairs, self._keras, self._torch, show)
            try:
                with _every(_LOOK_SECONDS, look):
                    reports = check.reports()
            except KerasOutdated:
                self._keras.is_outdated = True
            finally:
                check.end()
        self._modules = check.modules
        return [] if saves else reports

    def _saves(self) -> set[str]:
        """The files that have changed since the check began, other than by the check."""
        self._files.absorb(self._torch)
        self._files.absorb(self._keras.journal)
        self._port_sources.update(path for path in self._torch.read if path.endswith(".py"))
        changes = self._files.changes() - self._torch.written - self._keras.journal.written
        return {
            path for path in changes if self._files.is_used(path) or self._streaks.get(path, 0) < _OUTPUT_CHECKS - 1
        }

    def _is_keras_current(self) -> bool:
        """Whether the kept Keras side is up to date: all that changed is source that only the PyTorch side uses."""
        journal = self._keras.journal
        self._keras_files.absorb(journal)
        harmless = self._port_sources - journal.read.keys() - journal.looked_up.keys()
        if journal.has_started_a_process:  # which may have read any of them
            harmless = set()
        return all(path in harmless and os.path.isfile(path) for path in self._keras_files.changes())

    def _ignore_outputs(self) -> None:
        """A log of this command, or a file that a model saves each time, must not start checks for ever."""
        unused = (path for path in self._files.changes() if not self._files.is_used(path))
        self._streaks = {path: self._streaks.get(path, 0) + 1 for path in unused}
        if outputs := sorted(path for path, streak in self._streaks.items() if streak >= _OUTPUT_CHECKS):
            print(f"Taken as output, for changing with every check: {some([*map(shown, outputs)])}", file=sys.stderr)
            time.sleep(_LOG_SECONDS)  # that line may be on its way to one of them
            self._files.accept(outputs)

    def _wait(self) -> set[str]:
        events = watchfiles.watch(
            *self._files.folders_of_saves(),
            recursive=False,
            watch_filter=None,
            step=_QUIET_MILLISECONDS,
            rust_timeout=int(1000 * _LOOK_SECONDS),
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        with closing(events):
            while not (changes := self._files.changes()):
                with suppress(OSError, RuntimeError):  # a folder has just gone, or the system has no watches left
                    if next(events, None) is None:
                        time.sleep(_LOOK_SECONDS)
        return changes


def _paths_to_watch(start: Path, pairs: Sequence[Pair]) -> tuple[set[Path], list[Path]]:
    """The folders to watch, which are `start` and those of the pairs and their code, and the files that they name."""
    named = [file for pair in pairs for file in (*pair.files(), pair.recording) if file]
    code = [file for file in named if file.suffix == ".py" and is_users(str(file))]
    return {start, *(pair.root for pair in pairs), *(file.parent.resolve() for file in code)}, named


@contextmanager
def _every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Interrupt the block with this action, even while it waits for a pipe."""
    is_on = True

    def ring(*_: object) -> None:
        if is_on:
            action()
            signal.setitimer(signal.ITIMER_REAL, seconds)

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        is_on = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
