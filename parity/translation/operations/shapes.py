"""Sizes, and operations that only move values. A shape is a Python list of sizes, as it is in PyTorch."""

from typing import Any

import numpy as np

from parity.translation.code import Unwritable, commas
from parity.translation.lines import Var, channels_at, layout_of
from parity.translation.numbers import is_number, is_sizes
from parity.translation.registry import writes
from parity.translation.reshaping import reshaped, transposed
from parity.translation.stock.merging import joined
from parity.translation.writer import Writer, listed


@writes("axis_size")
def axis_size(w: Writer, kind: str, x: Any, axis: int) -> Any:
    if isinstance(x, list):
        return len(x)
    return x.shape[axis] if isinstance(x, np.ndarray) else w.size(w.tensor(x), axis)


@writes("shape")
def shape(w: Writer, kind: str, x: Any, **_: Any) -> list[Any]:
    return [axis_size(w, kind, x, axis) for axis in range(w.out.shape[0])]


@writes("tf.broadcast_dynamic_shape")
def broadcast_shape(w: Writer, kind: str, *shapes: Any) -> list[Var]:
    return w.several(f"torch.broadcast_shapes({commas(map(w.sizes, shapes))})", [Var.number()] * w.out.shape[0])


@writes("size tf.rank")
def size(w: Writer, kind: str, x: Any, **_: Any) -> Any:
    x = w.tensor(x)
    return x.rank if kind == "tf.rank" else w.number(f"{x}.numel()", None if any(x.free) else int(np.prod(x.shape)))


@writes("reshape")
def reshape(w: Writer, kind: str, x: Any, sizes: Any) -> Any:
    if isinstance(x, np.ndarray) and not any(w.out.free):
        return x.reshape(w.out.shape)
    if is_sizes(x) and w.out.rank == 1:
        return x
    if is_number(x) and w.out.shape == (1,) and "int" in w.out.dtype:
        return [x]
    return reshaped(w, w.tensor(x), w.sizes(sizes))


@writes("ravel")
def ravel(w: Writer, kind: str, x: Any) -> Var:
    return w.line(f"{w.plain(x)}.flatten()")


@writes("expand_dims")
def expand_dims(w: Writer, kind: str, x: Any, axis: Any) -> Any:
    if is_number(x) and "int" in w.out.dtype:
        return [x]
    x, rank, axes = w.tensor(x), w.out.rank, listed(w.static(axis))
    new = [n % rank for n in axes]
    # The result takes a layout in which the old axes stay in the order that they have.
    layouts = (each for each in (w.wished, w.out.layout) if layout_of([n for n in each if n not in new]) == x.layout)
    layout = next(layouts, None)
    if layout is None and x.has_channels_first and rank - 1 not in new and 0 not in new:
        layout = channels_at(1, rank)
    x, layout = (w.plain(x), w.out.layout) if layout is None else (x, layout)
    if len(new) > 1:
        return w.line(f"{x}[{', '.join('None' if n in new else ':' for n in layout)}]", layout=layout)
    return w.line(f"{x}.unsqueeze({w.out.like(layout=layout).dim(axes[0])})", layout=layout)


@writes("squeeze")
def squeeze(w: Writer, kind: str, x: Any, axis: Any = None) -> Any:
    if isinstance(x, list) and len(x) == 1:
        return x[0]
    x = w.tensor(x)
    axes = w.static(axis) if axis not in (None, []) else [n for n in range(x.rank) if x.shape[n] == 1 and not x.free[n]]
    gone = [axis % x.rank for axis in listed(axes)]
    layout = layout_of([n for n in x.layout if n not in gone])
    return w.line(f"{x}.squeeze({x.dims(axes)})", layout=layout) if gone else x


@writes("transpose")
def transpose(w: Writer, kind: str, x: Any, axes: Any = None) -> Var:
    x = w.tensor(x)
    return transposed(w, x, w.static(axes) or range(x.rank)[::-1])


@writes("swapaxes tf.linalg.matrix_transpose")
def swapaxes(w: Writer, kind: str, x: Any, axis1: int = -2, axis2: int = -1, conjugate: bool = False) -> Var:
    axes = list(range(w.out.rank))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return transposed(w, w.tensor(x), axes)


@writes("moveaxis")
def moveaxis(w: Writer, kind: str, x: Any, source: Any, destination: Any) -> Var:
    """An empty array whose sizes are the numbers of its axes shows where NumPy moves them."""
    return transposed(w, w.tensor(x), np.moveaxis(np.empty(range(w.out.rank)), source, destination).shape)


