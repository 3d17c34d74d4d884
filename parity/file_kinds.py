"""Tell what a data file is from its contents, and refuse one that is too large.

Names mislead: Keras 2 wrote HDF5 into files named `.keras`, and a download
that failed keeps the name of the model that it was meant to be.
"""

from __future__ import annotations

import glob
import json
import re
import zipfile
from contextlib import suppress
from enum import Enum
from pathlib import Path

from parity.errors import CannotCheck, some

GIB = 2**30
DATA_LIMIT = 4 * GIB  # inputs or targets
MODEL_LIMIT = 64 * GIB  # a saved model or a checkpoint
CHECKPOINT_SUFFIX = ".index"
LFS_SIGNATURE = b"version https://git-lfs"
KERAS_MEMBERS = ("config.json", "metadata.json", "model.weights.h5")


class Kind(Enum):
    """Each value completes the sentence "it is ..."."""

    EMPTY = "empty"
    FOLDER = "a folder"
    SPECIAL = "not a regular file"
    SAVED_MODEL = "a TensorFlow SavedModel"
    HDF5 = "an HDF5 file"
    KERAS = "a Keras model"
    KERAS_FOLDER = "an unzipped Keras model"
    CHECKPOINT = "a TensorFlow checkpoint"
    JSON = "JSON text"
    TORCH = "a PyTorch checkpoint"
    TORCHSCRIPT = "a TorchScript program"
    PICKLE = "a pickle"
    SAFETENSORS = "a safetensors file"
    NPY = "a NumPy array"
    NPZ = "an archive of NumPy arrays"
    TEXT = "plain text"
    WORKBOOK = "a spreadsheet (save it as CSV)"
    ZIP = "some other zip archive"
    BROKEN_ZIP = "a truncated or damaged zip archive"
    LFS_POINTER = "a Git LFS pointer (`git lfs pull` fetches the real file)"
    MARKUP = "an HTML or XML page, perhaps from a download that failed"
    UNKNOWN = "in no format that parity reads"


_SIGNATURES = {
    b"\x89HDF\r\n\x1a\n": Kind.HDF5,
    b"\x93NUMPY": Kind.NPY,
    b"PK\x03\x04": Kind.ZIP,
    b"PK\x05\x06": Kind.ZIP,
    LFS_SIGNATURE: Kind.LFS_POINTER,
}
_FIRST_BYTES = {b"\x80": Kind.PICKLE, b"{": Kind.JSON, b"<": Kind.MARKUP}
_CHECKPOINT_END = bytes.fromhex("57fb808b247547db")
_TEXT = re.compile(rb"(\xff\xfe|\xfe\xff).*|[^\x00-\x08\x0e-\x19]*", re.DOTALL)  # only UTF-16 has control bytes


def kind_of(path: Path, limit: int) -> Kind:
    """Raises `CannotCheck` if the file cannot be opened, or holds more than `limit` bytes once unpacked."""
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        return Kind.SAVED_MODEL
    if all((path / name).is_file() for name in KERAS_MEMBERS):
        require_within(path, _size(files_behind(path)), limit)
        return Kind.KERAS_FOLDER
    if not path.is_file():
        return Kind.FOLDER if path.is_dir() else Kind.SPECIAL
    try:
        with path.open("rb") as file:
            head = file.read(64)
            file.seek(max(path.stat().st_size - len(_CHECKPOINT_END), 0))
            tail = file.read()
    except OSError as error:
        raise CannotCheck(f"{path.name} cannot be opened: {error.strerror}.") from error
    require_within(path, path.stat().st_size, limit)
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return _archive_kind(path, limit) if kind is Kind.ZIP else kind
    if head[4:9] == b"\0\0\0\0{":  # the top half of a 64-bit header length, then the header
        return Kind.SAFETENSORS
    if tail == _CHECKPOINT_END:
        require_within(path, _size(files_behind(path)), limit)
        return Kind.CHECKPOINT
    if not head:
        return Kind.EMPTY
    first = re.sub(rb"^\xef\xbb\xbf", b"", head).lstrip()[:1]  # after any byte order mark
    return _FIRST_BYTES.get(first, Kind.TEXT if _TEXT.fullmatch(head) else Kind.UNKNOWN)


def shards_of(index: Path) -> list[Path]:
    """The files that a `.weights.json` or a `.safetensors.index.json` lists. They must lie beside it."""
    try:
        listed = json.loads(index.read_bytes())["weight_map"].values()
        names = sorted({name for each in listed for name in (each if isinstance(each, list) else [each])})
        shards = [index.with_name(name) for name in names]  # this refuses a name with a folder in it
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CannotCheck(f"{index.name} is JSON text, but does not list shards of weights beside itself.") from error
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise CannotCheck(f"{index.name} lists shards that are not beside it: {some(missing)}.")
    require_within(index, _size(shards), MODEL_LIMIT)
    return shards


def files_behind(path: Path) -> list[Path]:
    """The files that hold what a path stands for: a Keras folder's, an index with its shards, or just the one."""
    if path.is_dir():
        inside = [*(path / name for name in KERAS_MEMBERS), *sorted(path.glob("assets/**/*"))]
        return [file for file in [*inside, *sorted(path.glob("variables/*"))] if file.is_file()]
    if path.suffix == CHECKPOINT_SUFFIX:
        return [path, *sorted(path.parent.glob(f"{glob.escape(path.stem)}.data-*"))]
    with suppress(CannotCheck, OSError):  # whoever loads it says what is wrong
        if path.suffix == ".json" and path.is_file():
            return [path, *shards_of(path)]
    return [path]


def wrong_kind(path: Path, kind: Kind, wanted: str) -> CannotCheck:
    return CannotCheck(f"{path.name} is {kind.value}. Expected {wanted}.")


def _archive_kind(path: Path, limit: int) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return Kind.BROKEN_ZIP
    require_within(path, sum(member.file_size for member in members), limit)
    names = {member.filename.rpartition("/")[2] for member in members}
    if {"config.json", "metadata.json"} <= names:
        return Kind.KERAS
    if names & {"workbook.xml", "content.xml"}:
        return Kind.WORKBOOK
    if "data.pkl" in names:
        return Kind.TORCHSCRIPT if "constants.pkl" in names else Kind.TORCH
    return Kind.NPZ if names and all(name.endswith(".npy") for name in names) else Kind.ZIP


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def require_within(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise CannotCheck(f"{path.name} holds {size / GIB:.1f} GiB, and the limit for it is {limit / GIB:g} GiB.")
