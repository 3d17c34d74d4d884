"""Watch one eager call of a Keras model and write it down as steps.

Stock layers are seen by wrapping `Layer.__call__`. The raw operations between and inside
custom layers are seen through TensorFlow's op callbacks, which is how the data flow stays
connected and how a custom layer's weights are found at their place of use.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from parity.keras_side.layers import Index, Stock, backing, is_attention, library_of, to_numpy
from parity.recording import seeded
from parity.recording.data import Array, Pass, Step

BeforeLayer = Callable[[Stock, Any, bool], None]  # the layer, its first input, whether it is inside attention

_NOISE = {"Normal": "normal", "Uniform": "uniform"}
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")


@dataclass(frozen=True)
class _Origin:
    """What a tensor made by raw operations was computed from."""

    tensors: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    ops: tuple[str, ...] = ()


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


def tensors_in(structure: Any) -> list[Any]:
    if isinstance(structure, dict):
        structure = list(structure.values())
    if isinstance(structure, list | tuple):
        return [tensor for item in structure for tensor in tensors_in(item)]
    return [structure] if isinstance(structure, tf.Tensor) else []


def _pool_with_one_winner(layer: Any, call: Any, inputs: Any) -> Any:
    """TensorFlow's 3D maximum sends its whole gradient to every near tie. Two 2D ones send it to the first."""
    (batch, depth, *plane), size, strides = inputs.shape, layer.pool_size, layer.strides
    planes = tf.nn.max_pool2d(tf.reshape(inputs, [-1, *plane]), size[1:], strides[1:], layer.padding.upper())
    stacked = tf.reshape(planes, [batch, depth, -1, plane[-1]])
    pooled = tf.nn.max_pool2d(stacked, [size[0], 1], [strides[0], 1], layer.padding.upper())
    result = tf.stop_gradient(call(inputs))
    return result + tf.reshape(pooled - tf.stop_gradient(pooled), result.shape)


