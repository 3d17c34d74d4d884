"""Operations along an axis: sums, statistics, norms and orders."""

import math
from typing import Any

from parity.translation.broadcasting import aligned
from parity.translation.code import Setting, Unwritable
from parity.translation.lines import Layout, Var
from parity.translation.operations.elementwise import is_number
from parity.translation.registry import writes
from parity.translation.writer import Writer

_METHODS = {
    **{name: name for name in "sum mean prod any all logsumexp var std argmax argmin".split()},
    **{"max": "amax", "min": "amin", "kernel.max": "amax", "kernel.min": "amin", "kernel.prod": "prod"},
    **{"kernel.any": "any", "kernel.all": "all", "nansum": "nansum", "nanmean": "nanmean"},
}


def reduced(w: Writer, x: Var, axis: Any, keepdims: Any) -> tuple[str, Layout]:
    """The arguments that name these axes in PyTorch, and the layout of the result."""
    axis = w.static(axis)
    axes = list(range(x.rank)) if axis is None else axis if isinstance(axis, list) else [axis]
    gone = {n % x.rank for n in axes}
    kept = [n for n in x.layout if n not in gone]
    layout = x.layout if keepdims else tuple(sorted(kept).index(n) for n in kept)
    if axis is None and not keepdims:
        return "", layout
    return f"{x.dims(axes)}{', keepdim=True' * bool(keepdims)}", layout


@writes(*_METHODS)
def reduction(
    w: Writer, kind: str, x: Any, axis: Any = None, keepdims: Any = False, keep_dims: Any = False, **rest: Any
) -> Var:
    if isinstance(x, list | tuple) and all(map(is_number, x)) and _METHODS[kind] in ("sum", "prod"):
        known = [item.known if isinstance(item, Var) else item for item in x]
        total = None if None in known else sum(known) if kind == "sum" else math.prod(known)
        return w.number((" + " if kind == "sum" else " * ").join(map(str, w.sizes(x))) or "1", total)
    method, x = _METHODS[kind], w.tensor(x)
    x = w.floating(x) if w.out.is_floating else x
    if w.static(axis) == [] or not x.rank:
        return x
    x = w.plain(x) if method.startswith("arg") and axis is None else x
    arguments, layout = reduced(w, x, axis, keepdims or keep_dims)
    if rest.get("initial") is not None or (method == "prod" and arguments.startswith("(")):
        raise Unwritable("with these arguments")
    if method == "logsumexp" and not arguments:
        arguments = str(tuple(range(x.rank)))
    if method in ("var", "std"):
        arguments = f"{arguments}, correction=0".removeprefix(", ")
    return w.line(f"{x}.{method}({arguments})", layout=layout)


@writes("moments")
def moments(w: Writer, kind: str, x: Any, axes: Any, keepdims: bool = False, **_: Any) -> tuple[Var, Var]:
    return reduction(w, "mean", x, axes, keepdims), reduction(w, "var", x, axes, keepdims)


@writes("average")
def average(w: Writer, kind: str, x: Any, axis: Any = None, weights: None = None) -> Var:
    if weights is not None:
        raise Unwritable("with weights")
    return reduction(w, "mean", x, axis)


@writes("count_nonzero tf.math.count_nonzero")
def count_nonzero(w: Writer, kind: str, x: Any, axis: Any = None, keepdims: Any = False, dtype: Any = None) -> Var:
    x = w.tensor(x)
    return reduction(w, "sum", w.line(f"{x} != 0", x, dtype="bool"), axis, keepdims)


@writes("median")
def median(w: Writer, kind: str, x: Any, axis: Any = None, keepdims: bool = False) -> Var:
    x = w.floating(x)
    arguments, layout = reduced(w, x, axis, keepdims)
    return w.line(f"{x}.quantile(0.5, {arguments})", layout=layout)


