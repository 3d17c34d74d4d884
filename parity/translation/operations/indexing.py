"""Slices, and lookups by index."""

from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from parity.program.nodes import leaves
from parity.translation.code import Setting, Unwritable, key_of
from parity.translation.lines import Var, layout_of
from parity.translation.numbers import is_number
from parity.translation.registry import writes
from parity.translation.writer import Writer


@writes("get_item", channels="same")
def get_item(w: Writer, kind: str, x: Any, key: Any) -> Any:
    is_static = not any(leaves(key, (Var, np.ndarray)))
    if isinstance(x, list | np.ndarray) and is_static and (isinstance(key, int | slice) or isinstance(x, np.ndarray)):
        picked = x[key]
        return w.static(np.asarray(picked)) if isinstance(picked, np.generic) else picked
    # A list is one item for each axis only if it holds something other than ids.
    is_by_axis = isinstance(key, tuple) or (isinstance(key, list) and any(leaves(key, (slice, NoneType, EllipsisType))))
    items = list(key) if is_by_axis else [key]
    keeps_axes = all(isinstance(item, slice | EllipsisType) or is_number(item) for item in items)
    x, items = _without_negative_steps(w, w.tensor(x) if keeps_axes else w.plain(x), items)
    layout = w.out.layout
    if not x.is_plain:
        items = _for_each_axis(items, x.rank)
        layout = layout_of([axis for axis in x.layout if isinstance(items[axis], slice)])
        items = [items[axis] for axis in x.layout]
    while items and (items[-1] is Ellipsis or (_is_whole(items[-1]) and not any(item is Ellipsis for item in items))):
        items.pop()
    return w.line(f"{x}[{key_of(tuple(_operand(w, item) for item in items))}]", layout=layout) if items else x


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item == slice(None)


def _for_each_axis(items: list[Any], rank: int) -> list[Any]:
    missing = [slice(None)] * (rank - sum(item is not None and item is not Ellipsis for item in items))
    at = next((n for n, item in enumerate(items) if item is Ellipsis), len(items))
    return [*items[:at], *missing, *items[at + 1 :]]


def _without_negative_steps(w: Writer, x: Var, items: list[Any]) -> tuple[Var, list[Any]]:
    """PyTorch has none, so each such axis is flipped, and the same elements are taken from its other end."""

    def is_backwards(item: Any) -> bool:
        return isinstance(item, slice) and item.step is not None and w.static(item.step) < 0

    if not any(map(is_backwards, items)):
        return x, items
    items = _for_each_axis(items, x.rank)
    for axis, at in enumerate([at for at, item in enumerate(items) if item is not None]):
        if is_backwards(item := items[at]):
            x, (start, stop, step) = w.line(f"{x}.flip({x.dim(axis)})", x), w.static([item.start, item.stop, item.step])
            start, stop = (None if bound is None else -bound - 1 for bound in (start, stop))
            items[at] = slice(start, stop, None if step == -1 else -step)
    return x, items


def _operand(w: Writer, item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*(bound if bound is None else w.sizes([bound])[0] for bound in (item.start, item.stop, item.step)))
    if item is None or item is Ellipsis or is_number(item):
        return item
    return w.plain(item)


@writes("slice tf.slice kernel.slice")
def sliced(w: Writer, kind: str, x: Any, starts: Any, sizes: Any, **_: Any) -> Var:
    x, bounds = w.tensor(x), []
    for start, size in zip(w.sizes(starts), w.sizes(sizes), strict=True):
        stop = "" if size == -1 else f"{start} + {size}" if start else f"{size}"
        bounds.append(f"{start or ''}:{stop}")
    return w.keeping(f"{x}[{', '.join(bounds[axis] for axis in x.layout)}]", x)


