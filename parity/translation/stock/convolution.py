"""Convolutions. `layers/convolution.py` shows how each kernel is laid out."""

from typing import Any

from parity.layers.convolution import DepthwiseConvolution
from parity.layers.step import each_rank
from parity.layers.window import Window, per_axis
from parity.translation import windows
from parity.translation.code import filled
from parity.translation.layer import Layer
from parity.translation.lines import Stored, Var, kernel_layout
from parity.translation.registry import writes
from parity.translation.writer import Writer

_CONV = "(in_channels, out_channels, kernel_size, stride=1, padding=0, dilation=1, groups=1, bias=True)"
_TRANSPOSED = "(in_channels, out_channels, kernel_size, stride=1, padding=0, output_padding=0, dilation=1, bias=True)"


def window_of(layer: Layer) -> Window:
    size = tuple(layer["kernel_size"])
    return Window(size, *(per_axis(layer[key], len(size)) for key in ("strides", "dilation_rate")))


def _weights(layer: Layer) -> dict[str, Stored | None]:
    return {"weight": layer.moved("kernel", kernel_layout(len(layer.shape("kernel")))), "bias": layer.stored("bias")}


def _convolved(
    w: Writer, layer: Layer, channels: int, groups: int, stored: dict[str, Any], hint: str, part: str = ""
) -> Var:
    x, window = w.channels_first(layer.x, layer["data_format"]), window_of(layer)
    inputs = x.shape[x.layout[1]]
    x, padding = windows.for_convolution(w, x, window, layer["padding"], may_change=not layer.has_one_size)
    settings = inputs, channels, window.size, window.stride, padding, window.dilation, groups, bool(stored.get("bias"))
    module = layer.module(hint, filled(f"nn.Conv{len(window.size)}d{_CONV}", *settings), stored, part)
    return w.keeping(f"{module}({x})", x)


@writes(*each_rank("Conv{}D"), channels=1)
def convolution(w: Writer, layer: Layer) -> Var:
    return _convolved(w, layer, layer.shape("kernel")[-1], layer["groups"] or 1, _weights(layer), "conv")


@writes(*each_rank("DepthwiseConv{}D", "12"), *each_rank("SeparableConv{}D", "12"), channels=1)
def depthwise(w: Writer, layer: Layer) -> Var:
    *window, groups, multiplier = layer.shape("depthwise")
    kernel = {"weight": layer.stored("depthwise", DepthwiseConvolution.depthwise_out_first)}
    if not layer.has("kernel"):
        return _convolved(w, layer, groups * multiplier, groups, {**kernel, "bias": layer.stored("bias")}, "depthwise")
    x = _convolved(w, layer, groups * multiplier, groups, kernel, "depthwise", "depthwise")
    settings = *layer.shape("kernel")[-2:], 1, 1, 0, 1, 1, layer.has("bias")  # a window of one element
    constructor = filled(f"nn.Conv{len(window)}d{_CONV}", *settings)
    return w.keeping(f"{layer.module('pointwise', constructor, _weights(layer), 'pointwise')}({x})", x)


@writes(*each_rank("Conv{}DTranspose"), channels=1)
def transposed(w: Writer, layer: Layer) -> Var:
    x, window = w.channels_first(layer.x, layer["data_format"]), window_of(layer)
    *_, outputs, inputs = layer.shape("kernel")
    padding, extra, rest = windows.for_transposed(w, x, window, layer["padding"])
    settings = inputs, outputs, window.size, window.stride, padding, extra, window.dilation, layer.has("bias")
    constructor = filled(f"nn.ConvTranspose{len(window.size)}d{_TRANSPOSED}", *settings)
    module = layer.module("deconv", constructor, _weights(layer))
    return windows.cropped_at_end(w, w.keeping(f"{module}({x})", x), rest)
