r"""Read a SPEC: `file.py:name`, `package.module:name`, the path of a data file, or `data.npz:name` for a part of one.

Only the last colon can introduce a name, so a drive letter is part of the path.

>>> resolve(r"C:\my models\net.py:build", Path()).name
'build'
>>> resolve("zoo.small:Net", Path())
Code(source='zoo.small', name='Net')
>>> resolve("mnist.npz:x_train", Path()).name
'x_train'
>>> isinstance(resolve(r"C:\my models\net.keras", Path()), Path)
True
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath

from parity.errors import CannotCheck, shown
from parity.file_kinds import CHECKPOINT_SUFFIX

_WITH_MEMBERS = (".npz", ".pt", ".pth", ".safetensors", ".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Code:
    """A name in a Python file or module."""

    source: Path | str  # a file, or a module's dotted name
    name: str

    @property
    def stem(self) -> str:
        """The module's own name, without its folder or package."""
        return self.source.stem if isinstance(self.source, Path) else self.source.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{shown(self.source)}:{self.name}"


@dataclass(frozen=True)
class Member:
    """One array of an archive, or some columns of a table."""

    source: Path
    name: str

    @property
    def stem(self) -> str:
        return self.source.stem

    def __str__(self) -> str:
        return f"{shown(self.source)}:{self.name}"


def resolve(spec: str, root: Path) -> Code | Member | Path:
    """What the text refers to, whether or not that exists. A checkpoint's prefix refers to its index."""
    source, _, name = spec.rpartition(":")
    whole, file = path_of(spec, root), path_of(source, root)
    if os.path.isfile(index := f"{whole}{CHECKPOINT_SUFFIX}") and not os.path.isfile(whole):
        return Path(index)
    if os.path.exists(whole):
        return whole
    is_module = _is_dotted(source) and _is_dotted(name)
    # "data.csv:load" may also be a function in the package `data`.
    if source.lower().endswith(_WITH_MEMBERS) and (
        os.path.isfile(file) or not (is_module and _module_file(source, root))
    ):
        return Member(file, name)
    if source.lower().endswith(".py") and _is_dotted(name):
        return Code(file, name)
    return Code(source, name) if is_module else whole


def path_of(text: str, root: Path) -> Path:
    """A project's settings may have been written on Windows, with backslashes."""
    path = root / os.path.expanduser(text)
    is_literal = os.path.lexists(path) or PureWindowsPath(text).drive
    return path if is_literal else root / os.path.expanduser(text.replace("\\", "/"))


def file_and_member(found: Member | Path) -> tuple[Path, str | None]:
    return (found, None) if isinstance(found, Path) else (found.source, found.name)


def file_of(spec: str, root: Path) -> Path | None:
    """The file that a SPEC refers to, or None for a module that cannot be found without importing anything."""
    found = resolve(spec, root)
    source = found if isinstance(found, Path) else found.source
    return source if isinstance(source, Path) else _module_file(source, root)


def _module_file(name: str, root: Path) -> Path | None:
    package, *parts = name.split(".")
    module = PathFinder.find_spec(package, [str(root)])
    if module is None:
        with suppress(ValueError):  # it is loaded, and does not say where from
            module = find_spec(package)  # only a dotted name would import its parents
    for part in parts:
        module = module and PathFinder.find_spec(part, list(module.submodule_search_locations or ()))
    return Path(module.origin) if module and module.has_location and module.origin else None


def locate(spec: str, root: Path) -> Code | Member | Path:
    """Like `resolve`, but a wrong path is refused here, before any framework has been imported."""
    found = resolve(spec, root)
    path = found if isinstance(found, Path) else found.source
    if isinstance(path, Path) and not os.path.exists(path):
        neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise CannotCheck(f"{shown(path)} does not exist.{suggestion(path.name, neighbours)}")
    if isinstance(found, Path) and found.suffix == ".py":
        raise CannotCheck(f"Say which name in {shown(found)} to use, as in {shown(found)}:build")
    return found


def locate_code(spec: str, root: Path) -> Code:
    found = locate(spec, root)
    if not isinstance(found, Code):
        raise CannotCheck(
            f"{shown(str(found))} is not code. Give the PyTorch side as file.py:name or package.module:name, "
            "and a checkpoint with --torch-weights."
        )
    return found


def locate_file(spec: str, root: Path) -> Path:
    found = locate(spec, root)
    if isinstance(found, Code):
        raise CannotCheck(f"Weights come from a file, but {found} names code.")
    if isinstance(found, Member):
        raise CannotCheck(f"{found} names a part of a file, as only inputs and targets can. Give the whole file.")
    return found


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing."""
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(word, sorted(known), n=1))


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
