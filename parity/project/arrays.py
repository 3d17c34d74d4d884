"""Read inputs or targets from `.npy` and `.npz` files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parity.errors import CannotCheck, some, summary
from parity.file_kinds import DATA_LIMIT, Kind, kind_of, wrong_kind
from parity.project.specs import suggestion
from parity.recording.data import Array


def read_arrays(path: Path, member: str | None = None) -> Array | list[Array] | dict[str, Array]:
    kind = kind_of(path, DATA_LIMIT)
    if kind not in (Kind.NPY, Kind.NPZ):
        raise wrong_kind(path, kind, "a .npy, .npz, .csv, .pt or .safetensors file, or file.py:name")
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            archive = loaded if kind is Kind.NPZ else {"arr_0": loaded}
            # The other members are left unread, as they may be large, or pickled.
            found = {name: archive[name] if member in (None, name) else b"" for name in archive}
    except Exception as error:
        if "allow_pickle" in str(error):
            raise CannotCheck(
                f"{path.name} holds pickled Python objects, and loading those could run code. "
                "Save arrays of numbers, or text as np.array(texts, dtype=str), with np.savez if there are several."
            ) from error
        raise CannotCheck(f"{path.name} is truncated or damaged: {summary(error)}") from error
    return arrange_arrays(found, path, member)


def arrange_arrays(found: Mapping[str, Any], path: Path, member: str | None) -> Array | list[Array] | dict[str, Array]:
    """One array, a list from `np.savez(file, a, b)`, or a dict from `np.savez(file, image=a, text=b)`."""
    if member is not None:
        if member not in found:
            advice = suggestion(member, found) or f" It has {some(list(found))}."
            raise CannotCheck(f"{path.name} has no array {member!r}.{advice}")
        return _numbers(found[member], path)
    arrays = {name: _numbers(array, path) for name, array in found.items()}
    positions = [f"arr_{position}" for position in range(len(arrays))]
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    return [arrays[name] for name in positions] if set(positions) == set(arrays) else arrays


def _numbers(array: Array | bytes, path: Path) -> Array:
    if isinstance(array, bytes):  # NumPy hands back a member that it cannot parse
        raise CannotCheck(f"{path.name} is damaged: one of its members is not an array.")
    if array.dtype.kind not in "biufUS":
        raise CannotCheck(f"{path.name} holds values of type {array.dtype}, not real numbers or text.")
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
