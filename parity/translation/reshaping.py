"""Reshape a tensor whose axes may be in another order than Keras's, with as few transposes as possible."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parity.recording.data import Array
from parity.translation.code import commas, filled
from parity.translation.lines import Layout, Var, channels_at, layout_of, plain
from parity.translation.writer import Writer

_UNIT = (1, False)  # an axis whose size is always one


def channels_first_order(shape: Sequence[int]) -> Array:
    """For each feature of an image that is flattened with its channels first, the position that Keras gives it."""
    return np.moveaxis(np.arange(math.prod(shape)).reshape(shape), -1, 0).ravel()


def reshaped(w: Writer, x: Var, sizes: list[Any]) -> Var:
    """`sizes` stand for the result's shape in code, in Keras's order."""
    out = w.out
    if (x.shape, x.free) == (out.shape, out.free):
        return x
    keeps_rows = bool(x.rank and out.rank) and (x.shape[0], x.free[0]) == (out.shape[0], out.free[0])
    if x.order is not None and out.rank > 2:  # the dense layer before has put its units in PyTorch's order
        return _as(w, x, sizes, channels_at(1, out.rank), keeps_rows)
    layouts = w.wished, channels_at(1, out.rank) if x.has_channels_first else w.wished, plain(out.rank)
    for layout in layouts if _only_units_differ(x, out) else ():
        if _long_axes(x, x.layout) == _long_axes(out, layout):
            return _as(w, x, sizes, layout, keeps_rows)
    if x.has_channels_first and keeps_rows:  # the channels can stay first if they stay whole, or may be in any order
        if out.rank > 2 and out.shape[-1] == x.shape[-1] and not out.free[-1]:
            return _as(w, x, sizes, channels_at(1, out.rank), keeps_rows)
        if out.rank == 2 and w.result.takes_any_order and not any(x.free[1:]):
            return w.line(f"{x}.flatten(1)", None, "nn.Flatten()", order=channels_first_order(x.shape[1:]))
    return _as(w, w.plain(x), sizes, plain(out.rank), keeps_rows)


def _as(w: Writer, x: Var, sizes: list[Any], layout: Layout, keeps_rows: bool) -> Var:
    """Reshape the tensor as it lies in memory, by the plainest method that gives this shape and layout."""
    before, after = _axes(x, x.layout), _axes(w.out, layout)
    sizes = [sizes[axis] for axis in layout]
    for dim in range(keeps_rows, len(after)):
        if after[:dim] + after[dim + 1 :] == before and after[dim] == _UNIT:
            module = f"nn.Unflatten({dim}, (1, -1))" if dim < len(before) else f"nn.Unflatten({dim - 1}, (-1, 1))"
            return w.line(f"{x}.unsqueeze({dim if dim < len(before) else -1})", None, module, layout=layout)
    if keeps_rows and len(after) < len(before) and after[:-1] == before[: len(after) - 1]:
        start = len(after) - 1
        return w.line(f"{x}.flatten({start})", None, filled("nn.Flatten(start_dim=1)", start), layout=layout)
    if keeps_rows and len(after) > 1 and sum(is_free for _, is_free in after[1:]) < 2:
        rest = tuple(w.sizes([-1 if is_free else size for size, is_free in after[1:]]))
        modules = ["nn.Flatten()" * (x.rank > 2), f"nn.Unflatten(1, {rest})"] if x.rank > 1 else []
        if x.rank == 2:
            code = f"{x}[:, :{', None' * (len(rest) - 1)}]" if set(rest[1:]) == {1} else f"{x}.unflatten(1, {rest})"
            return w.line(code, None, *modules, layout=layout)
        rows, *others = sizes
        only_rows_are_computed = isinstance(rows, Var) and not any(isinstance(size, Var) for size in others)
        if only_rows_are_computed and rows.hint in ("batch", "") and -1 not in rest:
            return w.line(f"{x}.reshape(-1, {commas(rest)})", None, *modules, layout=layout)
    return w.line(f"{x}.reshape({commas(sizes) or '()'})", layout=layout)


def _axes(x: Var, layout: Layout) -> list[tuple[int, bool]]:
    """The size of each axis and whether it is free, in the order of a layout."""
    return [(x.shape[axis], x.free[axis]) for axis in layout]


def _only_units_differ(x: Var, out: Var) -> bool:
    before, after = ([axis for axis in _axes(each, plain(each.rank)) if axis != _UNIT] for each in (x, out))
    return before == after


def _long_axes(x: Var, layout: Layout) -> Layout:
    """The order in which the axes that are not always of size one lie in memory."""
    return layout_of([axis for axis in layout if (x.shape[axis], x.free[axis]) != _UNIT])


def transposed(w: Writer, x: Var, axes: Sequence[int]) -> Var:
    """Keras's `transpose`. It is nothing at all where it brings the axes to where they are, or are wanted."""
    axes = [axis % x.rank for axis in axes]
    layout = tuple(axes.index(axis) for axis in x.layout)
    if layout in (plain(x.rank), w.wished):
        return w.renamed(x, layout=layout)
    return w.renamed(w.arranged(x, tuple(axes[axis] for axis in w.wished)), layout=w.wished)
