"""Save a recording to a file, and read it back with no framework.

The same recording gives the same bytes. Opening a file checks all of it; after
that, arrays are read when their pass is asked for.
"""

import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from parity.atomic import atomic_path
from parity.errors import CannotCheck
from parity.recording.blueprint import Blueprint
from parity.recording.container import Reader, Writer, check_size, starts_like_recording
from parity.recording.contents import Contents, Source, decode, encode, validate
from parity.recording.data import FORMAT, Array, Leads, Pass, Recording, Training
from parity.recording.migration import from_format_1

T = TypeVar("T")

# The optional parts of the format that this release understands, among those that a reader must not ignore.
FEATURES: frozenset[str] = frozenset({"training probes"})


def write(recording: Recording, path: str | os.PathLike[str], sources: dict[str, Source] | None = None) -> None:
    """Write all of `recording`, or leave `path` as it was. Only another recording is ever replaced."""
    with _refusing(old := Path(path)):
        if old.is_file() and old.stat().st_size and not starts_like_recording(old):
            raise CannotCheck(
                f"cannot write {path}: it exists and is not a recording; choose another name, or delete it first"
            )
    values = sum(math.prod(weight.shape) for weight in recording.outline.weights)
    check_size(2 * values, f"a model of {values:,} parameters")  # at half precision, the least that it can take
    with atomic_path(path) as temporary, tempfile.TemporaryFile(dir=temporary.parent) as scratch:
        writer = Writer(scratch)
        tree = {"version": FORMAT, **encode(recording, sources or {}, writer.store)}
        if tree["training"] is not None:
            tree.setdefault("needs", []).append("training probes")
        writer.save(json.dumps(tree, separators=(",", ":")), temporary)
        # People delete their Keras code once they have this file, so prove now that it can be read.
        try:
            _open(temporary)
        except ValueError as error:
            raise CannotCheck(f"cannot write {path}: it would not be a valid recording, since {error}") from error


def read(path: str | os.PathLike[str]) -> "FileRecording":
    """Open a recording, or raise `CannotCheck` with what is wrong with the file."""
    with _refusing(Path(path)):
        return _open(Path(path))


class FileRecording:
    def __init__(self, path: Path, reader: Reader, tree: dict[str, Any], contents: Contents) -> None:
        self._path, self._reader, self._tree = path, reader, tree
        self.outline, self.sources = contents.outline, contents.sources

    def weight(self, index: int) -> Array:
        return self._decode(self._tree["weights"][index], np.ndarray)

    def probes(self, drawn: Sequence[int] = ()) -> Iterator[Pass]:
        self._refuse(drawn or None)
        return (self._decode(tree, Pass) for tree in self._tree["probes"])

    def aimed(self, leads: Leads) -> Iterator[Pass]:
        return iter(())

    def runs(self, weights: Sequence[Array] | None = None) -> Iterator[Pass]:
        self._refuse(weights)
        return (self._decode(tree, Pass) for tree in self._tree["runs"])

    def training(self, weights: Sequence[Array] | None = None) -> Training | None:
        self._refuse(weights)
        return None if self._tree["training"] is None else self._decode(self._tree["training"], Training)

    def blueprint(self) -> Blueprint:
        if self._tree.get("blueprint") is None:
            raise CannotCheck(
                f"{self._path} does not hold what a port is written from. Give the Keras model, or record it again."
            )
        return self._decode(self._tree["blueprint"], Blueprint)

    def _decode(self, tree: Any, kind: type[T]) -> T:
        with _refusing(self._path):
            return decode(tree, kind, self._reader.load, self._tree.get("programs"))

    def _refuse(self, weights: object) -> None:
        if weights is not None:
            raise CannotCheck(
                f"{self._path} is a recording, so PyTorch's weights cannot be run on its Keras side;"
                ' use weights "keras" or "own", or check the live Keras model'
            )


def _open(path: Path) -> FileRecording:
    reader = Reader(path)
    try:
        tree = json.loads(reader.text)
    except json.JSONDecodeError as error:
        raise ValueError("its description is not valid JSON") from error
    version = tree.get("version") if isinstance(tree, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError("it has no format version")
    if version > FORMAT:
        raise CannotCheck(
            f"{path} has the newer recording format {version}, and this release reads up to format {FORMAT};"
            " upgrade keras-torch-parity"
        )
    stand_ins = reader.verify()
    needs = tree.get("needs", [])
    if not isinstance(needs, list):
        raise ValueError("its list of needed features is not a list")
    if unknown := sorted(set(map(str, needs)) - FEATURES):
        raise CannotCheck(f"{path} uses {unknown[0]!r}, which this release cannot read; upgrade keras-torch-parity")
    try:
        tree = from_format_1(tree, stand_ins) if version == 1 else tree
        contents = decode({**tree, "programs": None}, Contents, stand_ins.__getitem__, tree.get("programs"))
    except KeyError as error:
        raise ValueError(f"array {error} is missing") from error
    validate(contents)
    return FileRecording(path, reader, tree, contents)


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotCheck(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise CannotCheck(
            f"{path} is damaged: {error}. Restore it or record it again;"
            " the line `*.parity binary` in .gitattributes keeps git from changing it"
        ) from error
