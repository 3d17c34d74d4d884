"""Record each call of a layer: a stock layer as one node, and any other as a scope whose inside is watched."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from parity.keras_side.capture import patches, spans, stand_ins
from parity.keras_side.capture.builder import Builder, EagerTensor, tensors_in
from parity.keras_side.capture.kernels import is_random
from parity.keras_side.capture.raw_code import RawCode
from parity.keras_side.capture.sizes import Traced, untraced
from parity.keras_side.configuration import configuration, is_named_activation, stock_type
from parity.keras_side.inputs import declared
from parity.keras_side.layers import Index, Stock, stock_class, to_numpy
from parity.keras_side.libraries import library_of
from parity.program.calls import Call, Scope, StockCall
from parity.program.division import divide
from parity.program.nodes import Ref, leaves
from parity.program.settings import ATTENTION
from parity.recording.data import Array, Pass, PassKind


class Capture:
    """One watched call of a model.

    `before_layer` is given each stock layer that has weights, its first input, and whether it is inside attention.
    """

    _RAW_CODE = RawCode

    def __init__(self, index: Index, seed: int, before_layer: Callable[[Stock, Any, bool], None] | None = None) -> None:
        self._index, self._seed, self._before_layer = index, seed, before_layer
        self._builder = Builder(index)
        self._raw_code = self._RAW_CODE(self._builder)
        self._library = library_of(index.model)
        self._patches = ExitStack()
        self._namespaces: set[int] = set()  # the ids of the namespaces whose aliases of raw operations are watched
        self._functions: set[Any] = set()  # the user's functions that have been searched for such namespaces
        self._sees_raw_code = self._in_attention = False
        self._dropouts = 0

    @contextmanager
    def watching(self, inputs: list[Any]) -> Iterator[None]:
        model, program = self._index.model, self._builder.program
        program.inputs = [self._builder.result(tensor) for tensor in inputs]
        if specs := declared(model).values():
            program.free_axes = [[axis for axis, size in enumerate(spec.shape) if size is None] for spec in specs]
        with self._patches:
            self._patches.callback(setattr, self._builder, "thread", None)
            self._patches.enter_context(
                patches.layers_watched(self._library, self._raw_code, self._on_layer, self._on_operation)
            )
            for step in (getattr(type(model), name, None) for name in ("predict_step", "train_step")):
                if spans.is_users(step):
                    self._watch_raw_code(model, step)
            yield

    def result(self, name: str, kind: PassKind, outputs: list[Any]) -> Pass:
        builder, program = self._builder, self._builder.program
        program.outputs = [ref.value for ref in builder.argument(outputs)]
        parts, stored = divide(program)
        position = {value: place for place, value in enumerate(stored)}
        tensors = [to_numpy(builder.objects[value]) for value in stored]
        ends = ([position[value] for value in values] for values in (program.inputs, program.outputs))
        run = Pass(name, kind, tensors, next(ends), next(ends), program, stored, self._seed)
        run.parts = parts
        return run

    def _on_layer(self, call: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        path, stock = self._index.paths.get(id(layer)), self._index.stock.get(id(layer))
        if path is None or stock is None or stock.kind == "InputLayer" or not tensors_in((args, kwargs)):
            return self._watched_layer(call, layer, args, kwargs, inline=path is None or stock is not None)
        node = self._start(StockCall, stock_class(layer) or type(layer).__name__, path, args, kwargs)
        node.subclass = None if type(layer).__name__ == node.kind else type(layer).__name__
        node.weights = {role: self._index.position[id(variable)] for role, variable in stock.variables.items()}

        def on_kernel(kernel: str, *_: Any) -> None:
            node.random = node.random or is_random(kernel)

        # A grouped convolution has gradients only when it is compiled.
        with self._builder.paused(on_kernel), patches.functions_run_eagerly(False):
            node.config = self._index.config(layer)
            if self._before_layer and node.weights:
                self._before_layer(stock, tensors_in((args, kwargs))[0], self._in_attention)
            result = self._run_stock(node, stock, layer, lambda: call(layer, *untraced(args), **untraced(kwargs)))
        for tensor in tensors_in(result):
            self._builder.result(tensor)
        self._builder.body.append(self._finish(node, result))
        return result

    def _run_stock(self, node: StockCall, stock: Stock, layer: Any, call: Callable[[], Any]) -> Any:
        """Run the layer, and record a dropout's mask or the input of a fused activation, which PyTorch computes."""
        holder = stock.layer if stock.kind == "Activation" else stock.fused
        before: list[Any] = []

        def activate(tensor: Any) -> Any:
            before.append(tensor)
            if is_named_activation(activation) or node.activation or not tf.executing_eagerly():
                return activation(tensor)
            return self._watched_activation(node, activation, tensor)

        def on_draw(keep: Array, inputs: Any) -> None:
            node.keep = self._builder.result(tf.constant(np.broadcast_to(keep, inputs.shape)))
            node.keep_shape = list(keep.shape)
            self._dropouts += 1

        if holder is not None:
            activation = holder.activation
            patch = patches.replaced(holder, "activation", activate)
        elif stock.kind == "Dropout" or stock.kind.startswith("SpatialDropout"):
            dropout = stand_ins.seeded_dropout(layer, stock.layer, self._seed, f"dropout {self._dropouts}", on_draw)
            patch = patches.replaced(layer, "call", dropout)
        elif stock.kind == "MaxPooling3D" and layer.data_format == "channels_last":
            patch = patches.replaced(layer, "call", stand_ins.pool_with_one_winner(layer))
        elif stock.kind in ("SimpleRNN", "LSTM", "GRU"):
            patch = stand_ins.long_loops_compiled(layer, self._index)
        else:
            return call()
        with patch:
            result = call()
        if before and stock.fused is not None:  # `TimeDistributed` calls its layer once for each time step
            node.before_activation = self._builder.result(before[0] if holder is layer else tf.stack(before, axis=1))
        return result

    def _watched_activation(self, node: StockCall, activation: Any, tensor: Any) -> Any:
        self._builder.result(tensor)
        node.activation = self._start(Scope, "Function", node.scope, (tensor,), {})
        node.activation.custom = True
        self._watch_raw_code(None, activation)
        with self._builder.paused(None), patches.functions_run_eagerly(True):
            return self._run_scope(node.activation, lambda: patches.watched(activation)(tensor))

    def _watched_layer(self, call: Any, layer: Any, args: Any, kwargs: Any, *, inline: bool) -> Any:
        path = self._index.paths.get(id(layer), self._builder.path)
        scope = self._start(Scope, type(layer).__name__, path, args, kwargs)
        scope.stock, scope.inline = stock_class(layer), inline
        code = inspect.unwrap(
            layer.function if scope.stock == "Lambda" else getattr(layer.call, "__func__", layer.call)
        )
        is_container = scope.kind in ("Sequential", "Functional") and not spans.is_users(code)
        scope.custom = not is_container and (stock_type(layer) is not type(layer) or "function" in vars(layer))
        scope.definition = spans.definition(code) if spans.is_users(code) else None
        with self._builder.paused():
            is_part = id(layer) in self._index.paths
            scope.config = self._index.config(layer) if is_part else configuration(layer)
            scope.weights = self._index.named_weights(layer) if is_part else {}
        if not is_container:
            self._watch_raw_code(layer, code)
        self._builder.body.append(scope)
        # Keras's own loop first calls the cell once more, only for the shapes. Unrolled, every call counts.
        with patches.replaced(layer, "unroll", True) if scope.stock == "RNN" else nullcontext():
            return self._run_scope(scope, lambda: call(layer, *args, **kwargs))

    def _on_operation(self, call: Any, operation: Any, args: Any, kwargs: Any) -> Any:
        """`a + b` in a functional model is raw code that has a name."""
        prefix = "" if self._builder.path == self._index.model.name else f"{self._builder.path}/"
        scope = self._start(Scope, "Operation", prefix + operation.name, args, kwargs)
        self._watch_raw_code(None, None)
        self._builder.body.append(scope)
        return self._run_scope(scope, lambda: call(operation, *args, **kwargs))

    def _run_scope(self, scope: Scope, call: Callable[[], Any]) -> Any:
        outer = self._in_attention
        self._in_attention = outer if scope.inline else scope.stock in ATTENTION
        try:
            with self._builder.inside(scope.body, scope.scope, sys._getframe()):
                result = call()
                self._finish(scope, result)
        finally:
            self._in_attention = outer
        return result

    def _start(self, cls: Any, kind: str, path: str, args: Any, kwargs: Any) -> Any:
        builder = self._builder
        arguments, masks = builder.argument((args, kwargs)), self._masks((args, kwargs), builder.argument)
        return cls(kind, *arguments, [], path, spans.caller(builder.boundary), masks=masks)

    def _finish(self, node: Call, result: Any) -> Call:
        builder = self._builder
        node.result = builder.argument(result)
        made = (lambda mask: Ref(builder.result(mask))) if isinstance(node, StockCall) else builder.argument
        node.result_masks = self._masks(result, made)
        node.outputs = [*(ref.value for ref in leaves(node.result, Ref)), *dict.fromkeys(node.result_masks.values())]
        return node

    def _masks(self, structure: Any, refer: Callable[[Any], Any]) -> dict[int, int]:
        pairs = ((tensor, getattr(tensor, "_keras_mask", None)) for tensor in tensors_in(structure))
        return {self._builder.result(t): refer(mask).value for t, mask in pairs if isinstance(mask, EagerTensor)}

    def _watch_raw_code(self, layer: Any, code: Any) -> None:
        """Record raw operations until the model's call ends, including those that `code` calls through an alias."""
        if not self._index.is_wrapped:
            return
        if not self._sees_raw_code:
            self._sees_raw_code = True
            self._patches.enter_context(patches.raw_code_watched(self._library, self._raw_code))
        if layer is not None and id(vars(layer)) not in self._namespaces:
            self._patches.callback(_forget_sizes, vars(layer))
            self._watch_aliases(vars(layer), is_module=False)
        for namespace in spans.users_modules(code, self._functions):
            if id(namespace) not in self._namespaces:
                self._watch_aliases(namespace, is_module=True)

    def _watch_aliases(self, namespace: dict[str, Any], *, is_module: bool) -> None:
        self._namespaces.add(id(namespace))
        self._patches.enter_context(patches.aliases_watched(namespace, is_module=is_module))


def _forget_sizes(attributes: dict[str, Any]) -> None:
    """A layer may have kept a traced size as an attribute, and is left with the plain number."""
    kept = (Traced, tf.TensorShape, tuple)
    attributes.update({name: untraced(value) for name, value in attributes.items() if isinstance(value, kept)})
