"""Every change that a capture makes to Keras, to TensorFlow and to the user's objects. Each is undone afterwards.

A wrapper does nothing of its own unless its thread is recording, so one that other code has kept is harmless.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, wraps
from types import FunctionType
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import custom_gradient

from parity.keras_side.capture import functions, spans
from parity.keras_side.capture.builder import EagerTensor
from parity.keras_side.capture.functions import Function
from parity.keras_side.capture.raw_code import RawCode
from parity.keras_side.capture.sizes import ARITHMETIC, COMPARISONS, pin

_BINARY = {**ARITHMETIC, "matmul": "matmul", "and": "logical_and", "or": "logical_or", "xor": "logical_xor"}
_OTHER = {**COMPARISONS, "neg": "negative", "abs": "abs", "invert": "logical_not", "getitem": "get_item"}


class _Current(threading.local):
    raw_code: RawCode | None = None


_current = _Current()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while, unseen by Keras's attribute tracking."""
    base: Any = type if isinstance(owner, type) else object
    original, is_own = getattr(owner, name), name in vars(owner)
    base.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if is_own or name not in vars(owner):  # the latter is a property
            base.__setattr__(owner, name, original)
        else:
            base.__delattr__(owner, name)


@contextmanager
def functions_run_eagerly(eagerly: bool) -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(eagerly)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


@contextmanager
def layers_watched(library: Any, raw_code: RawCode, on_layer: Any, on_operation: Any) -> Iterator[None]:
    """Report each layer, each operation of a functional model, and each kernel. Every capture needs these."""
    builder, layer = raw_code.builder, library.layers.Layer

    def reported(call: Any, listener: Any, unless: Any = ()) -> Any:
        def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(self, unless) or not builder.is_recording:
                return call(self, *args, **kwargs)
            return listener(call, self, args, kwargs)

        return wrapper

    with ExitStack() as stack:
        stack.enter_context(replaced(layer, "__call__", reported(layer.__call__, on_layer)))
        if operation := getattr(library, "Operation", None):
            stack.enter_context(replaced(operation, "__call__", reported(operation.__call__, on_operation, layer)))
        stack.enter_context(functions_run_eagerly(True))
        op_callbacks.add_op_callback(raw_code.on_kernel)
        stack.callback(op_callbacks.remove_op_callback, raw_code.on_kernel)
        yield


@contextmanager
def raw_code_watched(library: Any, raw_code: RawCode) -> Iterator[None]:
    """Report each function, operator, size and read. A model of stock layers alone never pays for these."""
    with ExitStack() as stack:
        stack.callback(setattr, _current, "raw_code", _current.raw_code)
        _current.raw_code = raw_code
        for namespace, originals, wrappers in _module_patches():
            if not originals.items() <= namespace.items():  # what someone else has replaced meanwhile is left alone
                originals = {name: item for name, item in originals.items() if namespace.get(name) is item}
                wrappers = {name: wrappers[name] for name in originals}
            stack.callback(namespace.update, originals)
            namespace.update(wrappers)
        for module, name in functions.older_functions():  # these modules have a cache, which only `setattr` renews
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, watched(getattr(module, name)))
        for owner, name, wrapper in _class_patches(library, EagerTensor.__add__):
            stack.enter_context(replaced(owner, name, wrapper))
        # `tf.custom_gradient` has wrapped its function long before, but looks this one up in each call.
        stack.enter_context(
            replaced(custom_gradient, "_eager_mode_decorator", _gradient_heard(custom_gradient._eager_mode_decorator))
        )
        yield


@contextmanager
def aliases_watched(namespace: dict[str, Any], *, is_module: bool) -> Iterator[None]:
    """Wrap the functions that a user's module has imported by name, or that a layer keeps as attributes."""
    originals = {name: item for name, item in namespace.items() if watched(item) is not item}
    wrappers = {name: watched(item) for name, item in originals.items()}
    if is_module and "range" not in namespace:
        wrappers["range"] = _Range
    namespace.update(wrappers)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            if namespace.get(name) is not wrapper:  # the code has set it anew
                continue
            if name in originals:
                namespace[name] = originals[name]
            else:
                del namespace[name]


