"""Bring the operands of an elementwise operation into one layout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parity.translation.lines import Layout, Var, channels_at, plain
from parity.translation.writer import Writer


def aligned(w: Writer, operands: Sequence[Any], *, as_tensors: bool = False) -> tuple[list[Any], Layout]:
    """The operands as they go into code, and the layout of the result. Numbers stay numbers, unless `as_tensors`."""
    items = [w.tensor(x) if as_tensors or _is_tensor(x) else w.operand(x) for x in operands]
    tensors = [x for x in items if isinstance(x, Var) and not x.is_number]
    layout = _common_layout(w, tensors)
    return [_fitted(w, x, layout) if x in tensors else x for x in items], layout


def _common_layout(w: Writer, tensors: list[Var]) -> Layout:
    """The largest operand that holds data keeps its layout, so that only weights and small tensors are moved."""
    rank, data = max((x.rank for x in tensors), default=0), [x for x in tensors if any(x.free)]
    most = max((math.prod(x.shape) for x in data), default=0)
    layouts = [x.layout for x in data if x.rank == rank and math.prod(x.shape) == most]
    usual = w.wished if w.result.channels and rank == w.out.rank else channels_at(1, rank) if rank > 3 else plain(rank)
    return usual if usual in layouts else layouts[0] if layouts else plain(rank)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.ndim > 0)


def _fitted(w: Writer, x: Var, layout: Layout) -> Var:
    """The operand in a form that broadcasts against a tensor of this layout."""
    missing = len(layout) - x.rank
    if not missing or x.rank == 0:
        is_there = all(a == b or (x.shape[a] == 1 and not x.free[a]) for a, b in zip(x.layout, layout, strict=False))
        return x if is_there else w.arranged(x, layout)
    axes = [axis - missing for axis in layout]  # those that it lacks are negative
    x = w.arranged(x, tuple(axis for axis in axes if axis >= 0))
    first = next(position for position, axis in enumerate(axes) if axis >= 0)
    key = [":" if axis >= 0 else "None" for axis in axes[first:]]
    return w.shared(f"{x}[{', '.join(key)}]", x) if "None" in key else x


def with_axes_after(w: Writer, x: Any, count: int) -> Var:
    """A vector that broadcasts along an axis other than the last."""
    x = w.plain(x)
    shape, free = (*x.shape, *[1] * count), (*x.free, *[False] * count)
    return w.line(f"{x}[:{', None' * count}]", x, shape=shape, free=free, layout=plain(len(shape)))
