"""Run edited texts in the place of the files that are saved, so that an edit is checked before it is written."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from typing import Any


@contextmanager
def in_place_of_files(texts: Mapping[str, bytes]) -> Iterator[set[str]]:
    """`texts` are by real path. Gives the real paths of the source files that are loaded meanwhile."""
    loader: Any = SourceFileLoader
    get_code, get_data, loaded = loader.get_code, loader.get_data, set()

    def data(self: Any, path: str) -> Any:
        if not str(path).endswith(".py"):
            return get_data(self, path)
        loaded.add(real := os.path.realpath(path))
        if real not in texts:
            return get_data(self, path)
        shown.append(str(path))
        linecache.cache[str(path)] = (0, None, decode_source(texts[real]).splitlines(keepends=True), str(path))
        return texts[real]

    def code(self: Any, name: str) -> Any:
        loaded.add(real := os.path.realpath(self.path))
        # Cached bytecode is that of the saved file, and must neither be used nor be replaced.
        return self.source_to_code(data(self, self.path), self.path) if real in texts else get_code(self, name)

    shown: list[str] = []
    loader.get_code, loader.get_data = code, data
    try:
        yield loaded
    finally:
        del loader.get_code, loader.get_data  # both are inherited
        for path in shown:
            linecache.cache.pop(path, None)
