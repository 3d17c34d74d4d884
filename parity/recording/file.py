"""Save a recording to a file, and read it back with no framework.

The same recording gives the same bytes. Opening a file checks all of it; after
that, arrays are read when their pass is asked for. Passes go in and come out as they are: `recomputing/` leaves
values out of them, and puts those back.
"""

import filecmp
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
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


class _Unchanged(Exception):
    """It ends the writing before the old file is replaced."""


def write(
    recording: Recording,
    path: str | os.PathLike[str],
    sources: dict[str, Source] | None = None,
    is_as_good: Callable[["FileRecording", "FileRecording"], bool] = lambda old, new: False,
) -> bool:
    """Write all of `recording`, or leave `path` as it was. Only another recording is ever replaced.

    Returns False if the old file stays, because it has the same bytes as the new one or `is_as_good`.
    """
    with _refusing(old := Path(path)):
        if old.is_file() and old.stat().st_size and not starts_like_recording(old):
            raise CannotCheck(
                f"cannot write {path}: it exists and is not a recording; choose another name, or delete it first"
            )
    values = sum(math.prod(weight.shape) for weight in recording.outline.weights)
    check_size(2 * values, f"a model of {values:,} parameters")  # at half precision, the least that it can take
    with suppress(_Unchanged), atomic_path(path) as temporary:
        _save(recording, sources or {}, temporary)
        # People delete their Keras code once they have this file, so prove now that it can be read.
        try:
            new = _open(temporary)
        except ValueError as error:
            raise CannotCheck(f"cannot write {path}: it would not be a valid recording, since {error}") from error
        with suppress(CannotCheck, FileNotFoundError):  # there is no old file, or a damaged one
            if filecmp.cmp(old, temporary, shallow=False) or is_as_good(read(old), new):
                raise _Unchanged
        del new  # Windows cannot rename an open file
        return True
    return False


def _save(recording: Recording, sources: dict[str, Source], path: Path) -> None:
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        writer = Writer(scratch)
        text = json.dumps(encode(recording, sources, writer.store), separators=(",", ":"))
        description = writer.store(np.frombuffer(text.encode(), np.uint8))  # as an array, it is deflated
        writer.save(json.dumps({"version": FORMAT, "description": description}), path)


def read(path: str | os.PathLike[str]) -> "FileRecording":
    """Open a recording, or raise `CannotCheck` with what is wrong with the file."""
    with _refusing(Path(path)):
        return _open(Path(path))


class FileRecording:
    def __init__(self, path: Path, reader: Reader, tree: dict[str, Any], contents: Contents) -> None:
        self.path, self._reader, self._tree = path, reader, tree
        self.outline, self.sources = contents.outline, contents.sources

    def weight(self, index: int) -> Array:
        return self._decode(self._tree["weights"][index], np.ndarray)

    def probes(self, drawn: Sequence[int] = ()) -> Iterator[Pass]:
        self._refuse_other_weights(drawn or None)
        return (self._decode(tree, Pass) for tree in self._tree["probes"])

    def aimed(self, leads: Leads) -> Iterator[Pass]:
        return iter(())

    def runs(self, weights: Sequence[Array] | None = None) -> Iterator[Pass]:
        self._refuse_other_weights(weights)
        return (self._decode(tree, Pass) for tree in self._tree["runs"])

    def training(self, weights: Sequence[Array] | None = None) -> Training | None:
        self._refuse_other_weights(weights)
        return None if self._tree["training"] is None else self._decode(self._tree["training"], Training)

    def blueprint(self) -> Blueprint:
        if self._tree.get("blueprint") is None:
            raise CannotCheck(
                f"{self.path} does not hold what a port is written from. Give the Keras model, or record it again."
            )
        return self._decode(self._tree["blueprint"], Blueprint)

    def is_made_like(self, other: "FileRecording") -> bool:
        """Whether both have the same format, weights and programs. An array's name is a hash of its values."""
        keys = ("version", "weights", "programs", "blueprint")
        first, second = ([each._tree.get(key) for key in keys] for each in (self, other))
        return json.dumps(first) == json.dumps(second)

    def _decode(self, tree: Any, kind: type[T]) -> T:
        with _refusing(self.path):
            return decode(tree, kind, self._reader.load, self._tree.get("programs"))

    def _refuse_other_weights(self, weights: object) -> None:
        if weights is not None:
            raise CannotCheck(
                f"{self.path} is a recording, so PyTorch's weights cannot be run on its Keras side;"
                ' use weights "keras" or "own", or check the live Keras model'
            )


def _open(path: Path) -> FileRecording:
    reader = Reader(path)
    tree = _parsed(reader.text)
    version = tree.get("version")
    if not isinstance(version, int) or version < 1:
        raise ValueError("it has no format version")
    if version > FORMAT:
        raise CannotCheck(
            f"{path} has the newer recording format {version}, and this release reads up to format {FORMAT};"
            " upgrade keras-torch-parity"
        )
    blanks = reader.verify()
    if version > 2:  # the description has moved from the header into an array
        tree = _parsed(reader.load(str(tree.get("description"))).tobytes()) | tree
    needs = tree.get("needs", [])
    if not isinstance(needs, list):
        raise ValueError("its list of needed features is not a list")
    if unknown := sorted(set(map(str, needs)) - FEATURES):
        raise CannotCheck(f"{path} uses {unknown[0]!r}, which this release cannot read; upgrade keras-torch-parity")
    try:
        tree = from_format_1(tree, blanks) if version == 1 else tree
        contents = decode({**tree, "programs": None}, Contents, blanks.__getitem__, tree.get("programs"))
    except KeyError as error:
        raise ValueError(f"array {error} is missing") from error
    validate(contents)
    return FileRecording(path, reader, tree, contents)


def _parsed(text: str | bytes) -> dict[str, Any]:
    try:
        tree = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError("its description is not valid JSON") from error
    return tree if isinstance(tree, dict) else {}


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
