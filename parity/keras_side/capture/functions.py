"""The functions of TensorFlow and Keras that are recorded as raw operations, and how to read their arguments."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from types import FunctionType
from typing import Any

import tensorflow as tf

from parity.program.vocabulary import TRANSLATIONS

_TENSORFLOW = "tf tf.nn tf.linalg tf.math tf.image tf.signal tf.random tf.bitwise tf.__operators__".split()
_KERAS = {"keras.ops": "", "keras.ops.image": "image.", "keras.random": "random."}
_BACKEND = {"core": "", "numpy": "", "nn": "", "math": "", "linalg": "", "image": "image.", "random": "random."}
_NOT_OPERATIONS = set(
    """executing_eagerly inside_function is_tensor is_symbolic_tensor as_dtype dtype ndim function device init_scope
    control_dependencies get_current_name_scope get_logger custom_gradient py_function numpy_function""".split()
)


@dataclass
class Function:
    name: str  # "mean" for Keras's, and "tf.reduce_mean" for TensorFlow's
    public: Any  # the function whose parameters the node follows
    reflected: bool = False  # it is an operator that has its operands the other way round

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.public)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The required arguments in order, and all others by name. Raises `TypeError` if they do not fit."""
        if self.public is None:
            return args[::-1] if self.reflected else args, {}
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        required, optional = [], {}
        for name, value in bound.arguments.items():
            parameter = self._signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                required.extend(value)
            elif parameter.kind is parameter.VAR_KEYWORD:
                optional.update(value)
            elif parameter.default is parameter.empty:
                required.append(value)
            else:
                optional[name] = value
        optional.pop("name", None)
        return tuple(required), optional


def known_functions() -> dict[Any, Function]:
    """Each function to record. One that has several names goes by the one that the vocabulary translates."""
    found: dict[Any, Function] = {}
    for path in _TENSORFLOW:
        for name, function in _members(_resolve(path)):
            if function not in found or f"{path}.{name}" in TRANSLATIONS:
                found[function] = Function(f"{path}.{name}", function)
    for module, name in older_functions():
        found[getattr(module, name)] = Function(f"tf.{name}", getattr(module, name))
    public = {
        prefix + name: function
        for module, prefix in _KERAS.items()
        for name, function in _members(sys.modules.get(module))
    }
    found.update((function, Function(name, function)) for name, function in public.items())
    # Keras's own layers, its variables' operators and a functional model's operations call the backend directly.
    for module in _modules("keras.src.backend.tensorflow."):
        prefix = _BACKEND.get(module.__name__.rpartition(".")[2])
        for name, function in _members(module):
            if prefix is not None and prefix + name in public and function.__module__ == module.__name__:
                found[function] = Function(prefix + name, public[prefix + name])
    return found


def namespaces() -> list[Any]:
    """The modules through which those functions are called."""
    keras = [*_modules("keras.ops"), *_modules("keras.random"), *_modules("keras.src.backend")]
    # Keras 2 imports TensorFlow as `tensorflow.compat.v2`.
    return [*map(_resolve, _TENSORFLOW), *(_resolve(f"tf.compat.v2{path[2:]}") for path in _TENSORFLOW), *keras]


def older_functions() -> list[tuple[Any, str]]:
    """The forms in `tf.compat.v1` that `K.switch` and `K.map_fn` call, by module and name."""
    return [(module, name) for module in (tf.compat.v1, tf.compat.v2.compat.v1) for name in ("cond", "map_fn")]


def _resolve(path: str) -> Any:
    return reduce(getattr, path.split(".")[1:], tf)


def _modules(prefix: str) -> list[Any]:
    return [module for name, module in list(sys.modules.items()) if name.startswith(prefix)]


def _members(module: Any) -> Iterator[tuple[str, Any]]:
    for name, item in vars(module).items() if module else ():
        if type(item) is FunctionType and not name.startswith("_") and name not in _NOT_OPERATIONS:
            yield name, item
