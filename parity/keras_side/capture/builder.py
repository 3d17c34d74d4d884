"""The program under construction: which object is which value, and where the next node goes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from parity.keras_side.capture import spans
from parity.keras_side.capture.sizes import Traced
from parity.keras_side.layers import Index, backing, to_numpy
from parity.program.calls import Composite, Opaque, Program
from parity.program.nodes import Node, Ref, Value, leaves

EagerTensor = tf.__internal__.EagerTensor


def tensors_in(structure: Any) -> list[Any]:
    return list(leaves(structure, tf.Tensor))


def is_variable(item: Any) -> bool:
    return isinstance(item, tf.Variable) or isinstance(getattr(item, "__dict__", {}).get("_value"), tf.Variable)


def _ignore(*event: Any) -> None:
    pass


class Builder:
    def __init__(self, index: Index) -> None:
        self.index = index
        self.program = Program(index.model.name, type(index.model).__name__)
        self.objects: list[Any] = []  # the object for each value; holding it stops Python reusing its id
        self.body, self.path = self.program.nodes, index.model.name
        self.boundary: Any = None  # the stack frame that called the current layer
        self.diverted: Callable[..., None] | None = None  # while paused, called for each TensorFlow kernel that runs
        self.thread: int | None = threading.get_ident()  # None once the capture has ended
        self.from_weights: set[int] = set()  # the weights, and what they give with no floating-point data
        self._values: dict[int, int] = {}

    @property
    def is_recording(self) -> bool:
        return self.diverted is None and threading.get_ident() == self.thread and context.executing_eagerly()

    @contextmanager
    def paused(self, diverted: Callable[..., None] | None = _ignore) -> Iterator[None]:
        """Record nothing for a while. With None, record again during a pause."""
        before, self.diverted = self.diverted, diverted
        try:
            yield
        finally:
            self.diverted = before

    @contextmanager
    def inside(self, body: list[Node], path: str, boundary: Any) -> Iterator[None]:
        before = self.body, self.path, self.boundary
        self.body, self.path, self.boundary = body, path, boundary
        try:
            yield
        finally:
            self.body, self.path, self.boundary = before

    def add(self, kind: str, args: Any, kwargs: Any, outputs: list[int], kernels: list[Node] | None = None) -> None:
        """Add a raw operation to the current scope."""
        fields = kind, args, kwargs, outputs, self.path, spans.caller(self.boundary)
        self.body.append(node := Composite(*fields, kernels) if kernels else Node(*fields))
        others = (v for v in node.inputs if v not in self.from_weights and v not in self.program.constants)
        if self.from_weights.intersection(node.inputs) and not any(self.program.values[v].floating for v in others):
            self.from_weights.update(outputs)

    def assume(self, item: Any, seen: Any, by: str) -> None:
        self.add("assume", (self.argument(item), seen), {"by": by}, [])

    def number(self, kind: str, args: tuple[Any, ...], cls: type) -> Ref:
        """Add a node whose result is a Python number."""
        args, value = self.argument(args), self._new(None, (), f"python_{cls.__name__}")
        self.add(kind, args, {}, [value])
        return Ref(value)

    def known(self, tensor: Any) -> int | None:
        return self._values.get(id(tensor))

    def varies(self, tensor: Any) -> bool:
        """Whether the tensor is an input or the result of a node."""
        value = self.known(tensor)
        return value is not None and value not in self.program.constants

    def result(self, tensor: Any) -> int:
        """The value of a tensor that a node has returned, which is a new one unless it was only passed on."""
        value = self.known(tensor)
        return self._new(tensor, tensor._shape_tuple(), tensor.dtype.name) if value is None else value

    def weight(self, position: int) -> Ref:
        variable = self.index.variables[position]
        if self.known(variable) is None:
            weight = self.index.weights[position]
            value = self._new(variable, tuple(weight.shape), weight.dtype)
            self.program.weights[value] = position
            self.from_weights.add(value)
        return Ref(self._values[id(variable)])

    @cached_property
    def positions(self) -> dict[int, int]:
        """The position of each weight, by the id of any object that stands for it."""
        forms = ((variable, backing(variable), backing(variable).handle) for variable in self.index.variables)
        return {id(form): position for position, each in enumerate(forms) for form in each}

    def argument(self, item: Any) -> Any:
        """An argument as a node holds it. A tensor or an array that nothing here computed becomes a constant."""
        if item is None or item is Ellipsis or type(item) in (bool, int, float, complex, str, Ref):
            return item
        if id(item) in self._values:
            return Ref(self._values[id(item)])
        if isinstance(item, Traced):
            return self._traced(item)
        if isinstance(item, (list, tuple, range)) or (isinstance(item, tf.TensorShape) and item.rank is not None):
            return (tuple if isinstance(item, tuple) else list)([self.argument(part) for part in item])
        if isinstance(item, dict):
            return {str(key): self.argument(part) for key, part in item.items()}
        if isinstance(item, slice):
            return slice(*self.argument((item.start, item.stop, item.step)))
        if id(item) in self.positions:
            return self.weight(self.positions[id(item)])
        if isinstance(item, (EagerTensor, np.ndarray)) or is_variable(item):
            return self._constant(item)
        if isinstance(item, (np.bool_, np.integer, np.floating, str)):
            return float(item) if isinstance(item, np.floating) else np.asarray(item).item()
        if isinstance(item, bytes):
            return item.decode(errors="replace")
        if isinstance(item, (tf.DType, np.dtype)):
            return item.name
        is_dtype = isinstance(item, type) and issubclass(item, (np.generic, int, float))
        return np.dtype(item).name if is_dtype else Opaque(type(item).__name__)

    def _traced(self, number: Traced) -> Any:
        if number.builder() is not self:
            return number.plain
        if number.value is None:
            number.value = self.number(*number.recipe, type(number.plain)).value
        return Ref(number.value)

    def _constant(self, item: Any) -> Any:
        if isinstance(item, EagerTensor) and item.dtype in (tf.resource, tf.variant):
            return Opaque(item.dtype.name)
        with self.paused():
            array = np.array(item if isinstance(item, np.ndarray) else to_numpy(item))
        if not (array.dtype.kind in "biuf" and array.itemsize <= 8) and array.dtype != np.complex64:
            return self.argument(array.tolist())  # a file has no arrays of strings
        # Only a tensor cannot change, so only a tensor is known again by its id.
        is_tensor = isinstance(item, EagerTensor)
        value = self._new(item if is_tensor else array, array.shape, (item if is_tensor else array).dtype.name)
        self.program.constants[value] = array
        return Ref(value)

    def _new(self, item: Any, shape: tuple[int, ...], dtype: str) -> int:
        value = len(self.objects)
        self.objects.append(item)
        self.program.values.append(Value(shape, dtype))
        if item is not None:
            self._values[id(item)] = value
        return value