class Capture:
    def __init__(self, index: Index, seed: int, before_layer: BeforeLayer | None = None) -> None:
        self._index, self._seed, self._before_layer = index, seed, before_layer
        self._handles = {id(backing(v).handle): position for position, v in enumerate(index.variables)}
        self._tensors: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._origins: dict[int, _Origin] = {}
        self._alive: list[Any] = []  # an id is only unique while its object lives
        self._steps: list[Step] = []
        self._open: list[Any] = []
        self._used: set[tuple[str, int]] = set()
        self._inside: dict[str, Any] | None = None  # the settings of the stock layer being run
        self._thread = threading.get_ident()

    @contextmanager
    def watching(self, inputs: list[Any]) -> Iterator[None]:
        self._inputs = [self._add(tensor) for tensor in inputs]
        library = library_of(self._index.model)
        with ExitStack() as stack:
            layer = library.layers.Layer
            stack.enter_context(replaced(layer, "__call__", self._wrap(layer.__call__, self._layer)))
            if operation := getattr(library, "Operation", None):
                stack.enter_context(replaced(operation, "__call__", self._wrap(operation.__call__, self._operation)))
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
            op_callbacks.add_op_callback(self._raw_op)
            stack.callback(op_callbacks.remove_op_callback, self._raw_op)
            yield

    def result(self, name: str, outputs: list[Any]) -> Pass:
        numbers = [self._number(tensor) for tensor in outputs]
        return Pass(name, [to_numpy(t) for t in self._tensors], self._inputs, numbers, self._steps, self._seed)

    def _wrap(self, call: Any, watcher: Any) -> Any:
        def wrapper(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if self._inside is not None or threading.get_ident() != self._thread or not tf.executing_eagerly():
                return call(layer, *args, **kwargs)
            return watcher(call, layer, args, kwargs)

        return wrapper

    def _add(self, tensor: Any) -> int:
        self._numbers[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _known(self, tensor: Any) -> int:
        return self._numbers[id(tensor)] if id(tensor) in self._numbers else self._add(tensor)

    def _number(self, tensor: Any, layer: str | None = None) -> int:
        """The number of a tensor. One that raw operations made gets a step for them."""
        if id(tensor) not in self._numbers:
            origin = self._origins.get(id(tensor), _Origin())
            if not origin.tensors and self._use_weights(origin, [], "Identity", tensor):
                return self._numbers[id(tensor)]
            settings = {"ops": list(origin.ops), **self._attention()}
            # Inside attention, call order is query, key, value; operand order is not.
            inputs = sorted(origin.tensors) if "heads" in settings else list(origin.tensors)
            self._steps.append(Step(layer or self._place(inputs), "Ops", inputs, [self._add(tensor)], {}, settings))
        return self._numbers[id(tensor)]

    def _place(self, inputs: list[int]) -> str:
        """Raw code belongs to the layer around it; in the model's own `call`, to the layer before it."""
        if self._open and self._open[-1] is not self._index.model:
            return self._index.paths[id(self._open[-1])]
        before = (step.layer for step in reversed(self._steps) if set(step.outputs) & set(inputs))
        return next(before, self._index.model.name)

    def _attention(self) -> dict[str, Any]:
        layer = self._open[-1] if self._open else self._index.model
        if not is_attention(layer):
            return {}
        heads = getattr(layer, "num_query_heads", None) or layer._num_heads
        return {"heads": heads, "key_dim": getattr(layer, "head_dim", None) or layer._key_dim}

    def _layer(self, call: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        path = self._index.paths.get(id(layer))
        if path is None:  # made on the fly, so it counts as raw code
            return call(layer, *args, **kwargs)
        given = tensors_in([args, kwargs])
        inputs = [self._number(tensor) for tensor in given]
        stock = self._index.stock[id(layer)]
        if stock is None:
            self._open.append(layer)
            result = call(layer, *args, **kwargs)
            for tensor in tensors_in(result):
                self._number(tensor)
            self._open.pop()
            return result
        if stock.kind == "InputLayer" or not given:
            return call(layer, *args, **kwargs)
        settings = stock.settings | self._attention()
        if getattr(given[0], "_keras_mask", None) is not None or tensors_in(kwargs.get("mask")):
            settings["masked"] = True
        weights = {role: self._index.position[id(variable)] for role, variable in stock.variables.items()}
        if "table" in weights:
            settings["rows"] = self._index.weights[weights["table"]].shape[0]
        step = Step(path, stock.kind, inputs, [], weights, settings)
        self._inside = settings
        tf.config.run_functions_eagerly(False)  # a grouped convolution has gradients only when compiled
        try:
            if self._before_layer and weights:
                self._before_layer(stock, given[0], "heads" in settings)
            return self._run_stock(step, stock, layer, lambda: call(layer, *args, **kwargs))
        finally:
            self._inside = None
            tf.config.run_functions_eagerly(True)

    def _run_stock(self, step: Step, stock: Stock, layer: Any, call: Callable[[], Any]) -> Any:
        """A fused activation becomes a step of its own, as it is one in PyTorch."""
        before: list[Any] = []
        with ExitStack() as stack:
            if stock.fused is not None:
                activation = stock.fused.activation

                def spy(tensor: Any) -> Any:
                    before.append(tensor)
                    return activation(tensor)

                stack.enter_context(replaced(stock.fused, "activation", spy))
            elif stock.kind == "Dropout" or stock.kind.startswith("SpatialDropout"):
                stack.enter_context(replaced(layer, "call", self._dropout(step, layer)))
            elif stock.kind == "MaxPooling3D" and layer.data_format == "channels_last":
                stack.enter_context(replaced(layer, "call", partial(_pool_with_one_winner, layer, layer.call)))
            result = call()
        self._steps.append(step)
        if before:
            step.outputs = [self._add(before[0] if stock.fused is layer else tf.stack(before, axis=1))]
            step = Step(step.layer, "Activation", step.outputs, [], {}, {"activation": step.settings["activation"]})
            self._steps.append(step)
        step.outputs = [self._known(tensor) for tensor in tensors_in(result)]
        return result

    def _dropout(self, step: Step, layer: Any) -> Any:
        """Dropout with a mask of our own, which PyTorch can be given too."""
        original = layer.call

        def call(inputs: Any, training: Any = False) -> Any:
            if not (training and layer.rate > 0):
                return original(inputs, training=training)
            wanted = layer._get_noise_shape(inputs) if hasattr(layer, "_get_noise_shape") else layer.noise_shape
            wanted = inputs.shape if wanted is None else wanted
            shape = [int(n) if n is not None else inputs.shape[axis] for axis, n in enumerate(wanted)]
            keep: Array = seeded.uniform(shape, self._seed, f"dropout {len(self._steps)}") > 2 * layer.rate - 1
            step.settings |= {"keep": self._add(tf.constant(np.broadcast_to(keep, inputs.shape))), "shape": shape}
            return inputs * tf.cast(keep / (1 - layer.rate), inputs.dtype)

        return call

    def _operation(self, call: Any, operation: Any, args: Any, kwargs: Any) -> Any:
        """`a + b` in a functional model: raw code that has a name."""
        result = call(operation, *args, **kwargs)
        if not hasattr(operation, "weights"):
            outer = self._open[-1] if self._open else self._index.model
            prefix = "" if outer is self._index.model else f"{self._index.paths[id(outer)]}/"
            for tensor in tensors_in(result):
                self._number(tensor, prefix + operation.name)
        return result

    def _raw_op(self, op: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is not None:
            return
        op = op.decode() if isinstance(op, bytes) else op
        if self._inside is not None:
            if "Random" in op:
                self._inside["random"] = True
            return
        if op in _SHAPE_OPS or not outputs:
            return
        if "Random" in op:
            kind = next((kind for word, kind in _NOISE.items() if word in op), "other")
            self._steps.append(Step(self._place([]), "Noise", [], [self._add(outputs[0])], {}, {"noise": kind}))
            return
        origins = [self._origin(tensor) for tensor in inputs]
        merged = _Origin(
            tuple(dict.fromkeys(number for origin in origins for number in origin.tensors)),
            tuple(dict.fromkeys(weight for origin in origins for weight in origin.weights)),
            tuple(dict.fromkeys([*(name for origin in origins for name in origin.ops), op])),
        )
        if merged.tensors and merged.weights:
            data = [tensor for tensor, origin in zip(inputs, origins, strict=True) if origin.tensors]
            if self._use_weights(merged, data, op, outputs[0]):
                return
            merged = _Origin(merged.tensors, (), merged.ops)
        if merged.tensors or merged.weights:
            self._alive.extend(outputs)
            self._origins.update((id(tensor), merged) for tensor in outputs)

    def _origin(self, tensor: Any) -> _Origin:
        if id(tensor) in self._numbers:
            return _Origin(tensors=(self._numbers[id(tensor)],))
        if id(tensor) in self._handles:
            return _Origin(weights=(self._handles[id(tensor)],))
        return self._origins.get(id(tensor)) or self._read_unseen(tensor)

    def _read_unseen(self, tensor: Any) -> _Origin:
        """TensorFlow may read a variable for an operation without telling. Such a read shares the variable's memory."""
        if not (isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating):
            return _Origin()
        self._inside = {}
        try:
            alike = self._index.by_shape.get(tuple(tensor.shape), ())
            values = ((position, backing(self._index.variables[position]).value()) for position in alike)
            return _Origin(
                weights=tuple(p for p, value in values if np.may_share_memory(value._numpy(), tensor._numpy()))
            )
        finally:
            self._inside = None

    def _use_weights(self, origin: _Origin, data: list[Any], op: str, output: Any) -> bool:
        """Write a step where a layer first brings a weight and data together."""
        layer = self._index.paths[id(self._open[-1] if self._open else self._index.model)]
        fresh = [weight for weight in origin.weights if (layer, weight) not in self._used]
        if not fresh:
            return False
        self._used.update((layer, weight) for weight in fresh)
        inputs = [self._number(tensor, layer) for tensor in data]
        outputs = [self._add(output)]
        settings: dict[str, Any] = {
            "op": op,
            "class": type(self._open[-1] if self._open else self._index.model).__name__,
        }
        if "Gather" in op:
            settings["rows"] = self._index.weights[fresh[0]].shape[0]
        weights = {f"weight {weight}": weight for weight in fresh}
        self._steps.append(Step(layer, "Custom", inputs, outputs, weights, settings))
        return True
