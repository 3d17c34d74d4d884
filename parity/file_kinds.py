"""Tell what a data file is from its contents, and refuse one that is too large.

Names mislead: Keras 2 wrote HDF5 into files named `.keras`, and a download
that failed keeps the name of the model that it was meant to be.
"""

import zipfile
from enum import Enum
from pathlib import Path

from parity.errors import CannotCheck

GIB = 2**30
DATA_LIMIT = 4 * GIB  # inputs or targets
MODEL_LIMIT = 64 * GIB  # a saved model or a checkpoint


class Kind(Enum):
    """Each value completes the sentence "it is ..."."""

    EMPTY = "empty"
    FOLDER = "a folder"
    SPECIAL = "not a regular file"
    SAVED_MODEL = "a TensorFlow SavedModel"
    HDF5 = "an HDF5 file"
    KERAS = "a Keras model"
    JSON = "JSON text"
    TORCH = "a PyTorch checkpoint"
    TORCHSCRIPT = "a TorchScript program"
    PICKLE = "a pickle"
    SAFETENSORS = "a safetensors file"
    NPY = "a NumPy array"
    NPZ = "an archive of NumPy arrays"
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
    b"version https://git-lfs": Kind.LFS_POINTER,
}
_FIRST_BYTES = {b"\x80": Kind.PICKLE, b"{": Kind.JSON, b"<": Kind.MARKUP}


def kind_of(path: Path, limit: int) -> Kind:
    """Raises `CannotCheck` if the file cannot be opened, or holds more than `limit` bytes once unpacked."""
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        return Kind.SAVED_MODEL
    if not path.is_file():
        return Kind.FOLDER if path.is_dir() else Kind.SPECIAL
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise CannotCheck(f"{path.name} cannot be opened: {error.strerror}.") from error
    _require_within(path, path.stat().st_size, limit)
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return _archive_kind(path, limit) if kind is Kind.ZIP else kind
    if head[4:9] == b"\0\0\0\0{":  # the top half of a 64-bit header length, then the header
        return Kind.SAFETENSORS
    first = head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1]
    return _FIRST_BYTES.get(first, Kind.UNKNOWN) if head else Kind.EMPTY


def wrong_kind(path: Path, kind: Kind, wanted: str) -> CannotCheck:
    return CannotCheck(f"{path.name} is {kind.value}. Expected {wanted}.")


def _archive_kind(path: Path, limit: int) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return Kind.BROKEN_ZIP
    _require_within(path, sum(member.file_size for member in members), limit)
    names = {member.filename.rpartition("/")[2] for member in members}
    if {"config.json", "metadata.json"} <= names:
        return Kind.KERAS
    if "data.pkl" in names:
        return Kind.TORCHSCRIPT if "constants.pkl" in names else Kind.TORCH
    return Kind.NPZ if names and all(name.endswith(".npy") for name in names) else Kind.ZIP


def _require_within(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise CannotCheck(f"{path.name} holds {size / GIB:.1f} GiB, and the limit for it is {limit / GIB:g} GiB.")
