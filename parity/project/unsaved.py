"""Run edited texts in the place of the files that are saved, so that an edit is checked before it is written."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from typing import Any

from parity.project.imports import is_installed


@contextmanager
def in_place_of_files(unsaved: Iterable[tuple[str, bytes]]) -> Iterator[set[str]]:
    """Takes each text with its real path. Gives the real paths of the user's files that are loaded meanwhile."""
    loader: Any = SourceFileLoader
    get_code, get_data, texts = loader.get_code, loader.get_data, dict(unsaved)
    loaded: dict[str, str] = {}  # by the path that was asked for
    files: set[str] = set()

    def is_unsaved(path: str) -> bool:
        if path.endswith(".py") and path not in loaded and not is_installed(path):
            loaded[path] = os.path.realpath(path)
            files.add(loaded[path])
        return loaded.get(path) in texts

    def data(self: Any, path: str) -> Any:
        if not is_unsaved(path := str(path)):
            return get_data(self, path)
        linecache.cache[path] = (0, None, decode_source(texts[loaded[path]]).splitlines(keepends=True), path)
        return texts[loaded[path]]

    def code(self: Any, name: str) -> Any:
        # Cached bytecode is that of the saved file, and must be neither used nor replaced.
        return self.source_to_code(data(self, self.path), self.path) if is_unsaved(self.path) else get_code(self, name)

    loader.get_code, loader.get_data = code, data
    try:
        yield files
    finally:
        del loader.get_code, loader.get_data  # both are inherited
        for path in loaded:
            linecache.cache.pop(path, None)
