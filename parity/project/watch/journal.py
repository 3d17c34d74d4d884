"""The files that a process reads and writes through Python, wherever they are.

The process adds a line to its journal before it touches a file, so the journal is whole even after a crash.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from parity.blame import is_users
from parity.project.watch.stamps import Stamp, stamp

_NOT_FILES = ("/dev/", "/proc/", "/sys/")


class Journal:
    """The reading end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.read: dict[str, Stamp] = {}  # as each was when it was first read
        self.written: set[str] = set()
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
                file, stamped = json.loads(line)
                if stamped:
                    self.read.setdefault(file, Stamp(*stamped))
                else:
                    self.written.add(file)


def keep_journal(path: Path) -> None:
    """Write the journal for the rest of this process's life, and run the user's modules from their source."""
    journal = os.open(path, os.O_WRONLY | os.O_APPEND)
    seen: set[tuple[str, bool]] = set()
    here = threading.local()
    loader: Any = SourceFileLoader
    path_stats = loader.path_stats

    def note(name: Any, *, is_written: bool = False) -> None:
        if getattr(here, "is_noting", False):  # stamping a file opens it too
            return
        here.is_noting = True
        try:
            with suppress(TypeError, OSError):  # a descriptor, or a current folder that is gone
                file = os.path.join(os.getcwd(), os.fsdecode(name))
                if (file, is_written) not in seen and not file.startswith(_NOT_FILES) and "__pycache__" not in file:
                    seen.add((file, is_written))
                    os.write(
                        journal, json.dumps([str(Path(file)), None if is_written else stamp(file)]).encode() + b"\n"
                    )
        finally:
            here.is_noting = False

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            note(arguments[0], is_written=bool(arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)))
        elif event in ("os.listdir", "os.scandir"):
            note(arguments[0] or os.curdir)
        elif event == "os.rename":
            note(arguments[1], is_written=True)

    def stats_for_bytecode(self: Any, source: str) -> Any:
        note(source)
        if is_users(source):  # cached bytecode would miss an edit that keeps the file's size and second
            raise OSError
        return path_stats(self, source)

    loader.path_stats = stats_for_bytecode
    sys.addaudithook(audit)
