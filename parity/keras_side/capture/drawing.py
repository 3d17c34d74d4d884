"""A capture for writing a port. It keeps no tensors, and describes each layer as a whole wherever it can."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Container
from typing import Any

import tensorflow as tf

from parity.keras_side.capture import patches
from parity.keras_side.capture.builder import tensors_in
from parity.keras_side.capture.drawn_code import DrawnCode
from parity.keras_side.capture.layer_calls import Capture
from parity.keras_side.capture.sizes import untraced
from parity.keras_side.configuration import STOCK_MODULES, configuration, stock_type
from parity.keras_side.layers import Index, Stock, describe, is_attention, stock_class
from parity.program.calls import Program, Scope, StockCall
from parity.program.nodes import substitute

_FORMULAS = ("AutoContrast", "MelSpectrogram")  # stock layers that are best told by the operations inside them
# A subclass that overrides nothing else computes what its stock class does.
_HARMLESS = {"__init__", "get_config", "from_config", "compute_output_shape", "compute_output_spec", "build"}


class Drawing(Capture):
    _RAW_CODE = DrawnCode

    def __init__(self, index: Index, called: Container[int] = ()) -> None:
        """A cell whose id is in `called` also serves outside its loop, so it stays a layer of its own there too."""
        super().__init__(index, seed=0)
        self._called = called
        self.layers: dict[str, Any] = {}  # by scope, which here tells every layer apart
        self._scopes: dict[int, str] = {}
        self._made: list[Counter[str]] = [Counter()]  # for each open call, the layers that were made during it

    def program(self, outputs: Any) -> Program:
        """The program of the call that has ended with these outputs. Its last node says how they are nested."""
        builder = self._builder
        builder.add("return", (builder.argument(outputs),), {}, [])
        builder.program.outputs = [ref.value for ref in builder.argument(tensors_in(outputs))]
        return builder.program

    def watch_function(self, function: Any) -> None:
        self._watch_raw_code(None, function)

    def _on_layer(self, call: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        scope = self._scope_of(layer)
        received: dict[str, Any] = {}

        def run(*args: Any, **kwargs: Any) -> Any:
            """Keras settles the mode and the masks before it calls `call`, so they are read there."""
            with _arguments_heard(layer, received):
                return call(*args, **kwargs)

        is_loop = stock_class(layer) == "RNN" and (not _whole(layer) or id(layer.cell) in self._called)
        if is_loop or stock_class(layer) == "TimeDistributed":
            return self._over_time(run, layer, scope, args, kwargs, received)
        stock = _whole(layer) if tensors_in((args, kwargs)) else None
        if stock is None:
            body = self._builder.body
            self._made.append(Counter())
            try:
                result = self._watched_layer(run, layer, args, kwargs, inline=False)
            finally:
                self._made.pop()
            node = body[-1]
        else:
            node = self._start(StockCall, stock_class(layer) or type(layer).__name__, scope, args, kwargs)
            result = self._run_whole(node, stock, layer, lambda: run(layer, *untraced(args), **untraced(kwargs)))
            self._own_penalty(node, layer.activity_regularizer, result)
        self._name_arguments(node, scope, received)
        return result

    def _own_penalty(self, node: StockCall, penalty: Any, result: Any) -> None:
        """The user's activity regulariser is code like any other."""
        if penalty is None or type(penalty).__module__.startswith(("keras.", "tf_keras.")):
            return
        node.config["activity_regularizer"] = None
        self.watch_function(penalty if inspect.isfunction(penalty) else type(penalty).__call__)
        for tensor in tensors_in(result):
            self._builder.add("add_loss", (self._builder.argument(penalty(tensor) / tensor.shape[0]),), {}, [])

    def _run_whole(self, node: StockCall, stock: Stock, layer: Any, call: Any) -> Any:
        builder = self._builder
        with builder.paused(), patches.functions_run_eagerly(False):
            node.config = configuration(layer)
            found = {role: self._index.position.get(id(variable)) for role, variable in stock.variables.items()}
            node.weights = {role: position for role, position in found.items() if position is not None}
            has_activation = stock.fused is not None or stock.kind == "Activation"
            result = self._run_stock(node, stock, layer, call) if has_activation else call()
            result = substitute(
                result, tf.Tensor, lambda t: t if builder.known(t) is None or node.activation else _copy(t)
            )
        for tensor in tensors_in(result):
            builder.result(tensor)
        builder.body.append(self._finish(node, result))
        return result

    def _over_time(self, run: Any, layer: Any, scope: str, args: Any, kwargs: Any, received: dict[str, Any]) -> Any:
        """Run the layer unwatched, and then watch one step of what it wraps, on tensors of that step's own."""
        builder, kind = self._builder, str(stock_class(layer))
        node: Scope = self._start(Scope, kind, scope, args, kwargs)
        with builder.paused():
            node.stock, node.config = kind, configuration(layer)
            result = run(layer, *untraced(args), **untraced(kwargs))
            sequence = tensors_in(list(received.values()))[0]
            step = [_copy(sequence[:, 0])]
            if kind == "RNN":
                state = layer.get_initial_state(sequence if _is_2(layer) else len(sequence))
                step.append(tf.nest.map_structure(_copy, state))
            elif received.get("mask") is not None:
                step[0]._keras_mask = _copy(received["mask"][:, 0])
            inner = layer.cell if kind == "RNN" else layer.layer
        masks = [tensor._keras_mask for tensor in step[:1] if getattr(tensor, "_keras_mask", None) is not None]
        with builder.inside(node.body, scope, builder.boundary):
            builder.add("step", (), {}, [builder.result(tensor) for tensor in tensors_in([step, masks])])
            inner(*step, **({"training": received.get("training")} if _takes(inner, "training") else {}))
        for tensor in tensors_in(result):
            builder.result(tensor)
        self._finish(node, result)
        self._name_arguments(node, scope, received)
        builder.body.append(node)
        return result

    def _name_arguments(self, node: Any, scope: str, received: dict[str, Any]) -> None:
        """The tensors are the caller's, since Keras may have cast those that `call` got."""
        node.scope, (first, *_) = scope, received or [""]
        given = (
            {**dict(zip(received, node.args)), **node.kwargs} if len(node.args) <= len(received) else {first: node.args}
        )
        settled = (name for name in received if given.get(name) is None or name == "training")
        arguments = {**given, **{name: self._builder.argument(received[name]) for name in settled}}
        if first in arguments:
            node.args, node.kwargs = (arguments.pop(first),), arguments
            node.__post_init__()

    def _scope_of(self, layer: Any) -> str:
        if id(layer) not in self._index.paths:  # it is made anew in each call, so only its turn tells it apart
            kind = type(layer).__name__
            self._made[-1][kind] += 1
            return f"{self._builder.path}/{kind} {self._made[-1][kind]}"
        if id(layer) not in self._scopes:
            scope = self._index.paths[id(layer)]
            while scope in self.layers:
                scope += "'"
            self._scopes[id(layer)], self.layers[scope] = scope, layer
        return self._scopes[id(layer)]


