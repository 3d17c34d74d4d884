"""What to write and where. This is light to import, so that a mistake costs no waiting."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from parity.atomic import why_not_replaceable
from parity.errors import CannotCheck, shown
from parity.report.report import Report


@dataclass(frozen=True)
class Request:
    path: Path
    torch_logits: bool = False
    force: bool = False
    name: str | None = None
    keras_side: Sequence[str] = ("--keras", "MODEL")  # the arguments that name the Keras model to `parity check`
    is_twin: bool = False  # a twin's `loss` asks for the training check, so it has one only if there are targets


@dataclass(frozen=True)
class Ported:
    report: Report
    files: list[Path]
    command: str  # it checks the files again


def require_room(path: Path, *, force: bool, others: Sequence[Path] = ()) -> None:
    if path.suffix != ".py":
        raise CannotCheck(f"A port is a Python file, so name it {path.stem}.py.")
    if not path.parent.is_dir():
        raise CannotCheck(f"Cannot write {shown(path)}: the folder {shown(path.parent)} does not exist.")
    for file in (path, path.with_suffix(".safetensors"), *others):
        if reason := why_not_replaceable(file):
            raise CannotCheck(f"Cannot write {shown(file)}: {reason}.")
        if not force and (file.exists() or file.is_symlink()):
            raise CannotCheck(f"{shown(file)} exists. Choose another name, or replace it with --force (force=True).")
