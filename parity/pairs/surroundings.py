"""Give each pair's code its own current folder, environment, warning filters and imported modules."""

import os
import sys
import warnings
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass
class _State:
    folder: Path = field(default_factory=Path.cwd)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    filters: list[Any] = field(default_factory=lambda: list(warnings.filters))

    def apply(self) -> None:
        if os.environ != self.environment:
            os.environ.clear()
            os.environ.update(self.environment)
        warnings.resetwarnings()
        warnings.filters.extend(self.filters)  # type: ignore[attr-defined]
        os.chdir(self.folder)


class Surroundings:
    """What the code changes inside a `with` block is undone at its end, and is back at the start of the next.

    The code starts in `root`. The modules that it imports from `folders` are its own, so a shared file that
    makes a setting as it is imported does so for every pair.
    """

    def __init__(self, root: Path) -> None:
        self.folders = [root]
        self._inside = _State(root)
        self._modules: dict[str, ModuleType] = {}

    def __enter__(self) -> None:
        self._outside, self._loaded = _State(), set(sys.modules)
        self._inside.apply()
        sys.modules.update(self._modules)

    def __exit__(self, *exception: object) -> None:
        # The code may have worked in a temporary folder that is now gone.
        self._inside = _State(Path.cwd() if _is_somewhere() else self.folders[0])
        self._outside.apply()
        self._modules = {name: sys.modules.pop(name) for name in self._own_modules()}

    def _own_modules(self) -> list[str]:
        """The modules of every new package that is the user's and that can safely be imported twice."""
        packages: dict[str, list[str]] = {}
        for name in sys.modules.keys() - self._loaded:
            packages.setdefault(name.partition(".")[0], []).append(name)
        return [
            name
            for package, names in packages.items()
            if package not in self._loaded and package not in sys.stdlib_module_names and self._is_own(names)
            for name in names
        ]

    def _is_own(self, names: list[str]) -> bool:
        files = [file for name in names if (file := getattr(sys.modules[name], "__dict__", {}).get("__file__"))]
        return bool(files) and all(map(self._is_source, files))

    def _is_source(self, file: str) -> bool:
        below = (Path(file).relative_to(folder) for folder in self.folders if Path(file).is_relative_to(folder))
        return not file.endswith(tuple(EXTENSION_SUFFIXES)) and any("site-packages" not in path.parts for path in below)


def _is_somewhere() -> bool:
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False
