"""Activation layers."""

import numpy as np

from parity.translation import activations
from parity.translation.code import Setting, filled, from_float32
from parity.translation.layer import Layer
from parity.translation.lines import Var
from parity.translation.registry import writes
from parity.translation.writer import Writer


@writes("Activation", channels="same")
def activation(w: Writer, layer: Layer) -> Var:
    is_custom = isinstance(layer["activation"], dict)  # the node that follows holds its code
    return w.tensor(layer.x) if is_custom else activations.activated(w, layer.x, layer.function("activation"))


@writes("ReLU ThresholdedReLU", channels="same")
def relu(w: Writer, layer: Layer) -> Var:
    cap = None if layer["max_value"] is None else _as_given(layer["max_value"])
    threshold = layer["threshold"] or layer["theta"] or 0.0
    return activations.rectified(w, layer.x, _as_given(layer["negative_slope"] or 0.0), cap, _as_given(threshold))


@writes("LeakyReLU", channels="same")
def leaky_relu(w: Writer, layer: Layer) -> Var:
    slope = layer["alpha"] if layer["negative_slope"] is None else layer["negative_slope"]
    return activations.rectified(w, layer.x, _as_given(slope), None, 0.0)


@writes("ELU", channels="same")
def elu(w: Writer, layer: Layer) -> Var:
    return activations.with_setting(w, layer.x, "elu", _as_given(layer["alpha"]))


@writes("Softmax", channels="same")
def softmax(w: Writer, layer: Layer) -> Var:
    if (mask := layer.kwargs.get("mask")) is None:
        return activations.activated(w, layer.x, "softmax", layer["axis"])
    x, mask = w.plain(layer.x), w.plain(w.flags(mask))
    y = activations.activated(w, w.line(f"{x}.masked_fill(~{mask}, -1e9)"), "softmax", layer["axis"])
    return y if w.is_keras_2 else w.line(f"{y} * {mask}")


@writes("PReLU", channels="same")
def prelu(w: Writer, layer: Layer) -> Var:
    """`nn.PReLU` has one slope, or one for each position along axis 1. Keras has one for each element by default."""
    x, shape = w.floating(layer.x), [1, *layer.shape("slope")]
    varying = [axis for axis, size in enumerate(shape) if size > 1]
    if varying in ([], list(x.layout[1:2])):
        constructor = filled("nn.PReLU(num_parameters=1)", int(np.prod(shape)))
        module = layer.module("prelu", constructor, {"weight": layer.stored("slope", np.ravel)})
    else:
        x = x if x.layout[0] == 0 else w.plain(x)
        axes = tuple(axis - 1 for axis in x.layout[1:])
        constructor = f"ElementwisePReLU({Setting('shape', tuple(shape[axis + 1] for axis in axes))})"
        module = layer.module("prelu", constructor, {"weight": layer.moved("slope", axes)})
    return w.keeping(f"{module}({x})", x)


def _as_given(number: float) -> float:
    """Keras 2 keeps these settings in float32."""
    return from_float32(number) if float(np.float32(number)) == number else float(number)
