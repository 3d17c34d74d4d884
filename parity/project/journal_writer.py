"""Note every file that this process uses through Python, wherever it is. `journal.py` reads the notes.

A line is written before the file is touched, so the journal is whole even after a crash.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial, wraps
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

from parity.project.imports import is_installed
from parity.project.journal import Use
from parity.project.stamps import stamp

_NOT_FILES = ("/dev/fd/", "/proc/", "/sys/")
_PROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")
# By module, the classes that open a file in native code, which raises no audit event, and their default modes.
_NATIVE_OPENERS = {
    "h5py": ("File", "r"),
    "safetensors": ("safe_open", "r"),
    "tensorflow.python.lib.io.file_io": ("FileIO", "r"),
    "torch.serialization": ("_open_zipfile_writer_file", "w"),
}


def keep_journal(path: Path) -> None:
    """Write to this journal, in place of any earlier one, for the rest of the process's life."""
    _writer().start(path)


@lru_cache(maxsize=None)
def _writer() -> _Writer:
    """There is only one, because its hooks cannot be removed."""
    writer = _Writer()
    _hook_imports(writer)
    _hook_look_ups(writer)
    for module in _NATIVE_OPENERS:
        _hook_native_opener(writer, module)
    sys.addaudithook(writer.audit)
    return writer


class _Writer:
    def __init__(self) -> None:
        self._journal: int | None = None
        self._noted: set[tuple[Use, str]] = set()
        self._ignored: tuple[str, ...] = _NOT_FILES
        self._thread = threading.local()

    def start(self, path: Path) -> None:
        earlier, self._journal = self._journal, os.open(path, os.O_WRONLY | os.O_APPEND)
        self._noted.clear()
        if earlier is not None:
            os.close(earlier)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self.note(_use_of_flags(arguments[2]), arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            self.note(Use.READ, arguments[0] or os.curdir)
        elif event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and arguments[-1] == -1:  # no `dir_fd`
            if not (event == "os.mkdir" and os.path.isdir(arguments[0])):  # `exist_ok` changes nothing
                for name in arguments[:-1]:
                    self.note(Use.WRITTEN, name)
        elif event == "tempfile.mkdtemp":
            self._ignored += (os.path.abspath(os.fsdecode(arguments[0])),)
        elif event in _PROCESS_EVENTS:
            self._write(Use.STARTED, "")

    def note(self, use: Use, name: Any) -> None:
        if getattr(self._thread, "is_noting", False):  # stamping a file looks it up and opens it
            return
        self._thread.is_noting = True
        try:
            with suppress(TypeError, OSError):  # a descriptor, or a current folder that is gone
                self._note(use, str(Path(os.fsdecode(name)).absolute()))
        finally:
            self._thread.is_noting = False

    def _note(self, use: Use, file: str) -> None:
        if file.startswith(self._ignored) or "__pycache__" in file:
            return
        if use is Use.WRITTEN:
            self._write(use, file)
        elif (use, file) not in self._noted:
            self._noted.add((use, file))
            if not (use is Use.LOOKED_UP and is_installed(file)):  # `inspect` looks up every module that is loaded
                self._write(use, file, stamp(file, lists_folder=use is not Use.LOOKED_UP))

    def _write(self, use: Use, file: str, stamped: tuple[str, ...] = ()) -> None:
        if self._journal is not None:
            os.write(self._journal, json.dumps([use, file, stamped]).encode() + b"\n")


def _use_of_flags(flags: int) -> Use:
    if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        return Use.WRITTEN
    return Use.UPDATED if flags & os.O_RDWR else Use.READ


def _use_of_mode(mode: str) -> Use:
    if mode.startswith(("w", "x")):
        return Use.WRITTEN
    return Use.UPDATED if mode.startswith(("a", "r+")) else Use.READ


def _hook_imports(writer: _Writer) -> None:
    loader: Any = SourceFileLoader
    path_stats, exec_module = loader.path_stats, loader.exec_module

    def noting_source(self: Any, source: str) -> Any:
        writer.note(Use.READ, source)  # only its bytecode may be opened
        return path_stats(self, source)

    def hooking_openers(self: Any, module: Any) -> None:
        exec_module(self, module)
        if self.name in _NATIVE_OPENERS:
            _hook_native_opener(writer, self.name)

    def noting_folder(entry: str) -> NoReturn:
        writer.note(Use.LOOKED_UP, entry)  # a folder of the import path that is missing is never listed
        raise ImportError  # which leaves the folder to the next hook

    loader.path_stats, loader.exec_module = noting_source, hooking_openers
    sys.path_hooks.insert(0, noting_folder)


def _hook_look_ups(writer: _Writer) -> None:
    """`exists`, `isfile`, `resolve` and the like end in these functions, which raise no audit event."""

    def noting(look_up: Callable[..., Any], path: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("dir_fd") is None:
            writer.note(Use.LOOKED_UP, path)
        return look_up(path, *arguments, **keywords)

    accessor = getattr(sys.modules["pathlib"], "_NormalAccessor", None)  # up to Python 3.10, it holds its own copies
    for name in ("stat", "lstat", "access", "readlink"):
        original = getattr(os, name)
        setattr(os, name, hooked := wraps(original)(partial(noting, original)))
        if getattr(accessor, name, None) is original:
            setattr(accessor, name, hooked)
        for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in supported:  # `shutil` asks
                supported.add(hooked)


def _hook_native_opener(writer: _Writer, module: str) -> None:
    name, default_mode = _NATIVE_OPENERS[module]
    if (opener := getattr(sys.modules.get(module), name, None)) is None:
        return
    initialize = opener.__init__

    @wraps(initialize)
    def noting(self: Any, *arguments: Any, **keywords: Any) -> None:
        file = arguments[0] if arguments else keywords.get("name", keywords.get("filename"))
        mode = arguments[1] if len(arguments) > 1 else keywords.get("mode", default_mode)
        writer.note(_use_of_mode(str(mode)), file)
        if initialize is not object.__init__:  # a compiled class does its work in `__new__`
            initialize(self, *arguments, **keywords)

    with suppress(TypeError):  # a compiled class may be closed to changes
        opener.__init__ = noting
