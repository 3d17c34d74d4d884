"""The padding of a sliding window. Keras's "same" depends on the input's size, and puts the larger half at the end."""

import math
from collections.abc import Sequence
from typing import Any

from parity.layers.window import Pads, Window
from parity.translation.code import arguments, filled
from parity.translation.lines import Var
from parity.translation.writer import Writer

_SOME_SIZE = 1000  # with the next few, it gives every remainder that a free axis can leave


def spatial_sizes(x: Var, window: Window, *, may_change: bool = False) -> list[list[int]]:
    """The sizes that the window may meet: those of a tensor that has its channels first, or a sample of any."""
    axes = x.layout[2:]
    turns = range(math.lcm(*window.stride) if may_change or any(x.free[axis] for axis in axes) else 1)
    return [[_SOME_SIZE + turn if may_change or x.free[axis] else x.shape[axis] for axis in axes] for turn in turns]


def fixed_pads(window: Window, mode: str, sizes: list[list[int]]) -> Pads | None:
    """Keras's padding, if it is the same at all of these sizes."""
    first, *others = (window.keras_pads(mode, each) for each in sizes)
    return first if all(pads == first for pads in others) else None


def pad_module(amounts: Sequence[int], value: float = 0) -> str:
    """The module for `F.pad` with these amounts. Empty beyond three axes, where PyTorch has none."""
    rank = len(amounts) // 2
    if rank > 3:
        return ""
    if value:
        return filled(f"nn.ConstantPad{rank}d(padding, value)", amounts, value)
    return filled(f"nn.ZeroPad{rank}d(padding)", amounts)


def padded(w: Writer, x: Var, pads: Pads, value: Any = 0) -> Var:
    """`pads` has the amounts before and after each of the last axes."""
    amounts = tuple(amount for pair in reversed(pads) for amount in pair)
    if not any(amounts):
        return x
    filling = f", value={value}" if value else ""
    return w.line(f"F.pad({x}, {w.operand(amounts, 'padding')}{filling})", x, pad_module(amounts, value))


def padded_same(w: Writer, x: Var, window: Window, value: Any = 0) -> Var:
    """Pad by the size that each call has."""
    settings = arguments("window, stride, value=0", window.reach, window.stride, value)
    return w.line(f"pad_same({x}, {settings})", x, f"PadSame({settings})")


def for_convolution(w: Writer, x: Var, window: Window, mode: str, *, may_change: bool = False) -> tuple[Var, Any]:
    """The input, and the `padding` with which a PyTorch convolution then equals Keras's."""
    pads = fixed_pads(window, mode, spatial_sizes(x, window, may_change=may_change))
    if pads is None:
        return padded_same(w, x, window), 0
    if all(before == after for before, after in pads):
        return _with_padding_inside(w, x, [before for before, _ in pads])
    return padded(w, x, pads), 0


def _with_padding_inside(w: Writer, x: Var, padding: Sequence[int]) -> tuple[Var, list[int]]:
    """An even `ZeroPadding` just before a convolution goes into it."""
    source, pads = w.zero_padded.get(x, (x, [(0, 0)] * len(padding)))
    if source.layout != x.layout or any(before != after for before, after in pads):
        return x, list(padding)
    return source, [own + before for own, (before, _) in zip(padding, pads, strict=True)]


def for_transposed(w: Writer, x: Var, window: Window, mode: str) -> tuple[list[int], ...]:
    """PyTorch's `padding` and `output_padding`, and the negative amounts that are then left for `cropped_at_end`."""
    padding, extra, rest = [], [], []
    for axis, reach, stride in zip(x.layout[2:], window.reach, window.stride, strict=True):
        whole, result = (x.shape[axis] - 1) * stride + reach, w.out.shape[axis]
        padding.append(max(whole - result, 0) // 2 if mode == "same" else 0)
        missing = result - (whole - 2 * padding[-1])
        extra.append(max(missing, 0))
        rest.append(min(missing, 0))
    return padding, extra, rest


def cropped_at_end(w: Writer, x: Var, amounts: Sequence[int]) -> Var:
    if not any(amounts):
        return x
    key = ", ".join(f":{amount}" if amount else ":" for amount in amounts)
    return w.line(f"{x}[..., {key}]", x, pad_module([n for amount in reversed(amounts) for n in (0, amount)]))