@writes("concatenate", channels="same")
def concatenate(w: Writer, kind: str, parts: list[Any], axis: Any = 0) -> Any:
    if "int" in w.out.dtype and w.out.rank == 1 and not any(isinstance(x, Var) and x.known is None for x in parts):
        return [item for part in parts for item in (part if isinstance(part, list | tuple) else w.static(part))]
    return joined(w, parts, w.static(axis))


@writes("hstack vstack append")
def stacks(w: Writer, kind: str, first: Any, second: Any = None, axis: Any = None) -> Var:
    if kind != "append":
        return w.line(f"torch.{'hstack' if kind == 'hstack' else 'vstack'}({list(map(w.plain, first))})")
    parts = [first, second] if axis is not None else [ravel(w, kind, x) for x in (first, second)]
    return joined(w, parts, axis or 0)


@writes("stack")
def stack(w: Writer, kind: str, parts: Any, axis: int = 0, **_: Any) -> Any:
    if isinstance(parts, Var):
        return parts
    if all(map(is_number, parts)) and "int" in w.out.dtype:
        return list(parts)
    is_table = all(isinstance(x, list | tuple) and all(map(is_number, x)) for x in parts)
    if is_table and axis == 0 and "int" in w.out.dtype:  # as the amounts of a padding are
        return list(map(list, parts))
    return w.line(f"torch.stack({list(map(w.plain, parts))}, dim={int(axis)})")


@writes("unstack kernel.unpack")
def unstack(w: Writer, kind: str, x: Any, num: Any = None, axis: int = 0) -> Any:
    if isinstance(x, list):
        return tuple(x)
    return tuple(w.several(f"{w.plain(x)}.unbind({int(axis)})"))


@writes("split array_split tf.split", channels="same")
def split(w: Writer, kind: str, x: Any, parts: Any, axis: Any = 0, num: Any = None) -> tuple[Var, ...]:
    x, axis = w.tensor(x), w.static(axis)
    dim, results = x.dim(axis), w.result.values
    if isinstance(parts, int):
        code = f"{x}.{'chunk' if kind != 'array_split' else 'tensor_split'}({parts}, dim={dim})"
    elif not any(result.free[axis] for result in results):
        code = f"{x}.split({w.sizes([result.shape[axis] for result in results])}, dim={dim})"
    else:
        code = f"{x}.{'split' if kind == 'tf.split' else 'tensor_split'}({w.sizes(parts)}, dim={dim})"
    pieces = w.several(code, layout=x.layout)
    for n, piece in enumerate(pieces):
        piece.hint = "qkv"[n] if len(pieces) == 3 and x.rank > 2 and dim == -1 else f"part{n + 1}"
    return tuple(pieces)


@writes("kernel.split")
def split_kernel(w: Writer, kind: str, axis: Any, x: Any, num_split: int) -> tuple[Var, ...]:
    return split(w, "split", x, num_split, axis)


@writes("tile kernel.tile", channels="same")
def tile(w: Writer, kind: str, x: Any, repeats: Any) -> Var:
    x, counts = w.tensor(x), w.sizes(repeats)
    if len(counts) != x.rank:
        return w.line(f"{w.plain(x)}.tile({counts})")
    return w.keeping(f"{x}.repeat({commas(counts[axis] for axis in x.layout)})", x)


@writes("broadcast_to")
def broadcast_to(w: Writer, kind: str, x: Any, sizes: Any) -> Var:
    return w.line(f"{w.plain(x)}.expand({w.shape(sizes)})")


@writes("repeat", channels="same")
def repeat(w: Writer, kind: str, x: Any, repeats: Any, axis: Any = None) -> Var:
    repeats = repeats[0] if isinstance(repeats, list) and len(repeats) == 1 else repeats
    count = w.operand(repeats, "repeats") if is_number(repeats) else w.plain(repeats)
    if axis is None:
        return w.line(f"{w.plain(x)}.repeat_interleave({count})")
    x = w.tensor(x)
    return w.keeping(f"{x}.repeat_interleave({count}, dim={x.dim(axis)})", x)


@writes("flip tf.image.flip_left_right tf.image.flip_up_down", channels="same")
def flip(w: Writer, kind: str, x: Any, axis: Any = None) -> Any:
    if is_sizes(x):
        return x[::-1]
    x, axis = w.tensor(x), {"tf.image.flip_left_right": -2, "tf.image.flip_up_down": -3}.get(kind, w.static(axis))
    return w.keeping(f"{x}.flip({x.dims(range(x.rank) if axis is None else axis)})", x)


@writes("roll", channels="same")
def roll(w: Writer, kind: str, x: Any, shift: Any, axis: Any = None) -> Var:
    shifts = w.operand(listed(w.static(shift) if isinstance(shift, np.ndarray) else shift), "shift")
    if axis is None:
        return w.line(f"{w.plain(x)}.roll({shifts[0]})")
    x, axes = w.tensor(x), listed(w.static(axis))
    shifts *= len(axes) // len(shifts)
    return w.keeping(f"{x}.roll({tuple(shifts) if len(axes) > 1 else shifts[0]}, dims={x.dims(axes)})", x)


