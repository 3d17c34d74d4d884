"""Change how modules are imported: the frameworks faster and quietly, and the user's code always afresh."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import PurePath
from typing import Any

from parity.blame import is_users


def is_installed(path: str | PurePath) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path).parts)


@contextmanager
def from_source() -> Iterator[None]:
    """Compile the user's modules anew. Cached bytecode misses an edit that keeps the file's size and second."""
    loader: Any = SourceFileLoader
    path_stats = loader.path_stats

    def stats_for_bytecode(self: Any, source: str) -> Any:
        if not is_installed(source) and is_users(source):
            raise OSError  # which tells the loader neither to read bytecode nor to write it
        return path_stats(self, source)

    loader.path_stats = stats_for_bytecode
    try:
        yield
    finally:
        loader.path_stats = path_stats


@contextmanager
def collector_paused() -> Iterator[None]:
    """An import makes a great many objects and frees few, so looking for garbage among them is wasted."""
    was_on, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_on:
            gc.enable()


@contextmanager
def hidden(packages: Iterable[str]) -> Iterator[None]:
    """Make these packages look uninstalled for now. They can be imported as usual afterwards."""
    absent = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


@contextmanager
def silenced() -> Iterator[None]:
    """Discard standard error. TensorFlow's libraries write to it as they load, whatever the log level."""
    saved = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