def _whole(layer: Any) -> Stock | None:
    """The description of a layer that PyTorch has a counterpart of, or None if its inside has to be watched."""
    kind, stock = stock_class(layer), stock_type(layer)
    own = type(layer).__mro__[: type(layer).__mro__.index(stock)] if stock else ()
    if kind in _FORMULAS or any(
        inspect.isfunction(method) and name not in _HARMLESS and hasattr(stock, name)
        for cls in own
        if not cls.__module__.startswith(STOCK_MODULES)
        for name, method in vars(cls).items()
    ):
        return None
    if kind == "GaussianNoise":
        return Stock(kind, {}, layer)
    if is_attention(layer):
        parts = {name[1:-6]: part for name, part in vars(layer).items() if name.endswith("_dense") and part is not None}
        weights = {f"{name}_{role}": getattr(parts[name], role) for name in parts for role in ("kernel", "bias")}
        return Stock(str(kind), {role: weight for role, weight in weights.items() if weight is not None}, layer)
    if kind in ("Attention", "AdditiveAttention"):
        weights = {name: getattr(layer, name, None) for name in ("scale", "concat_score_weight")}
        return Stock(kind, {role: weight for role, weight in weights.items() if weight is not None}, layer)
    return describe(layer)


def _arguments_heard(layer: Any, received: dict[str, Any]) -> Any:
    original = layer.call

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            is_keywords = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            received.update(value if is_keywords else {name: value})
        return original(*args, **kwargs)

    call.__wrapped__, call.autograph_info__ = original, None  # type: ignore[attr-defined]
    return patches.replaced(layer, "call", call)


def _takes(layer: Any, name: str) -> bool:
    return name in inspect.signature(layer.call).parameters or hasattr(layer, "layers")


def _is_2(layer: Any) -> bool:
    return "inputs" in inspect.signature(layer.get_initial_state).parameters


def _copy(tensor: Any) -> Any:
    copy = tf.identity(tensor)
    if getattr(tensor, "_keras_mask", None) is not None:
        copy._keras_mask = tensor._keras_mask
    return copy