@writes("kernel.stridedslice tf.strided_slice")
def strided_slice(w: Writer, kind: str, x: Any, begin: Any, end: Any, strides: Any = None, **masks: Any) -> Any:
    items: list[Any] = []
    for n, (start, stop, step) in enumerate(zip(begin, end, strides or [1] * len(begin), strict=True)):
        has = {name.removesuffix("_mask") for name, bits in masks.items() if name.endswith("_mask") and bits >> n & 1}
        whole = slice(None if "begin" in has else start, None if "end" in has else stop, None if step == 1 else step)
        special = {"ellipsis": ..., "new_axis": None, "shrink_axis": start}
        items.append(next((item for name, item in special.items() if name in has), whole))
    return get_item(w, kind, x, items[0] if len(items) == 1 else tuple(items))


@writes("take tf.nn.embedding_lookup kernel.gatherv2 kernel.resourcegather")
def take(
    w: Writer, kind: str, x: Any, ids: Any, axis: Any = 0, max_norm: None = None, batch_dims: int = 0, **_: Any
) -> Any:
    if max_norm or batch_dims:
        raise Unwritable("with these arguments")
    if isinstance(x, list) and not isinstance(ids, Var):
        return [x[n] for n in w.static(ids)] if np.ndim(ids) else x[ids]
    x = w.plain(x) if axis is not None else w.line(f"{w.plain(x)}.flatten()", w.plain(x))
    index = w.static(ids) if isinstance(ids, int | list) and not any(leaves(ids, Var)) else w.ids(ids)
    axis = (w.static(axis) or 0) % x.rank if axis is not None else 0
    return w.line(f"{x}[{':, ' * axis}{index}]")


@writes("take_along_axis")
def take_along_axis(w: Writer, kind: str, x: Any, ids: Any, axis: Any = None) -> Var:
    return w.line(f"torch.take_along_dim({w.plain(x)}, {w.ids(ids)}, dim={None if axis is None else int(axis)})")


@writes("tf.gather")
def gather(w: Writer, kind: str, x: Any, ids: Any, axis: Any = None, batch_dims: int = 0, **_: Any) -> Var:
    """Only a gather with batch axes keeps TensorFlow's name."""
    x, ids = w.plain(x), w.ids(ids)
    batch_dims %= ids.rank + 1 if batch_dims >= 0 else ids.rank
    axis = batch_dims if axis is None else w.static(axis) % x.rank
    if axis == batch_dims and ids.rank == x.rank == batch_dims + 1:
        return w.line(f"{x}.gather({axis}, {ids})")
    if axis == batch_dims:
        return w.line(f"gather_in_batches({x}, {ids}, {int(batch_dims)})")
    # The axes between the batch axes and the gathered one come before those of the ids.
    between = tuple(range(batch_dims, axis))
    back = f".movedim({tuple(n + ids.rank - batch_dims for n in between)}, {between})"
    return w.line(f"gather_in_batches({x}.movedim({axis}, {batch_dims}), {ids}, {batch_dims}){back}")


@writes("tf.gather_nd kernel.gathernd")
def gather_nd(w: Writer, kind: str, x: Any, ids: Any, batch_dims: int = 0, **_: Any) -> Var:
    if batch_dims:
        return w.line(f"gather_nd_in_batches({w.plain(x)}, {w.ids(ids)}, {int(batch_dims)})")
    return w.line(f"{w.plain(x)}[{w.ids(ids)}.unbind(-1)]")


@writes("tf.reverse_sequence")
def reverse_sequence(w: Writer, kind: str, x: Any, lengths: Any, seq_axis: int, batch_axis: Any = None) -> Var:
    x = w.plain(x)
    axes = (batch_axis or 0) % x.rank, seq_axis % x.rank
    there, back = ("", "") if axes == (0, 1) else (f".movedim({axes}, (0, 1))", f".movedim((0, 1), {axes})")
    return w.line(f"reverse_within({x}{there}, {w.ids(lengths)}){back}")


@writes("tf.dynamic_partition")
def partition(w: Writer, kind: str, x: Any, ids: Any, count: int) -> tuple[Var, ...]:
    x, ids = w.plain(x), w.ids(ids)
    return tuple(w.line(f"{x}[{ids} == {n}]", like) for n, like in enumerate(w.result.values))


