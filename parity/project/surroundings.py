"""Give each pair's code its own current folder, environment, warning filters, import path and modules."""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
import sysconfig
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from parity.frameworks import TITLES
from parity.project.imports import from_source, is_installed

_SHARED = ("__main__", "parity", *TITLES)  # wherever they were imported from
_STANDARD = getattr(sys, "stdlib_module_names", None) or {  # Python lists them only from 3.10
    module.name for module in pkgutil.iter_modules([sysconfig.get_path("stdlib")]) if module.name != "test"
}


@dataclass
class _State:
    folder: Path = field(default_factory=Path.cwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    filters: list[Any] = field(default_factory=lambda: list(warnings.filters))

    def apply(self) -> None:
        if os.environ != self.environment:
            os.environ.clear()
            os.environ.update(self.environment)
        warnings.resetwarnings()
        warnings.filters.extend(self.filters)  # type: ignore[attr-defined]
        sys.path[:] = self.path
        os.chdir(self.folder)


class Surroundings:
    """What the code changes inside a `with` block is undone at its end, and is back at the start of the next.

    The code starts in `root`. The modules that it imports from there, or from a folder that it adds to the import
    path, are its own, so a shared file that makes a setting as it is imported does so for every pair.
    """

    def __init__(self, root: Path) -> None:
        self._folders = [root]
        self._inside = _State(root, [str(root), *sys.path])
        self._modules: dict[str, ModuleType] = {}
        self._hooks = ExitStack()

    def __enter__(self) -> None:
        self._outside, self._loaded = _State(), set(sys.modules)
        self._hidden: dict[str, ModuleType] = {}
        self._inside.apply()
        for folder in self._folders:
            self._hide_namesakes(folder)
        sys.modules.update(self._modules)
        self._hooks.enter_context(from_source())

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()
        # The code may have worked in a temporary folder that is now gone.
        self._inside = _State(Path.cwd() if _current_folder_exists() else self._folders[0])
        for entry in self._inside.path:
            if entry not in self._outside.path and (folder := self._inside.folder / entry) not in self._folders:
                if is_installed(folder):  # a library added it as it was imported, and will not do so again
                    self._outside.path.append(entry)
                else:
                    self._folders.append(folder)
        self._outside.apply()
        self._modules = {name: sys.modules.pop(name) for name in self._own_modules()}
        sys.modules.update(self._hidden)

    def search(self, folder: Path) -> None:
        """Import from this folder first. Call it inside the block."""
        importlib.invalidate_caches()
        sys.path.insert(0, str(folder))
        self._folders.append(folder)
        self._hide_namesakes(folder)

    def _hide_namesakes(self, folder: Path) -> None:
        """Set aside loaded modules that share a name with one in this folder, or Python would reuse them."""
        for package in [name for name in self._loaded if "." not in name and name not in _STANDARD]:
            if package not in _SHARED and PathFinder.find_spec(package, [str(folder)]):
                names = _by_package(self._loaded).get(package, [])
                files = _sources(names)
                if not any(map(is_installed, files)) and not all(folder in file.parents for file in files):
                    self._hidden.update({name: sys.modules.pop(name) for name in names})
                    self._loaded -= set(names)

    def _own_modules(self) -> list[str]:
        """The modules of every new package that is the user's and that can safely be imported twice."""
        return [
            name
            for package, names in _by_package(sys.modules.keys() - self._loaded).items()
            if package not in self._loaded and (files := _sources(names)) and all(map(self._is_own, files))
            for name in names
        ]

    def _is_own(self, file: Path) -> bool:
        below = (file.relative_to(folder) for folder in self._folders if folder in file.parents)
        return not all(map(is_installed, below))


def _by_package(modules: Iterable[str]) -> dict[str, list[str]]:
    """The loaded ones among these modules, by top-level package, without the standard library."""
    packages: dict[str, list[str]] = {}
    for name in modules:
        if name in sys.modules and (package := name.partition(".")[0]) not in _STANDARD:
            packages.setdefault(package, []).append(name)
    return packages


def _sources(modules: list[str]) -> list[Path]:
    """The files of these modules, or none if one is compiled, since that cannot be imported twice."""
    files = [file for name in modules if (file := getattr(sys.modules[name], "__dict__", {}).get("__file__"))]
    return [] if any(file.endswith(tuple(EXTENSION_SUFFIXES)) for file in files) else list(map(Path, files))


def _current_folder_exists() -> bool:
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False
