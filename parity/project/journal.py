"""Read the list of files that another process has used. `journal_writer.py` writes it.

Each line has a kind of use, a path, and the file's stamp from just before that use.
"""

from __future__ import annotations

import json
from enum import Enum
from pathlib import Path

from parity.project.stamps import Stamp, stamp


class Use(str, Enum):
    READ = "read"  # for a folder, listed
    WRITTEN = "written"  # or made, moved or removed
    UPDATED = "updated"  # opened for both reading and writing
    LOOKED_UP = "looked up"  # tested for, or followed as a link
    STARTED = "started"  # a child process, whose files cannot be seen


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.read: dict[str, Stamp] = {}  # as each was when it was first read
        self.looked_up: dict[str, Stamp] = {}
        self.written: set[str] = set()
        self.updated: set[str] = set()  # those of `read` that the process may have written too
        self.has_started_a_process = False
        self._position = 0
        path.unlink(missing_ok=True)
        path.touch()

    def catch_up(self) -> None:
        with self.path.open("rb") as lines:
            lines.seek(self._position)
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                self._position += len(line)
                self._add(*json.loads(line))

    def take_written(self) -> set[str]:
        """The files written since the last call. From now on, a change to one is someone else's."""
        written, self.written = self.written, set()
        self.read.update({file: stamp(file) for file in written & self.read.keys()})
        self.looked_up.update({file: stamp(file, lists_folder=False) for file in written & self.looked_up.keys()})
        return written

    def _add(self, use: str, file: str, stamped: list[str]) -> None:
        if use == Use.STARTED:
            self.has_started_a_process = True
        elif use == Use.WRITTEN:
            self.written.add(file)
        elif use == Use.LOOKED_UP:
            self.looked_up.setdefault(file, Stamp(*stamped))
        else:
            self.read.setdefault(file, Stamp(*stamped))
            if use == Use.UPDATED:
                self.updated.add(file)
