"""Read inputs or targets from `.npy` and `.npz` files."""

from pathlib import Path

import numpy as np

from parity.errors import CannotCheck, summary
from parity.file_kinds import DATA_LIMIT, Kind, kind_of, wrong_kind
from parity.recording.data import Array


def read_arrays(path: Path) -> Array | list[Array] | dict[str, Array]:
    """One array, a list from `np.savez(file, a, b)`, or a dict from `np.savez(file, image=a, text=b)`."""
    kind = kind_of(path, DATA_LIMIT)
    if kind not in (Kind.NPY, Kind.NPZ):
        raise wrong_kind(path, kind, "a .npy or .npz file, or file.py:name")
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            found = dict(loaded) if kind is Kind.NPZ else {"arr_0": loaded}
    except Exception as error:
        if "allow_pickle" in str(error):
            raise CannotCheck(
                f"{path.name} holds pickled Python objects, and loading those could run code. "
                "Save arrays of numbers, or text as np.array(texts, dtype=str), with np.savez if there are several."
            ) from error
        raise CannotCheck(f"{path.name} is truncated or damaged: {summary(error)}") from error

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
