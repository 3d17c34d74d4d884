"""Refuse a saved Keras configuration unless everything that it names is a stock part.

Keras 2 has no safe mode for HDF5 or JSON, and in every format it imports and calls what a file names. So the
configuration is read first. Each dict in it is judged, wherever it lies, because the loaders build any that they meet.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parity.errors import CannotCheck
from parity.keras_side.operations import unknown_operation
from parity.keras_side.stock import is_stock_class, is_stock_function

BUILD_IT_IN_CODE = (
    "Build or load the model in a function of your own and pass --keras file.py:function, "
    "with --keras-weights FILE if it does not load the weights itself."
)

# A model's own output may be called "class_name". Without one of these beside it, a loader has nothing to act on.
_OBJECT_KEYS = {"config", "module", "registered_name", "type_spec"}
# These entries are plain values, and not objects.
_ARRAYS = ("__numpy__", "__tensor__", "__tuple__")
_VALUES = (*_ARRAYS, "__bytes__", "__ellipsis__", "__keras_tensor__", "__slice__", "CompositeTensor", "TensorShape")
_TYPE_SPECS = {
    "TensorSpec": ("tensorflow.python.framework.tensor", "tensorflow.python.framework.tensor_spec"),
    "RaggedTensorSpec": ("tensorflow.python.ops.ragged.ragged_tensor",),
    "SparseTensorSpec": ("tensorflow.python.framework.sparse_tensor",),
}


class HasLambda(CannotCheck):
    """The file holds Python bytecode. Whoever knows how it would be loaded says so."""


def require_stock(config: object, library: Any, path: Path) -> None:
    """Raises `CannotCheck` unless `library`, which is Keras 3 or Keras 2, would build only stock parts from this."""
    for entry in _entries(config):
        name, settings = str(entry["class_name"]), entry.get("config")
        if name in ("Lambda", "__lambda__"):
            raise HasLambda(f"{path.name} has a Lambda layer, and loading that could run code from the file.")
        if (foreign := _foreign_name(name, entry, library)) is not None:
            raise custom_object(path, foreign)
        settings = settings if isinstance(settings, dict) else {}
        if (operation := unknown_operation(name, settings)) is not None:
            raise _refusal(path, f"uses the TensorFlow operation {operation!r}, which is not known to only compute")
        if not _is_inline(vocabulary := settings.get("vocabulary")):
            raise _refusal(path, f"would read a vocabulary from outside itself, at {vocabulary!r:.200}")


def custom_object(path: Path, name: str) -> CannotCheck:
    return _refusal(path, f"needs the custom object {name!r}, which is not a stock part of a Keras model")


def _refusal(path: Path, reason: str) -> CannotCheck:
    return CannotCheck(f"{path.name} {reason}. {BUILD_IT_IN_CODE}")


def _entries(value: object) -> Iterator[dict[str, Any]]:
    """Every dict that stands for an object, outermost first."""
    if isinstance(value, dict):
        if "class_name" in value and value.keys() & _OBJECT_KEYS:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _entries(each)


def _foreign_name(name: str, entry: dict[str, Any], library: Any) -> str | None:
    """The first name in this entry that is not a stock part's. A loader may use any of them."""
    module, registered = entry.get("module"), entry.get("registered_name")
    if name in _VALUES:
        stock = module is None  # a loader that does not know the value would import it
    elif name == "TypeSpec":
        name = str(entry.get("type_spec"))
        stock = module is None and re.sub(r"^tf\.", "", name) in _TYPE_SPECS
    elif name == "__typespec__":
        name = str(entry.get("spec_name"))
        stock = module in _TYPE_SPECS.get(name, ())
    elif name == "function":
        name = str(entry.get("config"))
        stock = is_stock_function(library, name, module)
    else:
        stock = is_stock_class(library, name, module)
    if not stock:
        return name
    # Keras 2 registers some of its own classes, and writes "function" for any function.
    same = registered in (None, name, "function") or is_stock_class(library, str(registered), None)
    return None if same else str(registered)


def _is_inline(vocabulary: object) -> bool:
    """A lookup layer takes a string for the path of a file."""
    if isinstance(vocabulary, dict):
        return vocabulary.get("class_name") in _ARRAYS
    return vocabulary is None or isinstance(vocabulary, list)
