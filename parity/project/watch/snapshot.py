"""The state of all the files that a check may depend on.

Journals name what the code opens through Python. Native libraries open files unseen, so every other file in
the project counts too.
"""

import os
import warnings
from collections import deque
from collections.abc import Collection, Iterable
from pathlib import Path

from parity.errors import shown
from parity.project.imports import is_installed
from parity.project.journal import Journal
from parity.project.projects import SETTINGS_FILE, is_searched
from parity.project.stamps import Stamp, has_changed, is_scratch, stamp

MOST_FILES = 5000  # below one root; looking at more would take longer than a small check


class Snapshot:
    def __init__(self, outputs: Collection[str]) -> None:
        """`outputs` are the real paths of the reports, which never count."""
        self._outputs = outputs
        self._roots: set[str] = set()
        self._stamps: dict[str, Stamp] = {}
        self._used: set[str] = set()  # named by a pair, or read by its code
        self._updated: set[str] = set()  # the code may write these itself, unseen
        self.folders: set[str] = set()  # those whose files all count

    def cover(self, roots: Iterable[Path], named: Iterable[Path]) -> None:
        """Add the files below these folders, and those that the pairs name, as they are now."""
        roots = set(roots)
        added = {str(root) for root in roots if roots.isdisjoint(root.parents)} - self._roots
        self._roots |= added
        self._used.update(map(str, named))
        self.accept({*self._listing(added), *self._used} - self._stamps.keys())

    def absorb(self, journal: Journal) -> None:
        """Add the files that a process has used, as it found them."""
        journal.catch_up()
        self._used.update(journal.read)
        self._updated.update(journal.updated)
        for path, then in (*journal.looked_up.items(), *journal.read.items()):
            if path in self.folders or path in self._outputs:
                continue
            # The first stamp stays, unless this one only adds a digest, as when a folder is looked up and then listed.
            if path not in self._stamps or self._stamps[path] == Stamp(then.status):
                self._stamps[path] = then

    def accept(self, paths: Iterable[str]) -> None:
        """Take these files as they are now to be unchanged."""
        self._stamps.update({path: stamp(path, lists_folder=path in self._used) for path in paths})

    def changes(self) -> set[str]:
        added = self._listing(self._roots) - self._stamps.keys()
        return added | {path for path, then in self._stamps.items() if has_changed(path, then)}

    def is_used(self, path: str) -> bool:
        """Whether the file is known to be an input, so that a change to it cannot be a check's own output."""
        return (path in self._used and path not in self._updated) or path.endswith((".py", SETTINGS_FILE))

    def folders_of_saves(self) -> set[str]:
        """The folders in which a save is to be expected."""
        beside = {os.path.dirname(os.path.realpath(path)) for path in self._used if not is_installed(path)}
        return set(filter(os.path.isdir, self.folders | beside))

    def _listing(self, roots: Iterable[str]) -> set[str]:
        return {file for root in roots for file in self._files_below(root)}

    def _files_below(self, root: str) -> list[str]:
        """The nearest ones first. A folder that would pass the limit is left out, as a data set's is."""
        files: list[str] = []
        folders, room = deque([root]), MOST_FILES
        while folders:
            try:
                with os.scandir(folder := folders.popleft()) as found:
                    entries = [entry for entry, _ in zip(found, range(room + 1), strict=False)]
            except OSError:
                continue
            if len(entries) > room:
                warnings.warn(f"{shown(root)} has too many files to watch all but those in use.", stacklevel=1)
                continue
            room -= len(entries)
            self.folders.add(folder)
            for entry in entries:
                if entry.is_dir():
                    if is_searched(entry.path):
                        folders.append(entry.path)
                elif not is_scratch(entry.name) and entry.path not in self._outputs:
                    files.append(entry.path)
        return files
