"""Pickle what the command and its worker say to each other. Their versions of Python and of NumPy may differ.

A plain pickle names the private modules that arrays and paths live in, and those have moved.

>>> pickle.loads(b"".join(pickled({"path": Path("a")})))["path"].name
'a'
"""

from __future__ import annotations

import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def pickled(message: Any) -> list[memoryview]:
    """The bytes to send, which `pickle.load` reads. Large arrays come out as views, not copies."""
    chunks: list[Any] = []
    _Pickler(SimpleNamespace(write=chunks.append), protocol=5).dump(message)
    return [pickle.PickleBuffer(chunk).raw() for chunk in chunks]


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Path):
            return _path, (str(item),)
        if type(item).__module__ != "numpy":  # NumPy is not imported until the worker is on its way
            return NotImplemented
        import numpy as np

        if not isinstance(item, (np.ndarray, np.generic)) or item.dtype.kind not in "biufcOSU":
            return NotImplemented
        flat, shape = np.ravel(item), item.shape if isinstance(item, np.ndarray) else None
        return _array, (
            pickle.PickleBuffer(flat.data) if flat.dtype.kind in "biufc" else flat.tolist(),
            flat.dtype.str,
            shape,
        )


def _path(text: str) -> Path:
    return Path(text)


def _array(values: Any, dtype: str, shape: tuple[int, ...] | None) -> Any:
    """An array, or with no shape one of NumPy's scalars."""
    import numpy as np

    flat = np.array(values, dtype) if isinstance(values, list) else np.frombuffer(values, dtype)
    return flat[0] if shape is None else flat.reshape(shape)
