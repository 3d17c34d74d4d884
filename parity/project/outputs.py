"""The files that a run writes: what a name stands for, and whether it is safe to write there."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from parity.atomic import why_not_replaceable
from parity.errors import CannotCheck, shown
from parity.file_kinds import MODEL_LIMIT, Kind, kind_of
from parity.report.data import Weights

TORCH_FORMATS = (".safetensors", ".pt", ".pth")
KERAS_FORMATS = (".keras", ".weights.h5")


def converted_from(path: Path) -> Weights:
    """Whose weights go into a file of this name."""
    if path.name.endswith(TORCH_FORMATS):
        return "keras"
    if path.name.endswith(KERAS_FORMATS):
        return "torch"
    raise CannotCheck(
        f"The name {path.name} does not say what to write. End it with {', '.join(TORCH_FORMATS)} "
        f"for PyTorch, or {', '.join(KERAS_FORMATS)} for Keras."
    )


def require_writable(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Find out before the work, not after it, that its result has nowhere to go."""
    existing = [path for path in inputs if path.exists()]
    targets = [Path(os.path.realpath(output)) for output in outputs]
    for output, target in zip(outputs, targets, strict=True):
        if not target.parent.is_dir():
            raise CannotCheck(f"Cannot write {shown(output)}: the folder {shown(target.parent)} does not exist.")
        if reason := why_not_replaceable(output):
            raise CannotCheck(f"Cannot write {shown(output)}: {reason}.")
        if output.exists() and any(output.samefile(path) for path in existing):
            raise CannotCheck(f"{shown(output)} is one of the inputs, and would be overwritten. Choose another name.")
        if targets.count(target) > 1:
            raise CannotCheck(f"{shown(output)} is named for two outputs. Give each its own file.")


def require_replaceable_by_report(report: Path) -> None:
    """A slip such as `--json model.keras` must not cost a model, data or code, whichever pair it belongs to."""
    if report.exists() and kind_of(report, MODEL_LIMIT) not in (Kind.EMPTY, Kind.JSON, Kind.MARKUP):
        raise CannotCheck(f"{shown(report)} exists and is not a report. Choose another name, or delete it first.")
