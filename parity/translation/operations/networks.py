"""Convolutions, pooling, attention and operations on images, as functions."""

from typing import Any

import numpy as np

from parity.layers.window import Window, per_axis
from parity.translation import windows
from parity.translation.code import Setting, Unwritable, arguments
from parity.translation.lines import Var
from parity.translation.registry import writes
from parity.translation.stock.images import resized
from parity.translation.stock.pooling import pooled
from parity.translation.writer import Writer


def _spatial(values: Any, rank: int, data_format: Any) -> tuple[int, ...]:
    """TensorFlow also takes a value for the rows and for the channels."""
    values = np.ravel(1 if values is None else values).tolist()
    return per_axis(values if len(values) != rank + 2 else values[2:] if data_format == "NCHW" else values[1:-1], rank)


@writes(
    "conv depthwise_conv tf.nn.conv1d tf.nn.conv2d tf.nn.conv3d tf.nn.depthwise_conv2d tf.nn.convolution", channels=1
)
def conv(
    w: Writer, kind: str, x: Any, kernel: Any, strides: Any = 1, padding: Any = "valid", data_format: Any = None,
    dilation_rate: Any = None, dilations: Any = None,
) -> Var:  # fmt: skip
    x, kernel = w.channels_first(x, data_format), w.tensor(kernel)
    rank, channels = x.rank - 2, x.shape[x.layout[1]]
    if not isinstance(padding, str):
        raise Unwritable("with explicit padding")
    window = Window(
        kernel.shape[:rank], *(_spatial(each, rank, data_format) for each in (strides, dilation_rate or dilations))
    )
    groups = channels if "depthwise" in kind else channels // kernel.shape[-2]
    if "depthwise" in kind:
        kernel = w.line(f"{w.arranged(kernel, (rank, rank + 1, *range(rank)))}.flatten(0, 1).unsqueeze(1)", kernel)
    else:
        kernel = w.arranged(kernel, (rank + 1, rank, *range(rank)))
    x, pads = windows.for_convolution(w, x, window, padding.lower())
    settings = arguments("stride=1, padding=0, dilation=1, groups=1", window.stride, pads, window.dilation, groups)
    return w.keeping(f"F.conv{rank}d({x}, {kernel}, {settings})", x)


@writes("conv_transpose", channels=1)
def conv_transpose(
    w: Writer, kind: str, x: Any, kernel: Any, strides: Any = 1, padding: str = "valid", output_padding: Any = None,
    data_format: Any = None, dilation_rate: Any = 1,
) -> Var:  # fmt: skip
    x, kernel = w.channels_first(x, data_format), w.tensor(kernel)
    rank = x.rank - 2
    window = Window(kernel.shape[:rank], per_axis(strides, rank), per_axis(dilation_rate, rank))
    sizes, results = ([each.shape[axis] for axis in x.layout[2:]] for each in (x, w.out))
    pads, extra, rest = windows.for_transposed(window, padding, sizes, results)
    settings = arguments(
        "stride=1, padding=0, output_padding=0, dilation=1", window.stride, pads, extra, window.dilation
    )
    call = f"F.conv_transpose{rank}d({x}, {w.arranged(kernel, (rank + 1, rank, *range(rank)))}, {settings})"
    return windows.cropped_at_end(w, w.keeping(call, x), rest)


@writes(
    "max_pool average_pool",
    *(f"tf.nn.{kind}_pool{rank}" for kind in ("max", "avg") for rank in ("", "1d", "2d", "3d")),
    channels=1,
)
def pool(
    w: Writer, kind: str, x: Any, size: Any, strides: Any = None, padding: str = "valid", data_format: Any = None
) -> Var:
    x = w.channels_first(x, data_format)
    size, strides = (_spatial(each, x.rank - 2, data_format) for each in (size, strides or size))
    return pooled(w, x, "Max" if "max" in kind else "Avg", size, strides, padding.lower())


@writes("adaptive_average_pool adaptive_max_pool", channels=1)
def adaptive_pool(w: Writer, kind: str, x: Any, size: Any, data_format: Any = None) -> Var:
    x = w.channels_first(x, data_format)
    return w.keeping(
        f"F.adaptive_{'max' if 'max' in kind else 'avg'}_pool{x.rank - 2}d({x}, {w.operand(size, 'size')})", x
    )


@writes("image.resize tf.image.resize", channels=1)
def resize(
    w: Writer, kind: str, x: Any, size: Any, interpolation: str = "bilinear", method: Any = None,
    antialias: bool = False, data_format: Any = None, **rest: Any,
) -> Var:  # fmt: skip
    if any(is_on for name, is_on in rest.items() if name.endswith("aspect_ratio")):
        raise Unwritable("that keeps the aspect ratio")
    return resized(w, w.channels_first(x, data_format), w.sizes(size), method or interpolation, antialias)


@writes("depth_to_space tf.nn.depth_to_space space_to_depth tf.nn.space_to_depth", channels=1)
def shuffle(w: Writer, kind: str, x: Any, block: Any, data_format: Any = None) -> Var:
    x, name = w.channels_first(x, data_format), "depth_to_space" if kind.endswith("space") else "space_to_depth"
    if name == "depth_to_space" and w.out.shape[x.layout[1]] == 1:
        return w.keeping(
            f"F.pixel_shuffle({x}, {w.operand(block, 'scale')})", x, f"nn.PixelShuffle({w.operand(block, 'scale')})"
        )
    return w.keeping(f"{name}({x}, {w.operand(block, 'scale')})", x)


