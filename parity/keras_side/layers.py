"""Name a model's layers and weights, and describe the stock ones. Serves Keras 3 and tf_keras."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from parity.keras_side.configuration import STOCK_MODULES, configuration, stock_type
from parity.layers import family_of_kind
from parity.layers.lookups import Categories
from parity.layers.recurrent import Recurrent
from parity.program.settings import ATTENTION
from parity.recording.data import Array, Weight, as_text, is_text


@dataclass
class Stock:
    """A layer that is recorded as a whole, because what it does is known."""

    kind: str
    variables: dict[str, Any]
    layer: Any  # the one inside, if it is wrapped
    fused: Any = None  # the layer that holds a fused activation

    @cached_property
    def settings(self) -> dict[str, Any]:
        return configuration(self.layer)


def to_numpy(tensor: Any) -> Array:
    """Half precision is widened, as NumPy has no bfloat16."""
    tensor = tf.convert_to_tensor(tensor)
    if tensor.dtype == tf.string:
        return as_text(np.asarray(tensor.numpy(), object))
    return np.asarray(tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor)


def to_tensor(array: Array) -> Any:
    if not is_text(array):
        return tf.constant(array)
    return tf.constant([string.encode(errors="surrogateescape") for string in array.flat], tf.string, array.shape)


def weights_of(layer: Any) -> list[Any]:
    """Keras 2 lists a lookup's vocabulary among the weights, though it is no variable."""
    return [weight for weight in layer.weights if hasattr(weight, "shape")]


def backing(variable: Any) -> Any:
    """The `tf.Variable` behind a Keras weight. Inside a mixed-precision layer, the weight itself reads as a cast."""
    return getattr(variable, "_variable", variable) if isinstance(variable, tf.Variable) else variable._value


def stock_class(layer: Any) -> str | None:
    return getattr(stock_type(layer), "__name__", None)


def children(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def describe(layer: Any) -> Stock | None:
    """None for a layer whose inside has to be watched: a container, or custom code."""
    if type(layer).__name__ == "TensorFlowOpLayer":  # Keras 2 can run it only inside a graph, where nothing is seen
        return Stock("Ops", {}, layer)
    kind = stock_class(layer)
    if kind is None or not type(layer).call.__module__.startswith(STOCK_MODULES):
        return None
    if kind == "TimeDistributed":
        return describe(layer.layer)
    if kind == "Bidirectional":
        forward, backward = describe(layer.forward_layer), describe(layer.backward_layer)
        if not (forward and backward):
            return None
        variables = {**forward.variables, **{f"backward_{role}": v for role, v in backward.variables.items()}}
        return Stock(forward.kind, variables, forward.layer)
    holder = getattr(layer, "cell", layer)
    if holder is not layer:
        if not type(holder).__module__.startswith(STOCK_MODULES) or hasattr(holder, "cells"):
            return None
        kind = type(holder).__name__[: -len("Cell")] if kind == "RNN" else kind
    elif issubclass(family_of_kind(kind), Categories):  # its parts and its counts are its own affair
        return Stock(kind, {}, layer)
    elif (children(layer) and not hasattr(layer, "activation")) or kind in ("Lambda", "GaussianNoise"):
        return None
    family = family_of_kind(kind)
    if not family.roles:
        return None if weights_of(layer) or children(layer) else Stock(kind, {}, layer)
    owned = {id(variable) for variable in layer.weights} - {id(getattr(holder, n, None)) for n in family.bookkeeping}
    found = ((role, getattr(holder, name, None)) for role, names in family.roles.items() for name in names.split())
    variables = {role: variable for role, variable in found if id(variable) in owned}
    if len(variables) < len(owned):  # LoRA, quantisation, a weighted activation
        return None
    activation = getattr(layer, "activation", None)
    fused = not issubclass(family, Recurrent) and getattr(activation, "__name__", activation) not in (None, "linear")
    return Stock(kind, variables, layer, layer if fused else None)


class Index:
    """The layers and weights of one built model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.is_wrapped = True  # whether a capture may wrap the functions that raw code calls, or sees only kernels
        self.layers: list[Any] = []
        self.paths: dict[int, str] = {}
        self.stock: dict[int, Stock | None] = {}
        self.variables: list[Any] = weights_of(model)
        self.position = {id(variable): index for index, variable in enumerate(self.variables)}
        self.loops: dict[object, Any] = {}  # those of recurrent layers, compiled once for all passes
        self._owners: dict[int, tuple[str, str]] = {}
        self._configs: dict[int, dict[str, Any]] = {}
        self._named_weights: dict[int, dict[str, int]] = {}
        self._visit(model, model.name, "", whole=False)

    def layer_at(self, path: str) -> Any:
        """The stock layer that has a path, out of any wrapper."""
        return next(stock.layer for key, stock in self.stock.items() if stock and self.paths[key] == path)

    def config(self, layer: Any) -> dict[str, Any]:
        """A layer's whole configuration, which is read once for all passes."""
        if id(layer) not in self._configs:
            self._configs[id(layer)] = configuration(layer)
        return self._configs[id(layer)]

    def named_weights(self, layer: Any) -> dict[str, int]:
        """The positions of a watched layer's own weights. A stock layer also owns those of its parts."""
        if id(layer) not in self._named_weights:
            path, is_stock = self.paths[id(layer)], stock_type(layer) is not None
            named = self._named_weights[id(layer)] = {}
            for position, weight in enumerate(self.weights):
                if weight.layer == path or (is_stock and weight.layer.startswith(f"{path}/")):
                    name = weight.path[len(path) + 1 :]
                    while name in named:
                        name += "'"
                    named[name] = position
        return self._named_weights[id(layer)]

    def _visit(self, layer: Any, path: str, part: str, *, whole: bool) -> None:
        """The parts of attention and of a stock layer go under the name that the user gave it."""
        self.layers.append(layer)
        self.paths[id(layer)] = path
        self.stock[id(layer)] = describe(layer)
        whole = whole or self.stock[id(layer)] is not None or is_attention(layer)
        prefix = "" if layer is self.model else f"{path}/"
        taken: set[str] = set()
        for child in children(layer):
            if id(child) in self.paths:
                continue
            name = child.name
            while name in taken:
                name += "'"
            taken.add(name)
            if not whole:
                self._visit(child, prefix + name, "", whole=False)
            else:
                named = is_attention(layer) or stock_class(layer) == "Bidirectional"
                self._visit(child, path, f"{part}{name}/" if named else part, whole=True)
        for variable in weights_of(layer):
            self._owners.setdefault(id(variable), (path, part + re.sub(":0$", "", variable.name.split("/")[-1])))

    @cached_property
    def weights(self) -> list[Weight]:
        trainable = {id(variable) for variable in self.model.trainable_weights}
        return [
            Weight(*self._owners[id(v)], list(v.shape), tf.as_dtype(v.dtype).name, id(v) in trainable)
            for v in self.variables
        ]

    @cached_property
    def by_shape(self) -> dict[tuple[int, ...], list[int]]:
        positions: dict[tuple[int, ...], list[int]] = {}
        for position, weight in enumerate(self.weights):
            positions.setdefault(tuple(weight.shape), []).append(position)
        return positions

    @cached_property
    def precision(self) -> str:
        used = {layer.compute_dtype for layer in self.layers if weights_of(layer) and not children(layer)}
        return next((name for name in ("bfloat16", "float16", "float32", "float64") if name in used), "float32")


def is_attention(layer: Any) -> bool:
    return stock_class(layer) in ATTENTION