@writes("slice_update")
def slice_update(w: Writer, kind: str, x: Any, starts: Any, updates: Any) -> Var:
    return w.line(f"with_slice({w.plain(x)}, {w.sizes(starts)}, {w.plain(updates)})")


@writes("tf.boolean_mask")
def boolean_mask(w: Writer, kind: str, x: Any, mask: Any, axis: Any = None) -> Var:
    return w.line(f"{w.plain(x)}[{':, ' * (axis or 0)}{w.plain(w.flags(mask))}]")


@writes("scatter_update tf.tensor_scatter_nd_update tf.tensor_scatter_nd_add tf.tensor_scatter_nd_sub")
def scatter_update(w: Writer, kind: str, x: Any, ids: Any, updates: Any, reduction: Any = None, **_: Any) -> Var:
    if reduction not in (None, "add"):
        raise Unwritable("with this reduction")
    adds = ", accumulate=True" * bool(reduction or kind.endswith(("add", "sub")))
    values = f"{'-' * kind.endswith('sub')}{w.plain(updates)}"
    return w.line(f"{w.plain(x)}.index_put({w.ids(ids)}.unbind(-1), {values}{adds})")


@writes("scatter tf.scatter_nd")
def scatter(w: Writer, kind: str, ids: Any, updates: Any, shape: Any, **_: Any) -> Var:
    updates = w.plain(updates)
    return scatter_update(w, kind, w.line(f"{updates}.new_zeros({w.sizes(shape)})"), ids, updates, "add")


def _one_hot(w: Writer, x: Any, depth: Any, axis: int) -> tuple[str, str]:
    """Code for flags along a new last axis, and the call that moves it. `F.one_hot` raises on an id out of range."""
    ids = w.ids(x)
    flags = f"({ids}.unsqueeze(-1) == torch.arange({w.operand(depth, 'num_classes')}, device={ids}.device))"
    return flags, "" if axis % w.out.rank == ids.rank else f".movedim(-1, {int(axis)})"


@writes("one_hot")
def one_hot(w: Writer, kind: str, x: Any, depth: Any, axis: int = -1, dtype: Any = None, sparse: bool = False) -> Var:
    flags, moved = _one_hot(w, x, depth, axis)
    return w.line(flags + f".{w.cast_method(w.out.dtype)}()" * (w.out.dtype != "bool") + moved)


@writes("tf.one_hot")
def one_hot_with_values(
    w: Writer, kind: str, x: Any, depth: Any, on_value: Any, off_value: Any, axis: Any, **_: Any
) -> Var:
    is_on, moved = _one_hot(w, x, depth, -1 if axis is None else axis)
    on, off = (w.operand(default if value is None else value) for value, default in ((on_value, 1), (off_value, 0)))
    return w.line(f"torch.where({is_on}, {on}, {off}).to({w.dtype(w.out.dtype)}){moved}")


@writes("tf.sequence_mask")
def sequence_mask(w: Writer, kind: str, lengths: Any, maxlen: Any = None, dtype: Any = None) -> Var:
    lengths = w.plain(lengths)
    longest = f"int({lengths}.max())" if maxlen is None else w.operand(maxlen, "length")
    code = f"torch.arange({longest}, device={lengths}.device) < {lengths}.unsqueeze(-1)"
    mask = w.line(code, dtype="bool", hint="mask")
    return w.floating(mask) if w.out.is_floating else mask if w.out.dtype == "bool" else w.ids(mask)


@writes("digitize")
def digitize(w: Writer, kind: str, x: Any, edges: Any) -> Var:
    edges = w.floating(np.array(edges) if isinstance(edges, list) else edges)
    return w.line(f"torch.bucketize({w.plain(x)}, {edges}, right=True)")


@writes("searchsorted tf.searchsorted")
def searchsorted(w: Writer, kind: str, edges: Any, x: Any, side: str = "left", out_type: Any = None) -> Var:
    right = Setting("right", side == "right", False)
    return w.line(f"torch.searchsorted({w.plain(edges)}, {w.plain(x)}, right={right})")