@writes("norm tf.norm tf.linalg.norm tf.math.reduce_euclidean_norm")
def norm(w: Writer, kind: str, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Var:
    x, is_usual = w.floating(x), ord in (None, "euclidean", "fro")
    arguments, layout = reduced(w, x, axis, keepdims)
    if not is_usual and (arguments.startswith("(") or isinstance(ord, str)):
        raise Unwritable("of a matrix")
    order = "" if is_usual or ord == 2 else f", ord={float(ord)}"
    return w.line(f"torch.linalg.vector_norm({x}{order}{f', dim={arguments}' if arguments else ''})", layout=layout)


@writes("normalize tf.nn.l2_normalize tf.math.l2_normalize tf.linalg.l2_normalize", channels="same")
def normalize(
    w: Writer, kind: str, x: Any, axis: Any = None, order: int = 2, epsilon: Any = None, dim: Any = None
) -> Var:
    """TensorFlow's epsilon is a floor under the sum of squares, and PyTorch's and Keras's one under the norm."""
    x, axis = w.floating(x), w.static(dim if axis is None else axis)
    floor = float(f"{math.sqrt(epsilon):.12g}") if kind != "normalize" else epsilon or 1e-7
    options = f", p={int(order)}" * (order != 2) + f", dim={x.dims(range(x.rank) if axis is None else axis)}"
    return w.keeping(f"F.normalize({x}{options}, eps={Setting('eps', floor, 1e-12)})", x)


@writes("layer_normalization rms_normalization")
def layer_norm(
    w: Writer, kind: str, x: Any, gamma: Any = None, beta: Any = None, scale: Any = None, axis: Any = -1,
    epsilon: Any = None, rms_scaling: bool = False,
) -> Var:  # fmt: skip
    x = w.plain(w.floating(x))
    axes = sorted(n % x.rank for n in (axis if isinstance(axis, list | tuple) else [axis]))
    if rms_scaling or axes != list(range(axes[0], x.rank)):
        raise Unwritable("with these arguments")
    weights = [gamma, beta] if kind == "layer_normalization" else [scale]
    operands = ", ".join("None" if weight is None else repr(w.plain(weight)) for weight in weights)
    function = "F.layer_norm" if kind == "layer_normalization" else "F.rms_norm"
    return w.line(f"{function}({x}, {x}.shape[{axes[0] - x.rank}:], {operands}, eps={Setting('eps', epsilon or 1e-7)})")


@writes("batch_normalization")
def batch_norm(
    w: Writer,
    kind: str,
    x: Any,
    mean: Any,
    variance: Any,
    axis: int,
    offset: Any = None,
    scale: Any = None,
    epsilon: Any = 1e-3,
) -> Var:
    if axis % w.out.rank != w.out.rank - 1:
        raise Unwritable("along this axis")
    return given_statistics(w, kind, x, mean, variance, offset, scale, epsilon)


@writes("tf.nn.batch_normalization", channels="same")
def given_statistics(
    w: Writer, kind: str, x: Any, mean: Any, variance: Any, offset: Any, scale: Any, epsilon: Any
) -> Var:
    extras = {sign: operand for sign, operand in (("*", scale), ("+", offset)) if operand is not None}
    (x, mean, variance, *rest), layout = aligned(w, [x, mean, variance, *extras.values()], as_tensors=True)
    tail = "".join(f" {sign} {operand}" for sign, operand in zip(extras, rest, strict=True))
    return w.line(f"({x} - {mean}) * torch.rsqrt({variance} + {w.operand(epsilon, 'eps')}){tail}", layout=layout)


@writes("cumsum cumprod tf.math.cumsum tf.math.cumprod", channels="same")
def cumulative(
    w: Writer, kind: str, x: Any, axis: Any = None, dtype: Any = None, exclusive: bool = False, reverse: bool = False
) -> Var:
    x = w.tensor(x) if axis is not None else w.line(f"{w.plain(x)}.flatten()")
    dim, method = x.dim(w.static(axis) or 0), "cumsum" if kind.endswith("sum") else "cumprod"
    if exclusive and method == "cumprod":
        raise Unwritable("that leaves each element out")
    code = f"{x}.flip({dim}).{method}({dim}).flip({dim})" if reverse else f"{x}.{method}({dim})"
    return w.keeping(f"{code} - {x}" if exclusive else code, x)


@writes("diff")
def diff(w: Writer, kind: str, x: Any, n: int = 1, axis: int = -1) -> Var:
    x = w.tensor(x)
    return w.keeping(f"{x}.diff({int(n)}, dim={x.dim(axis)})", x)


@writes("sort argsort tf.sort tf.argsort")
def sort(w: Writer, kind: str, x: Any, axis: int = -1, direction: str = "ASCENDING", stable: bool = False) -> Var:
    x = w.tensor(x)
    arguments = f"dim={x.dim(axis)}{', descending=True' * (direction != 'ASCENDING')}"
    return w.keeping(f"{x}.argsort({arguments}, stable=True)" if "arg" in kind else f"{x}.sort({arguments}).values", x)


@writes("top_k")
def top_k(w: Writer, kind: str, x: Any, k: Any = 1, **_: Any) -> list[Var]:
    return w.several(f"{w.plain(x)}.topk({w.operand(k, 'k')})")


@writes("segment_sum tf.math.unsorted_segment_sum tf.math.unsorted_segment_mean")
def segment_sum(w: Writer, kind: str, x: Any, ids: Any, num_segments: Any = None, sorted: bool = False) -> Var:
    x, ids = w.plain(x), w.ids(ids)
    if ids.rank != 1:
        raise Unwritable("with ids of several axes")
    count = f"int({ids}.max()) + 1" if num_segments is None else w.operand(num_segments, "size")
    return w.line(f"segment_{'mean' if kind.endswith('mean') else 'sum'}({x}, {ids}, {count})")
