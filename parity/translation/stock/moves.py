"""Layers that only move values about."""

from typing import Any

import numpy as np

from parity.layers.step import each_rank
from parity.translation import windows
from parity.translation.code import Setting
from parity.translation.layer import Layer
from parity.translation.lines import Var
from parity.translation.registry import writes
from parity.translation.reshaping import reshaped, transposed
from parity.translation.writer import Writer


@writes("Identity InputLayer ActivityRegularization", channels="same")
def identity(w: Writer, layer: Layer) -> Any:
    return layer.x


@writes("Reshape Flatten")
def reshape(w: Writer, layer: Layer) -> Var:
    x = w.tensor(layer.x)
    if layer.kind == "Flatten" and layer["data_format"] == "channels_first" and x.rank > 2:
        axes = [0, *range(2, x.rank), 1]  # Keras moves the channels to the end before it flattens
        moved = x.like(layout=tuple(map(axes.index, x.layout)))
        moved.shape, moved.free = tuple(x.shape[axis] for axis in axes), tuple(x.free[axis] for axis in axes)
        w.add([moved], f"{x}", kind="alias")
        x = moved
    rest = [-1 if is_free else size for size, is_free in zip(w.out.shape[1:], w.out.free[1:], strict=True)]
    return reshaped(w, x, [w.size(x, 0), *w.sizes(rest)])


@writes("Permute")
def permute(w: Writer, layer: Layer) -> Var:
    return transposed(w, w.tensor(layer.x), [0, *layer["dims"]])


@writes("RepeatVector")
def repeat_vector(w: Writer, layer: Layer) -> Var:
    return w.line(f"{w.plain(layer.x)}.unsqueeze(1).expand(-1, {Setting('length', layer['n'])}, -1)")


def _spatial(layer: Layer, x: Var, setting: str) -> dict[int, tuple[int, int]]:
    """By axis of the PyTorch tensor, the two amounts of a setting."""
    first = 2 if layer["data_format"] == "channels_first" else 1
    amounts = np.reshape(layer[setting], (-1, 2)).tolist()
    return {x.layout.index(first + n): (before, after) for n, (before, after) in enumerate(amounts)}


@writes(*each_rank("ZeroPadding{}D"), channels="same")
def zero_padding(w: Writer, layer: Layer) -> Var:
    x = w.tensor(layer.x)
    amounts = _spatial(layer, x, "padding")
    pads = [amounts.get(dim, (0, 0)) for dim in range(min(amounts), x.rank)]
    result = windows.padded(w, x, pads)
    if result is not x:
        result.shape = w.out.shape
        if sorted(amounts) == list(range(2, x.rank)):  # a convolution may then take the padding over
            w.zero_padded[result] = x, pads
    return result


@writes(*each_rank("Cropping{}D"), channels="same")
def cropping(w: Writer, layer: Layer) -> Var:
    x = w.tensor(layer.x)
    amounts = _spatial(layer, x, "cropping")
    pairs = [amounts.get(dim, (0, 0)) for dim in range(x.rank)]
    key = ", ".join(f"{before or ''}:{-after or ''}" for before, after in pairs[: max(amounts) + 1])
    pads = [-amount for pair in reversed(pairs[min(amounts) :]) for amount in pair]
    return w.keeping(f"{x}[{key}]", x, windows.pad_module(pads))


@writes("Masking")
def masking(w: Writer, layer: Layer) -> Var:
    x = w.plain(layer.x)
    like = x.like(shape=x.shape[:-1], free=x.free[:-1], layout=x.layout[:-1])
    value = Setting("mask_value", layer["mask_value"])
    layer.mask = w.line(f"({x} != {value}).any(-1)", like, dtype="bool", hint="mask")
    return w.line(f"{x} * {layer.mask}.unsqueeze(-1)")
