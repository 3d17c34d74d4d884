"""Layers that rescale, resize and crop, and the common augmentations."""

from typing import Any

import numpy as np

from parity.layers.step import each_rank
from parity.translation.broadcasting import aligned
from parity.translation.code import Setting, Unwritable, arguments, commas
from parity.translation.layer import Layer
from parity.translation.lines import Var
from parity.translation.registry import writes
from parity.translation.stock.dropout import in_training
from parity.translation.writer import Writer

_MODES = {"nearest": "nearest-exact", "bilinear": "bilinear"}
FILLS = {"reflect": "reflection", "nearest": "border", "constant": "zeros"}


@writes("Rescaling", channels="same")
def rescaling(w: Writer, layer: Layer) -> Var:
    x, scale, offset = w.tensor(layer.x), layer["scale"], layer["offset"]
    if isinstance(scale, list) or isinstance(offset, list):
        factors = [np.array(each, np.float32) if isinstance(each, list) else each for each in (scale, offset)]
        (x, scale, shift), layout = aligned(w, [x, *factors])
        return w.line(f"{x} * {scale}" + (f" + {shift}" if offset else ""), layout=layout)
    scale, shift = Setting("scale", float(scale)), Setting("offset", offset, 0)
    code = f"{x} * {scale}" + (f" + {Setting('offset', offset)}" if offset else "")
    return w.keeping(code, x, f"Rescale({scale}, offset={shift})")


@writes(*each_rank("UpSampling{}D"), channels=1, least_rank=4)
def up_sampling(w: Writer, layer: Layer) -> Var:
    x, mode = w.floating(layer.x), layer["interpolation"] or "nearest"
    if x.rank == 3 and x.is_plain and w.result.channels != 1:
        return w.line(f"{x}.repeat_interleave({Setting('scale_factor', layer['size'])}, dim=1)")
    x = w.channels_first(x, layer["data_format"])
    if mode not in _MODES:
        size = [f"{w.size(x, axis)} * {int(n)}" for axis, n in zip(x.layout[2:], layer["size"], strict=True)]
        return resized(w, x, size, mode)
    settings = arguments("scale_factor=None, mode='nearest'", layer["size"], mode)
    return w.keeping(f"F.interpolate({x}, {settings})", x, f"nn.Upsample({settings})")


def resized(w: Writer, x: Var, size: list[Any], method: str, antialias: bool = False) -> Var:
    if method == "bicubic" and not antialias and x.rank == 4:
        return w.keeping(f"resize_bicubic({x}, {size[0]}, {size[1]})", x)
    if method not in _MODES or x.rank != 4:
        raise Unwritable(f"with the method {method}")
    settings = f"({commas(size)}), mode={_MODES[method]!r}"
    is_smoothed, is_static = antialias and method == "bilinear", all(isinstance(n, Setting) for n in size)
    module = f"nn.Upsample({settings})" if is_static and not is_smoothed else ""
    return w.keeping(f"F.interpolate({x}, {settings}{', antialias=True' * is_smoothed})", x, module)


@writes("Resizing", channels=1)
def resizing(w: Writer, layer: Layer) -> Var:
    x, size = w.channels_first(layer.x, layer["data_format"]), w.sizes([layer["height"], layer["width"]])
    if layer["pad_to_aspect_ratio"]:
        raise Unwritable("with pad_to_aspect_ratio")
    if layer["crop_to_aspect_ratio"]:
        x = w.line(f"crop_to_ratio({x}, {size[0]}, {size[1]})", x)
    return resized(w, x, size, layer["interpolation"], bool(layer["antialias"]))


@writes("CenterCrop RandomCrop", channels="same")
def crop(w: Writer, layer: Layer) -> Var:
    """Outside training, Keras 3's `RandomCrop` leaves the image whole, and Keras 2's resizes it."""
    x = w.channels_first(layer.x, layer["data_format"])
    if x.rank != 4 or layer["height"] > x.shape[x.layout[2]] or layer["width"] > x.shape[x.layout[3]]:
        raise Unwritable("to a size that the image does not have")
    size = arguments("height, width", layer["height"], layer["width"])
    if layer.kind == "CenterCrop":
        return w.keeping(f"{layer.module('crop', f'CenterCrop({size})')}({x})", x)
    kind = "RandomCropOrResize" if w.out.shape != x.shape else "RandomCrop"
    return w.keeping(f"{layer.random_module('crop', f'{kind}({size})')}({x})", x)


def _range(factor: Any) -> tuple[float, float]:
    low, high = sorted(factor) if isinstance(factor, list | tuple) else (-abs(factor), abs(factor))
    return float(low), float(high)


def _augmented(w: Writer, layer: Layer, constructor: str) -> Var:
    x, hint = w.floating(layer.x), layer.kind.removeprefix("Random").lower()
    if x.rank != 4:
        raise Unwritable("on anything but a batch of images")
    if layer.mode is False:
        return x
    return in_training(w, layer, w.channels_first(x, layer["data_format"]), hint, constructor)


@writes("RandomFlip", channels=1)
def random_flip(w: Writer, layer: Layer) -> Var:
    dims = tuple(dim for word, dim in (("vertical", 2), ("horizontal", 3)) if word in layer["mode"])
    module = f"RandomFlip(dims={Setting('dims', dims)})"
    if w.is_keras_2 and len(dims) == 2:  # it draws for each axis, where Keras 3 draws once
        module = "nn.Sequential(RandomFlip(dims=(3,)), RandomFlip(dims=(2,)))"
    return _augmented(w, layer, module)


@writes("RandomRotation RandomZoom RandomTranslation", channels=1)
def random_affine(w: Writer, layer: Layer) -> Var:
    if layer["fill_mode"] not in FILLS or (layer["fill_mode"] == "constant" and layer["fill_value"]):
        raise Unwritable("with this filling")
    factors = [layer["factor"]] if layer.kind == "RandomRotation" else [layer["height_factor"], layer["width_factor"]]
    ranges = commas(Setting("factor", _range(factor)) for factor in factors if factor is not None)
    modes = arguments("mode='bilinear', padding_mode='reflection'", layer["interpolation"], FILLS[layer["fill_mode"]])
    return _augmented(w, layer, f"{layer.kind}({ranges}, {modes})")


@writes("RandomContrast RandomBrightness", channels=1)
def random_colour(w: Writer, layer: Layer) -> Var:
    factor, limits = layer["factor"], tuple(layer["value_range"] or (0, 255))
    if layer.kind == "RandomContrast":
        low, high = factor if isinstance(factor, list | tuple) else (factor, factor)
        factor = (round(1 - low, 12), round(1 + high, 12))
    settings = f"{Setting('factor', _range(factor))}, limits={Setting('limits', limits, (0, 255))}"
    return _augmented(w, layer, f"{layer.kind}({settings})")