@writes("image.extract_patches tf.image.extract_patches", channels=1)
def extract_patches(
    w: Writer, kind: str, x: Any, size: Any, strides: Any = None, dilation_rate: Any = 1, padding: str = "valid",
    data_format: Any = None,
) -> Var:  # fmt: skip
    if data_format == "channels_first" or w.out.rank != 4:
        raise Unwritable("with these arguments")
    x = w.channels_first(x)
    window = Window(*(_spatial(w.static(each), 2, None) for each in (size, strides or size, dilation_rate)))
    x, pads = windows.for_convolution(w, x, window, padding.lower())
    x = windows.padded(w, x, [(n, n) for n in per_axis(pads, 2)])
    settings = arguments("size, stride, dilation=1", window.size, window.stride, window.dilation)
    return w.line(f"extract_patches({x}, {settings})")


@writes("tf.nn.local_response_normalization tf.nn.lrn", channels=1)
def local_response(
    w: Writer, kind: str, x: Any, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Var:
    """PyTorch divides alpha by the size of the window."""
    x, size = w.channels_first(x), 2 * depth_radius + 1
    settings = arguments("size, alpha=0.0001, beta=0.75, k=1.0", size, float(f"{alpha * size:.12g}"), beta, bias)
    return w.keeping(f"F.local_response_norm({x}, {settings})", x, f"nn.LocalResponseNorm({settings})")


@writes("image.rgb_to_grayscale tf.image.rgb_to_grayscale", channels="same")
def grayscale(w: Writer, kind: str, x: Any, data_format: Any = None) -> Var:
    x = w.floating(x)
    red, green, blue = w.several(f"{x}.split(1, dim={x.dim(1 if data_format == 'channels_first' else -1)})", [x] * 3)
    red.hint, green.hint, blue.hint = "red", "green", "blue"
    return w.keeping(f"0.2989 * {red} + 0.587 * {green} + 0.114 * {blue}", x)


@writes("dot_product_attention")
def attention(
    w: Writer,
    kind: str,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    **rest: Any,
) -> Var:
    """Keras has the heads after the positions, and gives the mean of the values for a query that may attend to none."""
    query, key, value = (w.arranged(w.tensor(x), (0, 2, 1, 3)) for x in (query, key, value))
    if rest.get("attn_logits_soft_cap"):
        raise Unwritable("with a soft cap")
    options = (f", scale={w.operand(scale, 'scale')}" if scale else "") + ", enable_gqa=True" * (
        key.shape[2] != query.shape[2]
    )
    if mask is None and bias is None:
        return w.keeping(
            f"F.scaled_dot_product_attention({query}, {key}, {value}{', is_causal=True' * is_causal}{options})", query
        )
    blocked = ([] if mask is None else [f"~{w.plain(w.flags(mask))}"]) + [
        f"later_positions({query}, {key})"
    ] * is_causal
    added = "0.0" if bias is None else w.plain(bias)
    added = f"torch.where({' | '.join(blocked)}, -1e30, {added}).to({query}.dtype)" if blocked else added
    return w.keeping(
        f"F.scaled_dot_product_attention({query}, {key}, {value}, {w.line(f'{added}', query, hint='bias')}{options})",
        query,
    )


@writes("binary_crossentropy")
def binary_crossentropy(w: Writer, kind: str, target: Any, output: Any, from_logits: bool = False) -> Var:
    target, output = w.plain(w.floating(target)), w.plain(output)
    if from_logits:
        return w.line(f"F.binary_cross_entropy_with_logits({output}, {target}, reduction='none')")
    return w.line(f"F.binary_cross_entropy({output}.clamp(1e-7, 1 - 1e-7), {target}, reduction='none')")


@writes("tf.nn.sigmoid_cross_entropy_with_logits")
def sigmoid_crossentropy(w: Writer, kind: str, labels: Any, logits: Any) -> Var:
    return binary_crossentropy(w, kind, labels, logits, from_logits=True)


@writes("categorical_crossentropy sparse_categorical_crossentropy")
def crossentropy(w: Writer, kind: str, target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Var:
    output, dim = w.plain(output), Setting("dim", int(axis))
    shares = f"({output} / {output}.sum({dim}, keepdim=True)).clamp(1e-7, 1 - 1e-7)"
    logs = w.line(f"{output}.log_softmax({dim})" if from_logits else f"{shares}.log()", output)
    if kind == "categorical_crossentropy":
        return w.line(f"-({w.plain(target)} * {logs}).sum({dim})")
    ids = w.ids(target)
    return w.line(
        f"-{logs}.gather({dim}, {ids}{f'.unsqueeze({dim})' if ids.rank < output.rank else ''}).squeeze({dim})"
    )


@writes("tf.nn.softmax_cross_entropy_with_logits tf.nn.sparse_softmax_cross_entropy_with_logits")
def softmax_crossentropy(w: Writer, kind: str, labels: Any, logits: Any, axis: int = -1) -> Var:
    return crossentropy(w, "sparse" if "sparse" in kind else "categorical_crossentropy", labels, logits, True, axis)
