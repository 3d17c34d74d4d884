"""Record what happens between layers: operations, reads of sizes and of values, and added losses.

`patches.py` calls these methods, and only while the builder is recording.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from parity.keras_side.capture.builder import Builder, EagerTensor, is_variable, tensors_in
from parity.keras_side.capture.functions import Function
from parity.keras_side.capture.kernels import is_random, record_kernel
from parity.keras_side.capture.sizes import traced, untraced
from parity.program.nodes import Node, Ref, leaves
from parity.program.vocabulary import translate

_PLAIN = (type(None), type(...), type, int, float, complex, str, bytes, range)
_ARRAYS = (np.ndarray, np.generic, np.dtype, EagerTensor, tf.DType, tf.TensorShape)
# On integers, the operators &, |, ^ and ~ work on bits.
_BITWISE = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor", "not")}


class RawCode:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def on_kernel(
        self, kernel: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            event = kernel.decode() if isinstance(kernel, bytes) else kernel, inputs, attrs, outputs
            if self.builder.diverted is None:
                record_kernel(self.builder, *event)
            else:
                self.builder.diverted(*event)

    def on_function(self, function: Function, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record a call as one node. Where that cannot be done, what it does inside is recorded in its place."""
        builder, operands = self.builder, _flat((args, kwargs))
        if not all(map(_is_readable, operands)):  # a function to call back, or a ragged or a symbolic tensor
            return call(*args, **kwargs)
        events: list[tuple[Any, ...]] = []
        with builder.paused(lambda *event: events.append(event)):
            result = call(*untraced(args), **untraced(kwargs))
        if function.name == "shape" and isinstance(result, tuple):
            return self.sizes(operands[0]) or result
        outputs = tensors_in(result)
        if not outputs:
            self._replay(events)
            for tensor in tensors_in(operands) if isinstance(result, (np.ndarray, np.generic)) else ():
                self.on_read(tensor, result)
        elif any(builder.known(tensor) is None for tensor in outputs):  # a cast may only pass its operand on
            self._record(function, args, kwargs, outputs, events)
        return result

    def on_custom_gradient(self, call: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        """A check needs the forward code alone, since it takes its gradients from TensorFlow."""
        return call(function, args, kwargs)

    def _record(self, function: Function, args: Any, kwargs: Any, outputs: list[Any], events: list[Any]) -> None:
        builder = self.builder
        try:
            arguments = function.arguments(args, kwargs)
        except TypeError:  # the backend's function has a parameter that the public one lacks
            self._replay(events)
            return
        is_bitwise = function.public is None and outputs[0].dtype.is_integer
        name = _BITWISE.get(function.name, function.name) if is_bitwise else function.name
        kind, args, kwargs = translate(name, *builder.argument(arguments))
        kernels = [event[0] for event in events if event[0] != "ReadVariableOp"]
        uses_weight = any(ref.value in builder.from_weights for ref in leaves((args, kwargs), Ref))
        body: list[Node] = []
        if any(map(is_random, kernels)) or (uses_weight and len(kernels) > 1):
            with builder.inside(body, builder.path, builder.boundary):
                self._replay(events)
        builder.add(kind, args, kwargs, [builder.result(tensor) for tensor in outputs], body)

    def sizes(self, tensor: Any) -> tuple[int, ...] | None:
        """A tensor's sizes as traced integers, or None if they can never change."""
        if not self.builder.varies(tensor) or not isinstance(tensor, EagerTensor):
            return None
        return tuple(traced(self.builder, n, "axis_size", tensor, axis) for axis, n in enumerate(tensor._shape_tuple()))

    def on_length(self, tensor: Any, by: str) -> None:
        if sizes := self.sizes(tensor):
            self.builder.assume(sizes[0], tensor._shape_tuple()[0], by)

    def on_read(self, tensor: Any, array: Any) -> None:
        """Python has taken a tensor's value, to branch on it or to compute with it."""
        if self.builder.varies(tensor):
            is_number = np.size(array) == 1 and np.asarray(array).dtype.kind in "biuf"
            self.builder.assume(tensor, np.asarray(array).item() if is_number else None, "value")

    def on_loss(self, losses: Any) -> None:
        for loss in tensors_in(losses):
            self.builder.add("add_loss", (self.builder.argument(loss),), {}, [])

    def _replay(self, events: list[tuple[Any, ...]]) -> None:
        for event in events:
            record_kernel(self.builder, *event)


def _flat(structure: Any) -> list[Any]:
    if isinstance(structure, slice):
        structure = structure.start, structure.stop, structure.step
    elif isinstance(structure, dict):
        structure = list(structure.values())
    return [leaf for item in structure for leaf in _flat(item)] if isinstance(structure, (list, tuple)) else [structure]


def _is_readable(item: Any) -> bool:
    return isinstance(item, (_PLAIN, _ARRAYS)) or is_variable(item) or type(item).__name__ == "SeedGenerator"