@writes("rot90")
def rot90(w: Writer, kind: str, x: Any, k: int = 1, axes: Any = (0, 1)) -> Var:
    x = w.tensor(x)
    return w.keeping(f"{x}.rot90({int(k)}, {x.dims(axes)})", x)


@writes("pad kernel.padv2 kernel.mirrorpad", channels="same")
def pad(w: Writer, kind: str, x: Any, widths: Any, constant_values: Any = None, mode: str = "constant") -> Var:
    x, mode = w.tensor(x), mode.lower()
    pairs = widths.tolist() if isinstance(widths, np.ndarray) else widths
    pairs = [[pairs] * 2] if is_number(pairs) else [pairs] if is_number(pairs[0]) else list(pairs)
    pairs = [w.sizes(pair) for pair in pairs * (x.rank // len(pairs))]
    layout = x.layout
    if mode == "reflect" and pairs[-1] == [0, 0] and x.rank > 2:
        x = w.channels_first(x)
    moved = [pairs[axis] for axis in x.layout]
    first = next((dim for dim, pair in enumerate(moved) if pair != [0, 0]), None)
    if first is None:
        return x
    if mode == "reflect":  # PyTorch then wants amounts for all the axes after the channels
        first = min(first, 2 if x.rank > 2 else 1)
    amounts = tuple(amount for pair in reversed(moved[first:]) for amount in pair)
    if mode == "constant":
        filling = f", value={w.operand(constant_values)}" if constant_values else ""
        return w.keeping(f"F.pad({x}, {amounts}{filling})", x)
    if mode == "symmetric":
        return w.keeping(f"pad_symmetric({x}, {amounts})", x)
    if mode != "reflect":
        raise Unwritable(f"with the mode {mode}")
    result = w.keeping(f"F.pad({x}, {amounts}, mode='reflect')", x)
    return result if w.result.channels else w.arranged(result, layout)


@writes("tril triu")
def triangle(w: Writer, kind: str, x: Any, k: Any = 0) -> Var:
    return w.line(f"{w.plain(x)}.{'tril' if kind == 'tril' else 'triu'}({w.operand(k, 'diagonal') if k else ''})")


@writes("tf.linalg.band_part kernel.matrixbandpart")
def band_part(w: Writer, kind: str, x: Any, lower: Any, upper: Any) -> Var:
    """A negative bound keeps the whole triangle."""
    code = f"{w.plain(x)}"
    for method, sign, bound in (("triu", "-", lower), ("tril", "", upper)):
        if isinstance(bound, Var) or bound >= 0:
            code += f".{method}({sign}{w.operand(bound)})" if bound else f".{method}()"
    return w.line(code)


@writes("diagonal tf.linalg.diag_part")
def diagonal(
    w: Writer, kind: str, x: Any, offset: int = 0, axis1: int = -2, axis2: int = -1, k: int = 0, **_: Any
) -> Var:
    return w.line(f"{w.plain(x)}.diagonal({int(offset or k)}, {int(axis1)}, {int(axis2)})")


@writes("tf.linalg.set_diag")
def set_diagonal(w: Writer, kind: str, x: Any, values: Any, k: int = 0, **_: Any) -> Var:
    return w.line(f"{w.plain(x)}.diagonal_scatter({w.plain(values)}, {int(k)}, -2, -1)")


@writes("diagflat")
def diagflat(w: Writer, kind: str, x: Any, k: int = 0) -> Var:
    return w.line(f"torch.diagflat({w.plain(x)}{f', {int(k)}' if k else ''})")


@writes("tf.linalg.tensor_diag tf.linalg.tensor_diag_part")
def tensor_diagonal(w: Writer, kind: str, x: Any) -> Var:
    if w.out.rank + (x := w.plain(x)).rank != 3:
        raise Unwritable("with several axes")
    return w.line(f"torch.diag({x})")


@writes("diag tf.linalg.diag")
def diag(w: Writer, kind: str, x: Any, k: int = 0, **_: Any) -> Var:
    return w.line(f"torch.{'diag' if kind == 'diag' else 'diag_embed'}({w.plain(x)}{f', {int(k)}' if k else ''})")


@writes("meshgrid tf.meshgrid")
def meshgrid(w: Writer, kind: str, *axes: Any, indexing: str = "xy") -> tuple[Var, ...]:
    return tuple(w.several(f"torch.meshgrid({list(map(w.plain, axes))}, indexing={indexing!r})"))
