"""A JSON text and its arrays in one safetensors file, in which any damage shows.

Each array is named by a hash of its type, shape and bytes, so equal arrays are stored once
and every name is a checksum. One more array holds the hash of the text. An array that shrinks enough is stored
deflated, and its name goes on with what it was: "HASH:bool:4:28".
"""

import hashlib
import json
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from parity.errors import CannotCheck
from parity.file_kinds import GIB, LFS_SIGNATURE
from parity.recording.data import Array

MAX_BYTES = 16 * GIB
MAX_HEADER_BYTES = 100_000_000  # what safetensors reads
KEY = "parity"  # the only metadata key, because safetensors writes several in no fixed order
CHECKSUM = "sha256"
DTYPES = {"bool", "float16", "float32", "float64", "complex64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_LEAST_DEFLATED = 1024  # bytes
_TRIED = 2**16  # bytes at the start of an array, which show whether it shrinks
_WORTHWHILE = 0.7  # weights shrink by less, and are quicker to read as they are


def check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise CannotCheck(
            f"{what} is over the limit of {MAX_BYTES / GIB:g} GiB for a recording;"
            " record fewer rows, or check the live model"
        )


class Writer:
    """Gathers arrays in a scratch file, because safetensors takes them all at once and they may not fit in memory."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._places: dict[str, tuple[tuple[int, ...], np.dtype, int]] = {}
        scratch.write(b"\0")  # an empty file cannot be mapped

    def store(self, array: Array) -> str:
        if array.dtype.name not in DTYPES:
            raise CannotCheck(f"a recording cannot hold arrays of type {array.dtype.name}; check the live model")
        check_size(array.nbytes, f"an array of shape {array.shape}")
        array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        if (deflated := _deflated(array)) is None:
            name = _name(array)
        else:
            name, array = ":".join([_name(deflated), array.dtype.name, *map(str, array.shape)]), deflated
        if name not in self._places:
            check_size(self._scratch.tell() + array.nbytes, "what was recorded")
            self._places[name] = (array.shape, array.dtype, self._scratch.tell())
            self._scratch.write(_bytes(array))
        return name

    def save(self, text: str, path: Path) -> None:
        self._scratch.flush()
        data = np.memmap(self._scratch, mode="r")
        arrays: dict[str, Array] = {
            name: np.ndarray(shape, dtype, data, offset) for name, (shape, dtype, offset) in self._places.items()
        }
        arrays[CHECKSUM] = _checksum(text)
        try:
            save_file(arrays, path, {KEY: text})
        except SafetensorError as error:
            raise OSError(str(error)) from error


class Reader:
    """Raises `ValueError` for damage, and `CannotCheck` for a file that is something else."""

    def __init__(self, path: Path) -> None:
        _check_frame(path)
        try:
            # Not mapped: pages that were read would count as memory in use until the file is closed.
            self._file = safe_open(path, "numpy", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"its header is not valid ({error})") from error
        metadata = self._file.metadata() or {}
        if KEY not in metadata:
            raise CannotCheck(f"{path} is a safetensors file, but not a recording; `parity record` writes one")
        self.text: str = metadata[KEY]

    def load(self, name: str) -> Array:
        return _inflated(self._stored(name), _blank_named(name)) if ":" in name else self._stored(name)

    def _stored(self, name: str) -> Array:
        try:
            return self._file.get_tensor(name)
        except (SafetensorError, TypeError, AttributeError) as error:  # the last two: a type that NumPy lacks
            raise ValueError(f"array {name!r} cannot be read ({error})") from error

    def verify(self) -> dict[str, Array]:
        """Check every byte, one array at a time. Returns a blank for each, which has its shape and takes no memory."""
        if self.load(CHECKSUM).tobytes() != _checksum(self.text).tobytes():
            raise ValueError("its description does not match its checksum")
        blanks = {}
        for name in sorted(set(self._file.keys()) - {CHECKSUM}):
            array = self._stored(name)
            if _name(array) != name.partition(":")[0]:
                raise ValueError(f"an array of shape {array.shape} does not match its checksum")
            blanks[name] = _blank_named(name) if ":" in name else _blank(array.dtype, array.shape)
        return blanks


def starts_like_recording(path: Path) -> bool:
    """Whether the file is a recording, perhaps a damaged one, or a Git LFS pointer to one."""
    with path.open("rb") as file:
        start = file.read(64)
    return f'"__metadata__":{{"{KEY}":'.encode() in start or (
        start.startswith(LFS_SIGNATURE) and path.suffix == ".parity"
    )


def _check_frame(path: Path) -> None:
    """Name the usual accidents, which safetensors reports only as a bad header."""
    size = path.stat().st_size
    check_size(size, str(path))
    with path.open("rb") as file:
        start = file.read(64)
        if start.startswith(LFS_SIGNATURE):
            raise CannotCheck(f"{path} is a Git LFS pointer, not the recording itself; run `git lfs pull`")
        if size == 0:
            raise ValueError("it is empty")
        header_size = int.from_bytes(start[:8], "little")
        if b'{"' not in start[7:12]:  # converted line endings can move the header by a byte or two
            raise CannotCheck(f"{path} is not a recording, or its start is damaged; `parity record` writes one")
        if header_size > MAX_HEADER_BYTES:
            raise ValueError("the length of its header is wrong")
        if 8 + header_size > size:
            raise ValueError("it ends inside its header, so it was cut short")
        file.seek(8)
        header = file.read(header_size)
    try:
        ends = [entry["data_offsets"][1] for name, entry in json.loads(header).items() if name != "__metadata__"]
        excess = size - (8 + header_size + max(ends, default=0))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError("its header is not valid") from error
    if excess > 0:
        raise ValueError(f"it is {excess:,} bytes too long, as when git converts line endings")
    if excess < 0:
        raise ValueError(f"it is {-excess:,} bytes too short: it was cut short, or git converted line endings")


def _deflated(array: Array) -> Array | None:
    start = _bytes(array)[:_TRIED]
    if len(start) < _LEAST_DEFLATED or len(zlib.compress(start, 1)) > _WORTHWHILE * len(start):
        return None
    return np.frombuffer(zlib.compress(_bytes(array)), np.uint8)


def _inflated(stored: Array, like: Array) -> Array:
    try:
        data = zlib.decompressobj().decompress(_bytes(stored), like.nbytes + 1)
    except zlib.error as error:
        raise ValueError(f"an array of shape {like.shape} cannot be inflated") from error
    return np.frombuffer(data, like.dtype).reshape(like.shape).copy()


def _blank_named(name: str) -> Array:
    """Zeros with the type and the shape that the name of a deflated array gives."""
    _, dtype, *sizes = name.split(":")
    shape = list(map(int, sizes))
    if dtype not in DTYPES or not 0 < math.prod(shape) * np.dtype(dtype).itemsize <= MAX_BYTES:
        raise ValueError(f"the name of the array {name!r} is not valid")
    return _blank(np.dtype(dtype), shape)


def _blank(dtype: np.dtype, shape: Sequence[int]) -> Array:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _name(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    digest.update(_bytes(array))
    return digest.hexdigest()[:24]


def _checksum(text: str) -> Array:
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8)
