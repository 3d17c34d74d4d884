"""Convolutions, pooling and attention, as functions."""

from typing import Any

import numpy as np

from parity.layers.window import Window, per_axis
from parity.translation import windows
from parity.translation.code import Unwritable, arguments, rounded_to
from parity.translation.lines import Var, is_channels_first, kernel_layout
from parity.translation.registry import writes
from parity.translation.stock.pooling import pooled
from parity.translation.writer import Writer


def _spatial(values: Any, rank: int, data_format: Any) -> tuple[int, ...]:
    """TensorFlow also takes a value for the rows and for the channels."""
    values = np.ravel(1 if values is None else values).tolist()
    if len(values) == rank + 2:
        values = values[2:] if is_channels_first(data_format) else values[1:-1]
    return per_axis(values, rank)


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
        pairs = w.static(padding)
        x, padding = windows.padded(w, x, [tuple(pairs[axis]) for axis in x.layout[2:]]), "valid"
    steps = (_spatial(each, rank, data_format) for each in (strides, dilation_rate or dilations))
    window = Window(kernel.shape[:rank], *steps)
    groups = channels if "depthwise" in kind else channels // kernel.shape[-2]
    if "depthwise" in kind:
        kernel = w.line(f"{w.arranged(kernel, (rank, rank + 1, *range(rank)))}.flatten(0, 1).unsqueeze(1)", kernel)
    else:
        kernel = w.arranged(kernel, kernel_layout(x.rank))
    x, pads = windows.for_convolution(w, x, window, padding.lower())
    settings = arguments("stride=1, padding=0, dilation=1, groups=1", window.stride, pads, window.dilation, groups)
    return w.keeping(f"F.conv{rank}d({x}, {kernel}, {settings})", x)


@writes("kernel.conv2d kernel.conv3d kernel.depthwiseconv2dnative", channels=1)
def conv_kernel(
    w: Writer, kind: str, x: Any, kernel: Any, strides: Any, padding: str, data_format: str, dilations: Any, **rest: Any
) -> Var:
    """Keras 2's `K.conv2d` and `tf.compat.v1.nn` reach the kernels through no known function."""
    pads = np.reshape(rest["explicit_paddings"], (-1, 2)) if padding == "EXPLICIT" else padding
    return conv(w, kind, x, kernel, strides, pads, data_format, dilations=dilations)


@writes("kernel.conv2dbackpropinput", channels="same")
def conv_transpose_kernel(
    w: Writer, kind: str, shape: Any, kernel: Any, x: Any, strides: Any, padding: str, data_format: str, dilations: Any,
    explicit_paddings: Any = None, **_: Any,
) -> Var:  # fmt: skip
    pads = explicit_paddings or padding
    return conv_transpose_to_shape(w, kind, x, kernel, shape, strides, pads, data_format, dilations)


@writes("tf.nn.atrous_conv2d", channels=1)
def atrous_conv(w: Writer, kind: str, x: Any, kernel: Any, rate: Any, padding: str) -> Var:
    return conv(w, "conv", x, kernel, 1, padding, dilation_rate=rate)


@writes("separable_conv tf.nn.separable_conv2d", channels=1)
def separable_conv(w: Writer, kind: str, x: Any, depthwise: Any, pointwise: Any, *args: Any, **kwargs: Any) -> Var:
    between, pointwise = conv(w, "depthwise_conv", x, depthwise, *args, **kwargs), w.tensor(pointwise)
    kernel = w.arranged(pointwise, kernel_layout(between.rank))
    return w.keeping(f"F.conv{between.rank - 2}d({between}, {kernel})", between)


@writes(*(f"tf.nn.conv{rank}_transpose" for rank in ("", "1d", "2d", "3d")), channels=1)
def conv_transpose_to_shape(
    w: Writer, kind: str, x: Any, kernel: Any, shape: Any, strides: Any, padding: Any = "SAME", data_format: Any = None,
    dilations: Any = None,
) -> Var:  # fmt: skip
    """The gradient of a convolution on an input of this shape, which is cut out of the full transposed convolution."""
    if not isinstance(padding, str):
        raise Unwritable("with explicit padding")
    x, kernel = w.channels_first(x, data_format), w.tensor(kernel)
    rank, sizes = x.rank - 2, w.sizes(shape)
    settings = arguments("stride=1, dilation=1", *(_spatial(each, rank, data_format) for each in (strides, dilations)))
    full = f"F.conv_transpose{rank}d({x}, {w.arranged(kernel, kernel_layout(x.rank))}, {settings})"
    wanted = [sizes[axis] for axis in x.layout[2:]]
    return w.keeping(f"fit_transposed({w.keeping(full, x)}, {wanted})", x)


@writes("conv_transpose", channels=1)
def conv_transpose(
    w: Writer, kind: str, x: Any, kernel: Any, strides: Any = 1, padding: str = "valid", output_padding: Any = None,
    data_format: Any = None, dilation_rate: Any = 1,
) -> Var:  # fmt: skip
    x, kernel = w.channels_first(x, data_format), w.tensor(kernel)
    rank = x.rank - 2
    window = Window(kernel.shape[:rank], per_axis(strides, rank), per_axis(dilation_rate, rank))
    pads, extra, rest = windows.for_transposed(w, x, window, padding)
    values = window.stride, pads, extra, window.dilation
    settings = arguments("stride=1, padding=0, output_padding=0, dilation=1", *values)
    call = f"F.conv_transpose{rank}d({x}, {w.arranged(kernel, kernel_layout(x.rank))}, {settings})"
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


