"""Pooling. Keras leaves the padding out of a maximum and out of an average."""

import math
from typing import Any

from parity.layers.step import each_rank
from parity.layers.window import Window, per_axis
from parity.translation import windows
from parity.translation.code import Setting, arguments
from parity.translation.layer import Layer
from parity.translation.lines import Var, plain
from parity.translation.registry import writes
from parity.translation.writer import Writer


@writes(*each_rank("MaxPooling{}D"), *each_rank("AveragePooling{}D"), channels=1)
def pooling(w: Writer, layer: Layer) -> Var:
    x = w.channels_first(layer.x, layer["data_format"])
    kind = "Max" if layer.kind.startswith("Max") else "Avg"
    return pooled(w, x, kind, layer["pool_size"], layer["strides"], layer["padding"])


def pooled(w: Writer, x: Var, kind: str, size: Any, stride: Any, mode: str) -> Var:
    rank = x.rank - 2
    window = Window(per_axis(size, rank), per_axis(stride or size, rank), (1,) * rank)
    stock = _stock_padding(window, mode, windows.spatial_sizes(x, window))
    if stock is None and kind == "Avg":
        settings = arguments("window, stride", window.size, window.stride)
        return w.keeping(f"average_same{rank}d({x}, {settings})", x)
    if stock is None:
        pads = windows.fixed_pads(window, mode, windows.spatial_sizes(x, window))
        x = windows.padded(w, x, pads, -math.inf) if pads else windows.padded_same(w, x, window, -math.inf)
    padding, is_ceil = stock or ([0], False)
    values = window.size, None if window.stride == window.size else window.stride, padding, is_ceil
    settings = arguments("kernel_size, stride=None, padding=0, ceil_mode=False", *values)
    if kind == "Avg":
        settings += ", " + arguments("count_include_pad=True", not any(padding))
    return w.keeping(f"F.{kind.lower()}_pool{rank}d({x}, {settings})", x, f"nn.{kind}Pool{rank}d({settings})")


def _stock_padding(window: Window, mode: str, sizes: list[list[int]]) -> tuple[list[int], bool] | None:
    """The `padding` and the `ceil_mode` that put PyTorch's windows where Keras's are, at all these sizes."""
    pads = [window.keras_pads(mode, each) for each in sizes]
    padding = [before for before, _ in pads[0]]
    if any([before for before, _ in each] != padding for each in pads):
        return None

    def fits(rounded: Any) -> bool:
        """Whether PyTorch has as many windows as Keras. It drops one that would start in the padding at the end."""
        return all(
            min(rounded((n + 2 * before - k) / s) + 1, math.ceil((n + before) / s)) == (n + before + after - k) // s + 1
            for each, own in zip(sizes, pads, strict=True)
            for n, (before, after), k, s in zip(each, own, window.size, window.stride, strict=True)
        )

    is_large_enough = all(n + 2 * p >= k for n, p, k in zip(sizes[0], padding, window.size, strict=True))
    options = ((padding, rounded is math.ceil) for rounded in (math.floor, math.ceil) if fits(rounded))
    return next(options, None) if is_large_enough else None


@writes(*each_rank("GlobalMaxPooling{}D"), *each_rank("GlobalAveragePooling{}D"))
def global_pooling(w: Writer, layer: Layer) -> Var:
    x, is_max = w.floating(layer.x), "Max" in layer.kind
    axes = range(2, x.rank) if layer["data_format"] == "channels_first" else range(1, x.rank - 1)
    keep = ", keepdim=True" * bool(layer["keepdims"])
    if (mask := layer.kwargs.get("mask")) is not None and not is_max:
        x, axis = w.plain(x), axes[0]
        mask = w.line(f"{w.flags(mask)}.unsqueeze({2 if axis == 1 else 1})", x, dtype="bool", hint="mask")
        return w.line(f"({x} * {mask}).sum({axis}{keep}) / {mask}.sum({axis}{keep})")
    dims, layout = x.dims(sorted(axes, key=x.layout.index)), x.layout if keep else plain(2)
    modules = [f"nn.Adaptive{'Max' if is_max else 'Avg'}Pool{x.rank - 2}d(1)", "" if keep else "nn.Flatten()"]
    if [x.layout.index(axis) for axis in axes] != list(range(2, x.rank)):
        modules = []
    return w.line(f"{x}.{'amax' if is_max else 'mean'}({dims}{keep})", None, *modules, layout=layout)


@writes(*each_rank("AdaptiveMaxPooling{}D"), *each_rank("AdaptiveAveragePooling{}D"), channels=1)
def adaptive_pooling(w: Writer, layer: Layer) -> Var:
    x, kind = w.channels_first(layer.x, layer["data_format"]), "Max" if "Max" in layer.kind else "Avg"
    size = Setting("output_size", per_axis(layer["output_size"], x.rank - 2))
    function = f"F.adaptive_{kind.lower()}_pool{x.rank - 2}d"
    return w.keeping(f"{function}({x}, {size})", x, f"nn.Adaptive{kind}Pool{x.rank - 2}d({size})")