def watched(function: Any) -> Any:
    """The wrapper of a known function. Anything else is returned as it is."""
    return _wrappers().get(function, function) if type(function) is FunctionType else function


class _LikeRange(type):
    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, range)

    def __call__(cls, *bounds: Any) -> range:
        return range(*pin(bounds, "range"))


class _Range(metaclass=_LikeRange):
    """Python's `range` takes the number out of a traced size without asking it."""


def _recording() -> RawCode | None:
    raw_code = _current.raw_code
    return raw_code if raw_code is not None and raw_code.builder.is_recording else None


def _wrap(call: Any, function: Function) -> Any:
    @wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        raw_code = _recording()
        return call(*args, **kwargs) if raw_code is None else raw_code.on_function(function, call, args, kwargs)

    return _unconverted(wrapper)


def _gradient_heard(call: Any) -> Any:
    def wrapper(*args: Any) -> Any:
        raw_code = _recording()
        return call(*args) if raw_code is None else raw_code.on_custom_gradient(call, *args)

    return _unconverted(wrapper)


def _unconverted(wrapper: Any) -> Any:
    wrapper.autograph_info__ = None  # AutoGraph leaves a function with this mark as it is
    return wrapper


def _telling(call: Any, tell: Callable[[RawCode, Any, Any], Any], *, only_raw_code: bool = False) -> Any:
    """Wrap a method. `tell` gets its arguments and its result, and may give another result."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result, raw_code = call(*args, **kwargs), _recording()
        if raw_code is None or (only_raw_code and not spans.is_raw_code(sys._getframe(1))):
            return result
        other = tell(raw_code, (*args, *kwargs.values()), result)
        return result if other is None else other

    return _unconverted(wrapper)


def _traced_shape(raw_code: RawCode, args: Any, result: Any) -> Any:
    sizes = raw_code.sizes(args[0])
    return tf.TensorShape(sizes) if sizes else None


@lru_cache(maxsize=None)
def _wrappers() -> dict[Any, Any]:
    return {call: _wrap(call, function) for call, function in functions.known_functions().items()}


@lru_cache(maxsize=None)
def _module_patches() -> list[tuple[dict[str, Any], ...]]:
    """For each module that has known functions: its namespace, those functions by name, and their wrappers."""
    patches: list[tuple[dict[str, Any], ...]] = []
    for namespace in (vars(module) for module in functions.namespaces()):
        if originals := {name: item for name, item in namespace.items() if watched(item) is not item}:
            patches.append((namespace, originals, {name: watched(item) for name, item in originals.items()}))
    return patches


@lru_cache(maxsize=4)
def _class_patches(library: Any, current_add: Any) -> list[tuple[type, str, Any]]:
    """`current_add` renews the cache when TensorFlow's NumPy mode has replaced the operators."""
    operators = {f"__{name}__": Function(kind, None) for name, kind in {**_BINARY, **_OTHER}.items()}
    operators.update((f"__r{name}__", Function(kind, None, reflected=True)) for name, kind in _BINARY.items())
    tensor, layer = EagerTensor, library.layers.Layer
    on_len = _telling(tensor.__len__, lambda raw, args, _: raw.on_length(args[0], "len"), only_raw_code=True)
    return [
        *(
            (owner, name, _wrap(getattr(owner, name), function))
            for owner in (tensor, tf.Variable)
            for name, function in operators.items()
            if hasattr(owner, name)
        ),
        (tensor, "shape", property(_telling(tensor.shape.fget, _traced_shape, only_raw_code=True))),
        (tensor, "get_shape", _telling(tensor.get_shape, _traced_shape, only_raw_code=True)),
        (tensor, "__len__", on_len),
        (tensor, "__iter__", _telling(tensor.__iter__, lambda raw, args, _: raw.on_length(args[0], "iteration"))),
        (tensor, "_numpy", _telling(tensor._numpy, lambda raw, args, array: raw.on_read(args[0], array))),
        (layer, "add_loss", _telling(layer.add_loss, lambda raw, args, _: raw.on_loss(args[1:]))),
    ]
