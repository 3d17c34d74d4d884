"""Open a file that PyTorch or safetensors wrote. No code from the file is run."""

import argparse
import datetime
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch

from parity.errors import CannotCheck, summary
from parity.file_kinds import MODEL_LIMIT, Kind, kind_of, shards_of, wrong_kind
from parity.recording.data import Array

_WANTED = "a state dict in a .pt, .pth, .ckpt or .safetensors file, or the index of its shards"
_IN_A_FOLDER = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin")
_SAVE_AGAIN = "If you trust the file, load it yourself and save only the weights: torch.save(model.state_dict(), path)."


class Unread:
    """Takes the place of a NumPy array. NumPy's own constructor could be made to read a file's bytes as pointers."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


_NUMPY_CORES = ("numpy.core.multiarray", "numpy._core.multiarray")
# Training scripts often save their arguments, a best score and their versions beside the weights. These hold only data.
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    SimpleNamespace,
    datetime.date,
    datetime.datetime,
    datetime.timedelta,
    datetime.timezone,
    torch.torch_version.TorchVersion,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["All"]},
    *((np.float64().__reduce__()[0], f"{core}.scalar") for core in _NUMPY_CORES),
    *((Unread, name) for name in ("numpy.ndarray", *(f"{core}._reconstruct" for core in _NUMPY_CORES))),
    *(
        (pure, f"{module}.{name}")  # a pure path can be made on any system, and touches no file
        for pure in (PurePosixPath, PureWindowsPath)
        for name in (pure.__name__, pure.__name__.removeprefix("Pure"))
        for module in ("pathlib", "pathlib._local")
    ),
]


def read_checkpoint(path: Path) -> object:
    """What a file holds, or all the shards that an index lists. A folder stands for the one checkpoint in it."""
    kind = kind_of(path, MODEL_LIMIT)
    if kind is Kind.FOLDER:
        found = next(filter(None, (list(path.glob(pattern)) for pattern in _IN_A_FOLDER)), [])
        if len(found) == 1 and found[0].is_file():
            return read_checkpoint(found[0])
    if kind is not Kind.JSON:
        return _read(path)
    state: dict[str, Any] = {}
    for shard in shards_of(path):
        part = _read(shard)
        if not isinstance(part, Mapping) or part.keys() & state.keys():
            raise CannotCheck(f"{shard.name} does not belong with the other shards that {path.name} lists.")
        state.update(part)
    return state


def read_tensors(path: Path, member: str | None) -> dict[str, Array]:
    """Data: one tensor, or a list or a dict of them. Those without names get NumPy's, such as "arr_0".

    If the file has `member`, it may hold anything else as well.
    """
    saved = _read(path)
    items = saved if isinstance(saved, list | tuple) else [saved]
    named = saved if isinstance(saved, Mapping) else {f"arr_{n}": item for n, item in enumerate(items)}
    named = {member: named[member]} if member in named else named
    arrays = {}
    for name, item in named.items():
        if not isinstance(item, torch.Tensor):
            what = "NumPy array" if isinstance(item, Unread) else type(item).__name__
            raise CannotCheck(f"{path.name} holds a {what}, which is not a tensor. Name one as in {path.name}:x.")
        arrays[str(name)] = _array(item)
    return arrays


def _array(tensor: torch.Tensor) -> Array:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
    return (tensor.float() if is_narrow else tensor).to_dense().numpy(force=True)


def _read(path: Path) -> object:
    kind = kind_of(path, MODEL_LIMIT)
    if kind not in (Kind.SAFETENSORS, Kind.TORCH, Kind.PICKLE):
        raise wrong_kind(path, kind, _WANTED)
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            if kind is Kind.SAFETENSORS:
                return safetensors.torch.load_file(path)
            # An open file, because torch.load would go by the suffix of a path.
            with path.open("rb") as file, torch.serialization.safe_globals(_PLAIN_DATA):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise CannotCheck(f"{path.name} {_reason(error, ' '.join(str(each.message) for each in said))}") from error


def _reason(error: Exception, warned: str) -> str:
    if not isinstance(error, pickle.UnpicklingError):
        return f"is truncated, damaged or not a checkpoint: {summary(error)}"
    cause = error.__context__ or error  # PyTorch wraps it in advice to turn the safe loading off
    if named := re.search(r"GLOBAL (\S+)", str(cause)):
        return f"holds a pickled {named[1]}, and loading that could run code. {_SAVE_AGAIN}"
    if protocol := re.search(r"pickle protocol (\d+)", warned):
        return f"was saved with pickle protocol {protocol[1]}, and PyTorch's safe loader reads only 2. {_SAVE_AGAIN}"
    return f"holds something that PyTorch's safe loader refuses ({summary(cause)}). {_SAVE_AGAIN}"
