"""Find the folders that may hold pairs, without parsing anything.

The pytest plugin imports this module in every project, so it imports nothing that pytest has not.
"""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

TWIN_FOLDERS = ("models_torch", "models_keras")
SETTINGS_FILE = "pyproject.toml"

# Hidden folders, and those that hold built copies or other people's code.
_SKIPPED = (".*", "__pycache__", "*.egg", "build", "dist", "node_modules", "site-packages", "venv")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def may_list_pairs(path: Path) -> bool:
    """Whether this is a settings file that mentions parity. Naming the package as a dependency does not count."""
    if path.name != SETTINGS_FILE or not os.path.isfile(path):
        return False
    return not os.access(path, os.R_OK) or bool(re.search(rb"(?<![\w-])parity", path.read_bytes()))


def pair_locations(folder: Path) -> list[Path]:
    """The twin folders and the settings file that this folder has."""
    locations = [folder / name for name in TWIN_FOLDERS if os.path.isdir(folder / name)]
    return [*locations, folder / SETTINGS_FILE] if may_list_pairs(folder / SETTINGS_FILE) else locations


def projects_above(start: Path) -> Iterator[Path]:
    """The folders at or above `start` that may hold pairs, nearest first, as far as the top of its repository."""
    for folder in (start, *start.parents):
        if pair_locations(folder):
            yield folder
        if os.path.exists(folder / ".git"):
            return


def projects_below(top: Path, skipped: Sequence[str] = ()) -> Iterator[Path]:
    """The folders at or below `top` that may hold pairs. `skipped` has patterns for the names or paths to leave out."""
    for folder, children, files in os.walk(top):
        if (SETTINGS_FILE in files or any(name in children for name in TWIN_FOLDERS)) and pair_locations(Path(folder)):
            yield Path(folder)
        children[:] = sorted(name for name in children if is_searched(os.path.join(folder, name), skipped))


def is_searched(folder: str, skipped: Sequence[str] = ()) -> bool:
    """Whether a folder may hold the user's own files."""
    if _matches(*os.path.split(folder), (*_SKIPPED, *skipped)):
        return False
    return not any(os.path.lexists(os.path.join(folder, mark)) for mark in _ENVIRONMENT_MARKS)


def _matches(folder: str, name: str, patterns: Sequence[str]) -> bool:
    return any(
        fnmatch(os.path.join(folder, name), os.path.join("*", pattern)) if os.sep in pattern else fnmatch(name, pattern)
        for pattern in patterns
    )
