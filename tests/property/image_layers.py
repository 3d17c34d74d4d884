"""Convolutions, pooling and group norm. PyTorch has the channels on axis 1 throughout."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

from .blueprint import Port
from .dense_layers import activate, dense, offer_bias, offer_epsilon


def _same_pads(sizes, reach, stride):
    totals = [max((math.ceil(n / stride) - 1) * stride + reach - n, 0) for n in sizes]
    return [(total // 2, total - total // 2) for total in totals]


def _sizes_after(sizes, pads, reach, stride):
    return [(n + sum(pad) - reach) // stride + 1 for n, pad in zip(sizes, pads, strict=True)]


def _padded(function, pads, value=0.0):
    """`pads` may be a function of the sizes."""

    def call(x):
        amounts = [amount for pad in reversed(pads(x.shape[2:]) if callable(pads) else pads) for amount in pad]
        return function(F.pad(x, amounts, value=value) if any(amounts) else x)

    return call


def _channels_first(kernel):
    """(*window, a, b) -> (b, a, *window)"""
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _depthwise(kernel):
    """(*window, in, multiplier) -> (in * multiplier, 1, *window)"""
    return _channels_first(kernel.reshape(*kernel.shape[:-2], 1, -1))


def convolution(plan, x, filters, activation=None, *, kind="plain", keep_size=False):
    *sizes, channels = x.shape
    rank, window, bias = len(sizes), plan.pick(1, 2, 3, 3, 3, 5), plan.chance(0.8)
    stride = 1 if keep_size else plan.pick(1, 1, 2)
    dilation = plan.pick(1, 1, 1, 2) if stride == 1 and window > 1 and min(sizes) > 1 else 1
    reach = dilation * (window - 1) + 1
    modes = ["same", "same"] + ["valid"] * (not keep_size and min(sizes) > reach)
    padding = plan.pick(*modes, *["causal"] * (rank == 1 and kind == "plain"))
    pads = {"same": _same_pads(sizes, reach, stride), "valid": [(0, 0)] * rank, "causal": [(reach - 1, 0)]}[padding]
    settings = {"strides": stride, "padding": padding, "dilation_rate": dilation, "use_bias": bias}
    given_pads = pads
    multiplier, groups = plan.pick(1, 1, 2), channels
    if kind == "depthwise":
        filters = channels * multiplier
        layer = partial(getattr(layers, f"DepthwiseConv{rank}D"), window, depth_multiplier=multiplier, **settings)
    elif kind == "separable":
        separable = getattr(layers, f"SeparableConv{rank}D")
        layer = partial(separable, filters, window, depth_multiplier=multiplier, **settings)
    else:
        groups = 2 if kind == "grouped" and channels % 2 == filters % 2 == 0 else 1
        layer = partial(getattr(layers, f"Conv{rank}D"), filters, window, groups=groups, **settings)
    functional, own_padding = plan.style(False, False, True), plan.style(True, True, False)
    conv = getattr(nn, f"Conv{rank}d")

    follows = padding == "same" and stride > 1 and window > 1

    def port(bias=bias, pads=None, dilation=dilation, padding_mode="zeros"):
        any_size, pads = follows and plan.is_free and pads is None, pads or given_pads
        inside = (
            not any_size and all(front == back for front, back in pads) and (own_padding or padding_mode != "zeros")
        )
        own = [front * inside for front, _ in pads]
        width, biased = (channels * multiplier, False) if kind == "separable" else (filters, bias)
        first = conv(channels, width, window, stride, own, dilation, groups, biased, padding_mode)

        def by_function(x):
            return getattr(F, f"conv{rank}d")(x, first.weight, first.bias, stride, own, dilation, groups)

        call = by_function if functional and padding_mode == "zeros" else first
        call = call if inside else _padded(call, partial(_same_pads, reach=reach, stride=stride) if any_size else pads)
        if kind != "separable":
            move = _depthwise if kind == "depthwise" else _channels_first
            return Port(call, first, lambda kernel, bias=None: {"weight": move(kernel), "bias": bias})
        second = conv(width, filters, 1, bias=bias)

        def arrange(depthwise, pointwise, bias=None):
            return {"0.weight": _depthwise(depthwise), "1.weight": _channels_first(pointwise), "1.bias": bias}

        return Port(lambda x: second(call(x)), nn.ModuleList([first, second]), arrange)

    node = plan.add("conv", (*_sizes_after(sizes, pads, reach, stride), filters), [x], layer, port, writable=True)
    offer_bias(plan, node, bias)
    if any(front != back for front, back in pads):
        plan.fault(node, "padding side", "padding", pads=[pad[::-1] for pad in pads])
    elif any(front for front, _ in pads):
        plan.fault(node, "padding values", "padding", pads=pads, padding_mode="replicate")
    if follows:
        plan.hide(node, "padding for one size", "padding", pads=pads)
    if dilation > 1 and padding == "same":
        plan.fault(node, "dilation", "dilation", dilation=1, pads=_same_pads(sizes, window, 1))
    return activate(plan, node, activation, fusable=True)


def transposed(plan, x, filters, activation=None):
    *sizes, channels = x.shape
    rank, window, padding, bias = len(sizes), plan.pick(2, 3, 3, 4), plan.pick("same", "valid"), plan.chance(0.8)
    start = (window - 2) // 2 if padding == "same" else 0
    grown = [2 * n if padding == "same" else 2 * n + window - 2 for n in sizes]

    def port(bias=bias, padding=None, output_padding=0):
        crops = padding is None and window == 3
        own = padding or start
        module = getattr(nn, f"ConvTranspose{rank}d")(channels, filters, window, 2, own, output_padding, bias=bias)
        return Port(
            (lambda x: module(x)[(..., *(slice(2 * n + grown[0] - 2 * sizes[0]) for n in x.shape[2:]))])
            if crops
            else module,
            module,
            lambda kernel, bias=None: {"weight": _channels_first(kernel), "bias": bias},
        )

    layer = partial(getattr(layers, f"Conv{rank}DTranspose"), filters, window, 2, padding, use_bias=bias)
    node = plan.add("transposed", (*grown, filters), [x], layer, port)
    offer_bias(plan, node, bias)
    if (window, padding) == (3, "same"):
        plan.fault(node, "transposed padding", "padding", padding=1, output_padding=1)
    return activate(plan, node, activation, fusable=True)


def pooling(plan, x):
    *sizes, channels = x.shape
    rank, kind = len(sizes), plan.pick("max", "avg")
    window, stride, padding = plan.pick((2, 2, "valid"), (3, 2, "valid"), (3, 2, "same"), (3, 1, "same"))
    pads = _same_pads(sizes, window, stride) if padding == "same" else [(0, 0)] * rank
    even = all(front == back for front, back in pads)
    if min(sizes) <= window or (kind == "avg" and not even):
        return x
    functional = plan.style(False, True)

    follows, given_pads = padding == "same" and stride > 1, pads

    def port(kind=kind, pads=None, count_include_pad=False):
        if follows and plan.is_free and pads is None and not count_include_pad:
            return Port(_pooling_any_size(kind, rank, window, stride))
        pads = pads or given_pads
        settings = {"kernel_size": window, "stride": stride, "padding": [front * even for front, _ in pads]}
        settings |= {"count_include_pad": count_include_pad} if kind == "avg" else {}
        module = None if functional else getattr(nn, f"{kind.title()}Pool{rank}d")(**settings)
        call = module or partial(getattr(F, f"{kind}_pool{rank}d"), **settings)
        return Port(call if even else _padded(call, pads, -math.inf), module)

    layer = getattr(layers, f"{'Max' if kind == 'max' else 'Average'}Pooling{rank}D")
    shape = (*_sizes_after(sizes, pads, window, stride), channels)
    node = plan.add("pool", shape, [x], partial(layer, window, stride, padding), port, activated=x.activated)
    if not even:
        plan.fault(node, "padding side", "padding", pads=[pad[::-1] for pad in pads])
    elif padding == "valid":
        plan.fault(node, "pooling type", "pooling-type", kind="avg" if kind == "max" else "max")
    elif kind == "avg":
        plan.fault(node, "padding counted in an average", "pooling-padding", count_include_pad=True)
    if follows:
        plan.hide(node, "padding for one size", "padding", pads=pads)
    return node


def _pooling_any_size(kind, rank, window, stride):
    pool = partial(getattr(F, f"{kind}_pool{rank}d"), kernel_size=window, stride=stride)
    padded = _padded(pool, partial(_same_pads, reach=window, stride=stride), -math.inf if kind == "max" else 0.0)
    return padded if kind == "max" else lambda x: padded(x) / padded(torch.ones_like(x))


def group_norm(plan, x):
    # As with a layer norm, a group needs a few values to be more than a constant.
    counts = [n for n in (1, 2, 3, 4, x.width) if x.width % n == 0 and math.prod(x.shape) // n > 3]
    if not counts:
        return x
    groups, epsilon = plan.pick(*counts), plan.pick(1e-3, 1e-5)

    def port(groups=groups, eps=epsilon):
        module = nn.GroupNorm(groups, x.width, eps)
        return Port(module, module, lambda scale, shift: {"weight": scale, "bias": shift})

    layer = partial(layers.GroupNormalization, groups, epsilon=epsilon)
    node = plan.add("norm", x.shape, [x], layer, port, writable=True)
    offer_epsilon(plan, node, epsilon)
    if others := [n for n in counts if n != groups]:
        plan.fault(node, "norm groups", "norm-groups", groups=others[0])
    return node


def global_pooling(plan, x, *, channels_first=True):
    rank, kind = len(x.shape) - 1, plan.pick("avg", "avg", "max")
    axes = tuple(range(1 + channels_first, 1 + channels_first + rank))
    adaptive = channels_first and plan.style(False, True)

    def port(kind=kind):
        if adaptive and kind == "avg":
            module = nn.Sequential(getattr(nn, f"AdaptiveAvgPool{rank}d")(1), nn.Flatten())
            return Port(module, module)
        return Port(lambda x: x.mean(axes) if kind == "avg" else x.amax(axes))

    layer = getattr(layers, f"Global{'Max' if kind == 'max' else 'Average'}Pooling{rank}D")
    node = plan.add("pool", [x.width], [x], layer, port, activated=x.activated)
    plan.fault(node, "pooling type", "pooling-type", kind="avg" if kind == "max" else "max")
    return node


def flatten_into_dense(plan, x, units, activation):
    """PyTorch either moves the channels last, as Keras has them, or needs the kernel's rows in its own order."""
    permutes = plan.style(False, False, True)

    def port():
        return Port(lambda x: torch.flatten(x.movedim(1, -1) if permutes else x, 1))

    def rows(kernel):
        return kernel if permutes else np.moveaxis(kernel.reshape(*x.shape, -1), -2, 0).reshape(kernel.shape)

    flat = plan.add("flatten", [math.prod(x.shape)], [x], layers.Flatten, port, activated=x.activated)
    return dense(plan, flat, units, activation, rows=rows)


def move_channels(plan):
    """Let the PyTorch model take Keras's layout and move the channels itself."""
    return plan.add("moved", plan.input.shape, [plan.input], layers.Identity, lambda: Port(lambda x: x.movedim(-1, 1)))