@writes("kernel.maxpool kernel.avgpool kernel.maxpool3d kernel.avgpool3d", channels=1)
def pool_kernel(
    w: Writer, kind: str, x: Any, ksize: Any, strides: Any, padding: str, data_format: str, **_: Any
) -> Var:
    if padding == "EXPLICIT":
        raise Unwritable("with explicit padding")
    return pool(w, kind, x, ksize, strides, padding, data_format)


@writes("tf.nn.max_pool_with_argmax", channels=1)
def pool_with_places(
    w: Writer, kind: str, x: Any, size: Any, strides: Any, padding: str, include_batch_in_index: bool, **_: Any
) -> tuple[Var, Var]:
    """PyTorch counts a place within its channel, and TensorFlow within an image whose channels are last."""
    x, size, strides = w.channels_first(x), _spatial(size, 2, None), _spatial(strides, 2, None)
    if padding == "SAME" and (size != strides or max(size) > 2):  # it may then pad at the start, which moves the places
        raise Unwritable("with this padding")
    settings = arguments("size, stride, ceil_mode=False", size, strides, padding == "SAME")
    y, places = w.several(f"F.max_pool2d({x}, {settings}, return_indices=True)", layout=x.layout)
    code = f"{places} * {x}.shape[1] + torch.arange({x}.shape[1], device={x}.device)[:, None, None]"
    rows = f" + {x}[0].numel() * torch.arange(len({x}), device={x}.device)[:, None, None, None]"
    return y, w.line(code + rows * bool(include_batch_in_index), places)


@writes("tf.nn.pool", channels=1)
def any_pool(
    w: Writer, kind: str, x: Any, size: Any, pooling_type: str, strides: Any = None, dilations: Any = None, **rest: Any
) -> Var:
    if set(dilations or [1]) != {1}:
        raise Unwritable("with dilations")
    return pool(w, pooling_type.lower(), x, size, strides or 1, **rest)


@writes("unfold fold")
def fold(w: Writer, kind: str, x: Any, *sizes: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Var:
    """Keras has these with PyTorch's arguments, and with the channels first."""
    names = "output_size, kernel_size" if kind == "fold" else "kernel_size"
    settings = arguments(f"{names}, dilation=1, padding=0, stride=1", *w.static([*sizes, dilation, padding, stride]))
    return w.line(f"F.{kind}({w.plain(x)}, {settings})")


@writes("adaptive_average_pool adaptive_max_pool", channels=1)
def adaptive_pool(w: Writer, kind: str, x: Any, size: Any, data_format: Any = None) -> Var:
    x, name = w.channels_first(x, data_format), "max" if "max" in kind else "avg"
    return w.keeping(f"F.adaptive_{name}_pool{x.rank - 2}d({x}, {w.operand(size, 'size')})", x)


@writes("depth_to_space tf.nn.depth_to_space space_to_depth tf.nn.space_to_depth", channels=1)
def shuffle(w: Writer, kind: str, x: Any, block: Any, data_format: Any = None) -> Var:
    x, name = w.channels_first(x, data_format), "depth_to_space" if kind.endswith("space") else "space_to_depth"
    block = w.operand(block, "scale")
    if name == "depth_to_space" and w.out.shape[x.layout[1]] == 1:  # with one channel, the two orders are the same
        return w.keeping(f"F.pixel_shuffle({x}, {block})", x, f"nn.PixelShuffle({block})")
    return w.keeping(f"{name}({x}, {block})", x)


@writes("kernel.depthtospace kernel.spacetodepth", channels=1)
def shuffle_kernel(w: Writer, kind: str, x: Any, block_size: int, data_format: str) -> Var:
    return shuffle(w, kind, x, block_size, data_format)


@writes("kernel.extractimagepatches", channels=1)
def patches_kernel(w: Writer, kind: str, x: Any, ksizes: Any, strides: Any, rates: Any, padding: str) -> Var:
    return extract_patches(w, kind, x, ksizes, strides, rates, padding)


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
    settings = arguments("size, alpha=0.0001, beta=0.75, k=1.0", size, rounded_to(12, alpha * size), beta, bias)
    return w.keeping(f"F.local_response_norm({x}, {settings})", x, f"nn.LocalResponseNorm({settings})")


@writes("dot_product_attention")
def attention(
    w: Writer, kind: str, query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None, scale: Any = None,
    is_causal: bool = False, **rest: Any,
) -> Var:  # fmt: skip
    """Keras has the heads after the positions, and gives the mean of the values for a query that may attend to none."""
    query, key, value = (w.arranged(w.tensor(x), (0, 2, 1, 3)) for x in (query, key, value))
    if rest.get("attn_logits_soft_cap"):
        raise Unwritable("with a soft cap")
    if mask is None and bias is None:
        options = ", is_causal=True" * is_causal
    else:
        blocked = [] if mask is None else [f"~{w.plain(w.flags(mask))}"]
        blocked += [f"later_positions({query}, {key})"] * is_causal
        added = "0.0" if bias is None else f"{w.plain(bias)}"
        added = f"torch.where({' | '.join(blocked)}, -1e30, {added}).to({query}.dtype)" if blocked else added
        options = f", {w.line(added, query, hint='bias')}"
    options += f", scale={w.operand(scale, 'scale')}" if scale else ""
    options += ", enable_gqa=True" * (key.shape[2] != query.shape[2])
    return w.keeping(f"F.scaled_dot_product_attention({query}, {key}, {value}{options})", query)
