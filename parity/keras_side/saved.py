"""Look inside a saved Keras file without loading it: who wrote it, and whether it is safe to load."""

import builtins
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from parity.errors import CannotCheck, summary
from parity.file_kinds import Kind

CONFIG_LIMIT = 256 * 2**20
BUILD_IT_IN_CODE = (
    "Build or load the model in a function of your own and pass --keras file.py:function, "
    "with --keras-weights FILE if it does not load the weights itself."
)

_KERAS_MODULE = re.compile(r"(keras|tf_keras|tensorflow\.python\.keras)(\.|$)")
_FUNCTION_MODULE = re.compile(r"(keras|tf_keras)\.(src\.)?(activations|losses|metrics)(\.|$)")
_REACHES_OUTSIDE = re.compile(r"(^|\.)io\.|raw_ops|file|library|py_?func|numpy_function|print|save|load|restore", re.I)


@dataclass(frozen=True)
class Saved:
    keras_2: bool
    config: Any  # None in a file of weights alone
    training_config: Any = None


def describe(path: Path, kind: Kind) -> Saved:
    try:
        if kind is Kind.HDF5:
            with h5py.File(path, "r") as file:
                version = _text(file.attrs.get("keras_version", "2"))
                configs = [json.loads(file.attrs.get(name, "null")) for name in ("model_config", "training_config")]
                return Saved(_is_old(version), *configs)
        if kind is Kind.KERAS:
            with zipfile.ZipFile(path) as archive:
                metadata, config = (_member(archive, name, path) for name in ("metadata.json", "config.json"))
                return Saved(_is_old(metadata["keras_version"]), config)
        _require_small(path.stat().st_size, path)
        config = json.loads(path.read_bytes())
        return Saved(_is_old(config.get("keras_version", "3" if "module" in config else "2")), config)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise CannotCheck(f"{path.name} is truncated or damaged: {summary(error)}") from error


def refuse_code(saved: Saved, path: Path, compiled: bool) -> None:
    """Keras 3's safe mode guards its own files. Keras 2 has none for HDF5 and JSON, and imports what a file names."""
    # Without compile, Keras does not read the outermost model's loss and metrics, so those may be custom.
    used = [saved.config, saved.training_config] if compiled else {**saved.config, "compile_config": None}
    for entry in _entries(used):
        name, settings = entry.get("class_name"), entry.get("config")
        holds_lambda = any(key.endswith("_type") and value == "lambda" for key, value in entry.items())
        if name == "__lambda__" or holds_lambda or (saved.keras_2 and name == "Lambda"):
            raise CannotCheck(
                f"{path.name} has a Lambda layer, and loading that could run code from the file. {BUILD_IT_IN_CODE}"
            )
        if saved.keras_2 and (foreign := _foreign_object(name, entry.get("module"), settings)):
            raise custom_object(path, foreign)


def custom_object(path: Path, name: str) -> CannotCheck:
    return CannotCheck(f"{path.name} needs the custom object {name!r}, which is code. {BUILD_IT_IN_CODE}")


@contextmanager
def layer_arrays(path: Path, kind: Kind) -> Iterator[dict[str, h5py.Dataset]]:
    """The layers' arrays in a `.weights.h5` or `.keras` file, by their place in it."""
    arrays: dict[str, h5py.Dataset] = {}

    def collect(name: str, item: object) -> None:
        *owners, _ = name.split("/")
        training_state = any(re.search("optimizer|metric|loss_tracker", owner) for owner in owners)
        if isinstance(item, h5py.Dataset) and owners[-1:] == ["vars"] and not training_state:
            arrays[name] = item

    with ExitStack() as stack:
        source: Any = path
        if kind is Kind.KERAS:
            source = stack.enter_context(stack.enter_context(zipfile.ZipFile(path)).open("model.weights.h5"))
        stack.enter_context(h5py.File(source, "r")).visititems(collect)
        yield arrays


def _foreign_object(name: object, module: object, settings: object) -> str | None:
    """The name of what this entry would make Keras 2 call, unless that is a stock part of a model."""
    if name == "function":
        by_name = module == "builtins" and not hasattr(builtins, str(settings))
        return None if by_name or _FUNCTION_MODULE.match(str(module)) else str(settings)
    if name is not None and module is not None and not _KERAS_MODULE.match(str(module)):
        return str(name)
    if name is not None and module is not None and not str(name)[:1].isupper():
        return str(name)  # a function posing as a class
    if isinstance(settings, dict) and name in ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"):
        node = settings.get("node_def")
        operation = str(node.get("op") if isinstance(node, dict) else settings.get("function"))
        return operation if _REACHES_OUTSIDE.search(operation) else None
    return None


def _entries(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _entries(each)


def _member(archive: zipfile.ZipFile, name: str, path: Path) -> Any:
    _require_small(archive.getinfo(name).file_size, path)
    return json.loads(archive.read(name))


def _require_small(size: int, path: Path) -> None:
    if size > CONFIG_LIMIT:
        raise CannotCheck(f"The JSON in {path.name} is larger than the limit of {CONFIG_LIMIT // 2**20} MiB.")


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _is_old(version: str) -> bool:
    return int(version.partition(".")[0]) < 3
