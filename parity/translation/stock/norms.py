"""Normalisation layers. A scale or a shift that Keras leaves out and PyTorch cannot is frozen at its first value."""

import math
from typing import Any

import numpy as np

from parity.recording.data import Array
from parity.translation.code import Setting, Unwritable, arguments, filled
from parity.translation.layer import Layer
from parity.translation.lines import Stored, Var
from parity.translation.registry import writes
from parity.translation.writer import Writer


def _axes(layer: Layer, rank: int) -> list[int]:
    return sorted(int(axis) % rank for axis in np.atleast_1d(-1 if layer["axis"] is None else layer["axis"]))


def _stored(layer: Layer, x: Var, **keys: str) -> dict[str, Stored | None]:
    def ordered(values: Array) -> Array:
        return values if x.order is None else values[x.order]

    return {key: layer.stored(role, ordered) for key, role in {"weight": "scale", "bias": "shift", **keys}.items()}


def _with_both(layer: Layer, constructor: str) -> str:
    """For a module that has a scale and a shift, or neither."""
    if layer.has("scale") == layer.has("shift"):
        return constructor
    return f"freeze({constructor}, {'bias' if layer.has('scale') else 'weight'!r})"


def _axis_second(w: Writer, x: Var, axis: int) -> Var:
    is_there = x.layout[:2] == (0, axis)
    return x if is_there else w.arranged(x, (0, axis, *(other for other in range(1, x.rank) if other != axis)))


@writes("BatchNormalization SyncBatchNormalization", channels=1, least_rank=4)
def batch_norm(w: Writer, layer: Layer) -> Var:
    x = w.floating(layer.x)
    axis, *others = _axes(layer, x.rank)
    if others or layer["renorm"] or layer["virtual_batch_size"] or not 1 < x.rank < 6:
        raise Unwritable("with these settings")
    x, rank = _axis_second(w, x, axis), max(x.rank - 2, 1)
    mode, mask = layer.mode if layer["trainable"] else False, layer.kwargs.get("mask")
    kind = {None: "nn.BatchNorm", False: "FrozenBatchNorm", True: "TrainingBatchNorm"}[mode]
    kind, mask = ("MaskedBatchNorm", mask) if mask is not None and mode is None else (kind, None)
    momentum = 0.1 if mode is False else round(1 - layer["momentum"], 12)  # the default, where nothing reads it
    settings = x.shape[axis], layer["epsilon"], momentum, layer.has("scale") or layer.has("shift")
    signature = f"{kind}{rank}d(num_features, eps=1e-5, momentum=0.1, affine=True)"
    constructor = _with_both(layer, filled(signature, *settings))
    module = layer.module("bn", constructor, _stored(layer, x, running_mean="mean", running_var="variance"))
    return w.keeping(f"{module}({x})" if mask is None else f"{module}({x}, {w.flags(mask)})", x)


@writes("LayerNormalization RMSNormalization", channels="same")
def layer_norm(w: Writer, layer: Layer) -> Var:
    x = w.floating(layer.x)
    axes, has_weights = _axes(layer, x.rank), bool(layer.positions)
    is_rms, shape = layer.kind == "RMSNormalization", [x.shape[axis] for axis in axes]
    kind, size = "nn.LayerNorm", Setting("num_features", shape[0] if len(shape) == 1 else tuple(shape))
    only_scales = is_rms or layer["rms_scaling"]
    if x.has_channels_first and axes == [x.rank - 1] and w.result.channels == 1 and not only_scales:
        kind = "ChannelNorm"
    elif list(x.layout[-len(axes) :]) != axes:
        x = w.arranged(x, (*(axis for axis in range(x.rank) if axis not in axes), *axes))
    if only_scales:
        kind = "nn.RMSNorm" if is_rms else "DeviationNorm"
        constructor = f"{kind}({size}, eps={Setting('eps', layer['epsilon'] or 1e-7)})"
    else:
        has_bias = layer.has("shift") or not has_weights
        settings = arguments("eps=1e-5, elementwise_affine=True, bias=True", layer["epsilon"], has_weights, has_bias)
        constructor = f"{kind}({size}, {settings})"
        constructor = constructor if layer.has("scale") else _with_both(layer, constructor)
    return w.keeping(f"{layer.module('norm', constructor, _stored(layer, x))}({x})", x)


@writes("GroupNormalization", channels=1, least_rank=4)
def group_norm(w: Writer, layer: Layer) -> Var:
    x = w.floating(layer.x)
    (axis,) = _axes(layer, x.rank)
    x, channels = _axis_second(w, x, axis), x.shape[axis]
    settings = channels if layer["groups"] == -1 else layer["groups"], channels, layer["epsilon"], bool(layer.positions)
    constructor = _with_both(layer, filled("nn.GroupNorm(num_groups, num_channels, eps=1e-5, affine=True)", *settings))
    return w.keeping(f"{layer.module('norm', constructor, _stored(layer, x))}({x})", x)


@writes("UnitNormalization", channels="same")
def unit_norm(w: Writer, layer: Layer) -> Var:
    x = w.floating(layer.x)
    floor = ", eps=1e-6" * w.is_keras_2
    return w.keeping(f"F.normalize({x}, dim={x.dims(layer['axis'])}{floor})", x)


@writes("Normalization", channels="same")
def normalization(w: Writer, layer: Layer) -> Var:
    x = w.floating(layer.x)
    axes = [] if layer["axis"] in (None, []) else _axes(layer, x.rank)
    x = x if len(axes) < 2 else w.plain(x)
    first = min(map(x.layout.index, axes), default=x.rank)
    shape = tuple(x.shape[axis] if axis in axes else 1 for axis in x.layout[first:])
    kind, stored = "Denormalize" if layer["invert"] else "Normalize", {}
    if layer.has("mean"):
        stored = {role: layer.stored(role, lambda values: values.reshape(shape)) for role in ("mean", "variance")}
        statistics = f"torch.zeros({w.shape(shape)}), torch.ones({w.shape(shape)})"
    else:
        statistics = ", ".join(_given(w, layer[role], shape, role) for role in ("mean", "variance"))
    return w.keeping(f"{layer.module('normalize', f'{kind}({statistics})', stored)}({x})", x)


def _given(w: Writer, values: Any, shape: tuple[int, ...], hint: str) -> str:
    """Code for a statistic that the user passed as a setting. A single number stands for all positions."""
    array = np.array(values, w.precision if w.precision == "float64" else np.float32).ravel()
    needs_axes = len(shape) > 1 and array.size == math.prod(shape)
    return f"torch.tensor({w.values(array, hint)})" + f".view{shape}" * needs_axes
