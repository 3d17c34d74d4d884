"""Read every constructor setting of a layer as JSON values.

A layer, an initialiser, a regulariser or a constraint among them is `{"class_name": ..., "config": ...}`, as Keras
writes it. A function that Keras does not know by name has the class name "function". No code is kept, and neither are
the layers' names, which depend on what else the process has built.
"""

from __future__ import annotations

import inspect
import os
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from parity.keras_side import libraries

STOCK_MODULES = libraries.modules("layers")
_ACTIVATION_MODULES = libraries.modules("activations")
_LEFT_OUT = {"self", "name", "weights", "module", "registered_name", "build_config", "shared_object_id"}
_ATTRIBUTES = {"layer": "forward_layer"}  # `Bidirectional` runs a copy of the layer that it was given
_MOST_ELEMENTS = 4096  # a larger array, such as an initialiser's pretrained table, is held by the weights
_MISSING = object()


def stock_type(layer: Any) -> Any:
    """The stock class that a layer is, or is derived from, or None."""
    classes = (cls for cls in type(layer).__mro__ if cls.__module__.startswith(STOCK_MODULES))
    return next((cls for cls in classes if cls.__name__ != "Layer"), None)


def is_named_activation(function: Any) -> bool:
    return inspect.isfunction(function) and (function.__module__ or "").startswith(_ACTIVATION_MODULES)


def configuration(layer: Any) -> dict[str, Any]:
    """Keras's `get_config` leaves some parameters out, and users' often raises, so attributes fill the gaps."""
    stock = stock_type(layer)
    given = {"trainable": layer.trainable, **getattr(getattr(layer, "_auto_config", None), "config", {})}
    if stock or type(layer).__name__ == "TensorFlowOpLayer":
        with suppress(Exception):
            given.update((stock or type(layer)).get_config(layer))
    given["dtype"] = layer.dtype_policy.name
    config = {}
    for name in dict.fromkeys([*given, *_parameters(type(layer)), *_parameters(stock)]):
        value = given.get(name, _MISSING)
        if name not in _LEFT_OUT:
            held = _attribute(layer, name)
            if value is _MISSING or (callable(held) and not inspect.ismethod(held)):
                value = held
            if value is not _MISSING:
                config[name] = _without_folder(_plain(value, in_full=stock is not None))
    return config


def _parameters(cls: Any) -> tuple[str, ...]:
    code = getattr(cls and inspect.unwrap(cls.__init__), "__code__", None)
    if code is None or cls.__name__ in ("Sequential", "Functional"):  # their layers have nodes of their own
        return ()
    return tuple(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _attribute(layer: Any, name: str) -> Any:
    held = vars(layer)  # not `getattr`, since a property may run any code
    for each in (_ATTRIBUTES.get(name), name, f"_{name}"):
        if each in held:
            is_state = hasattr(type(held[each]), "assign")  # a weight that has the name of a setting
            return _MISSING if is_state else held[each]
    return _MISSING


def _plain(value: Any, *, in_full: bool) -> Any:
    """Without `in_full`, layers and large arrays are only named. A custom layer's parts have nodes of their own."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (list, tuple, tf.TensorShape)):
        return [_plain(item, in_full=in_full) for item in value]
    if isinstance(value, dict):
        if value.get("class_name") == "__lambda__":
            return {"class_name": "function", "config": {"name": "<lambda>"}}
        if value.get("class_name") in ("__numpy__", "__tensor__"):
            return _plain(np.asarray(value["config"]["value"]), in_full=in_full)
        left_out = _LEFT_OUT if "class_name" in value else ()
        return {str(key): _plain(item, in_full=in_full) for key, item in value.items() if key not in left_out}
    if isinstance(value, (np.ndarray, np.generic, tf.__internal__.EagerTensor, int, float, str)):
        array = np.asarray(value)
        if array.dtype.kind in "biufU" and (in_full or array.size <= _MOST_ELEMENTS):
            return array.tolist()
    if isinstance(value, (tf.DType, np.dtype)):
        return value.name
    if is_named_activation(value):
        return value.__name__
    if callable(value) and hasattr(value, "__name__"):
        return {"class_name": "function", "config": {"name": value.__name__}}
    described: dict[str, Any] = {"class_name": (stock_type(value) or type(value)).__name__}
    if hasattr(type(value), "_flatten_layers"):
        return {**described, "config": configuration(value)} if in_full else described
    if callable(value) and hasattr(value, "get_config"):
        with suppress(Exception):
            described["config"] = _plain(value.get_config(), in_full=False)
    return described


def _without_folder(value: Any) -> Any:
    """A setting may name a file, such as a vocabulary, and a recording must not show where the project lies."""
    is_path = isinstance(value, str) and os.path.isabs(value) and os.path.exists(value)
    return os.path.basename(value) or value if is_path else value
