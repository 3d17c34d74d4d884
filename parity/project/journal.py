"""The files that a process reads and writes through Python, wherever they are.

The process adds a line to its journal before it touches a file, so the journal is whole even after a crash.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from parity.blame import is_users
from parity.project.stamps import Stamp, stamp

_NOT_FILES = ("/dev/fd/", "/proc/", "/sys/")
# These open a name and a mode in native code, which raises no audit event. Keras reads weights with them.
_NATIVE_FILES = (("h5py", "File"), ("tensorflow.python.lib.io.file_io", "FileIO"))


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

    def take_written(self) -> set[str]:
        """The files written since the last call. From now on, a change to one is someone else's."""
        written, self.written = self.written, set()
        self.read.update({file: stamp(file) for file in written & self.read.keys()})
        return written


def keep_journal(path: Path) -> None:
    """Write the journal for the rest of this process's life, and run the user's modules from their source."""
    writer = _Writer(path)
    loader: Any = SourceFileLoader
    path_stats = loader.path_stats

    def stats_for_bytecode(self: Any, source: str) -> Any:
        writer.note(source)
        if is_users(source):  # cached bytecode would miss an edit that keeps the file's size and second
            raise OSError
        return path_stats(self, source)

    loader.path_stats = stats_for_bytecode
    sys.addaudithook(writer.audit)
    for module, name in _NATIVE_FILES:
        if kind := getattr(sys.modules.get(module), name, None):
            kind.__init__ = writer.noting(kind.__init__)


class _Writer:
    def __init__(self, path: Path) -> None:
        self._journal = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._read: set[str] = set()
        self._passed_over: tuple[str, ...] = _NOT_FILES
        self._thread = threading.local()

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self.note(arguments[0], is_written=bool(arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)))
        elif event in ("os.listdir", "os.scandir"):
            self.note(arguments[0] or os.curdir)
        elif event in ("os.rename", "os.remove") and arguments[-1] == -1:  # else the names are in another folder
            for name in arguments[:-1]:
                self.note(name, is_written=True)
        elif event == "tempfile.mkdtemp":
            self._passed_over += (os.path.abspath(os.fsdecode(arguments[0])),)

    def noting(self, opener: Callable[..., None]) -> Callable[..., None]:
        @wraps(opener)
        def opened(file: Any, name: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> None:
            self.note(name, is_written=str(mode).startswith(("w", "x")))
            opener(file, name, mode, *arguments, **keywords)

        return opened

    def note(self, name: Any, *, is_written: bool = False) -> None:
        if getattr(self._thread, "is_noting", False):  # stamping a file opens it too
            return
        self._thread.is_noting = True
        try:
            with suppress(TypeError, OSError):  # a descriptor, or a current folder that is gone
                file = str(Path(os.fsdecode(name)).absolute())
                if file.startswith(self._passed_over) or "__pycache__" in file:
                    return
                if is_written:
                    self._add(file, None)
                elif file not in self._read:
                    self._read.add(file)
                    self._add(file, stamp(file))
        finally:
            self._thread.is_noting = False

    def _add(self, file: str, stamped: Stamp | None) -> None:
        os.write(self._journal, json.dumps([file, stamped]).encode() + b"\n")
