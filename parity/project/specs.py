r"""Read a SPEC: `file.py:name`, `package.module:name`, or the path of a data file.

Only the last colon can introduce a name, so a drive letter is part of the path.

>>> resolve(r"C:\my models\net.py:build", Path()).name
'build'
>>> resolve("zoo.small:Net", Path())
Code(source='zoo.small', name='Net')
>>> isinstance(resolve(r"C:\my models\net.keras", Path()), Path)
True
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from parity.errors import CannotCheck, shown


@dataclass(frozen=True)
class Code:
    source: Path | str  # a file, or a module's dotted name
    name: str

    @property
    def stem(self) -> str:
        """The module's own name, without its folder or package."""
        return self.source.stem if isinstance(self.source, Path) else self.source.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{shown(self.source)}:{self.name}"


def resolve(spec: str, root: Path) -> Code | Path:
    """What the text refers to, whether or not that exists."""
    source, _, name = spec.rpartition(":")
    whole = root / os.path.expanduser(spec)
    if _is_dotted(name) and not os.path.exists(whole):
        if source.lower().endswith(".py"):
            return Code(root / os.path.expanduser(source), name)
        if _is_dotted(source):
            return Code(source, name)
    return whole


def file_of(spec: str, root: Path) -> Path | None:
    """The file that a SPEC refers to, or None for a module that cannot be found without importing anything."""
    found = resolve(spec, root)
    source = found.source if isinstance(found, Code) else found
    if isinstance(source, Path):
        return source
    package, *parts = source.split(".")
    module = PathFinder.find_spec(package, [str(root)])
    if module is None:
        with suppress(ValueError):  # it is loaded, and does not say where from
            module = find_spec(package)  # only a dotted name would import its parents
    for part in parts:
        module = module and PathFinder.find_spec(part, list(module.submodule_search_locations or ()))
    return Path(module.origin) if module and module.has_location and module.origin else None


def locate(spec: str, root: Path) -> Code | Path:
    """Like `resolve`, but a wrong path is refused here, before any framework has been imported."""
    found = resolve(spec, root)
    path = found.source if isinstance(found, Code) else found
    if isinstance(path, Path) and not os.path.exists(path):
        neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise CannotCheck(f"{shown(path)} does not exist.{suggestion(path.name, neighbours)}")
    if isinstance(found, Path) and found.suffix == ".py":
        raise CannotCheck(f"Say which name in {shown(found)} to use, as in {shown(found)}:build")
    return found


def locate_code(spec: str, root: Path) -> Code:
    found = locate(spec, root)
    if isinstance(found, Path):
        raise CannotCheck(
            f"{shown(found)} is not code. Give the PyTorch side as file.py:name or package.module:name, "
            "and a checkpoint with --torch-weights."
        )
    return found


def locate_file(spec: str, root: Path) -> Path:
    found = locate(spec, root)
    if isinstance(found, Code):
        raise CannotCheck(f"Weights come from a file, but {found} names code.")
    return found


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing."""
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(word, sorted(known), n=1))


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
