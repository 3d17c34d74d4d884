"""Operations along an axis: sums, statistics, the lengths of vectors, and orders."""

import math
from typing import Any

import numpy as np

from parity.translation.code import Unwritable
from parity.translation.lines import Layout, Var, layout_of
from parity.translation.numbers import is_number
from parity.translation.registry import writes
from parity.translation.writer import Writer, listed

_METHODS = {
    **{name: name for name in "sum mean prod any all logsumexp var std argmax argmin".split()},
    **{"max": "amax", "min": "amin", "kernel.max": "amax", "kernel.min": "amin", "kernel.prod": "prod"},
    **{"kernel.any": "any", "kernel.all": "all", "nansum": "nansum", "nanmean": "nanmean"},
}
_SEGMENTS = ("sum", "mean", "max", "min")


def _reduced(w: Writer, x: Var, axis: Any, keepdims: Any) -> tuple[str, Layout]:
    """The arguments that name these axes in PyTorch, and the layout of the result."""
    axis = w.static(axis)
    axes = list(range(x.rank)) if axis is None else listed(axis)
    gone = {n % x.rank for n in axes}
    layout = x.layout if keepdims else layout_of([n for n in x.layout if n not in gone])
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
    method, x, keepdims = _METHODS[kind], w.tensor(x), keepdims or keep_dims
    x = w.floating(x) if w.out.is_floating else x
    if w.static(axis) == [] or not x.rank:
        return x
    x = w.plain(x) if method.startswith("arg") and axis is None else x
    arguments, layout = _reduced(w, x, axis, keepdims)
    if method == "prod" and (arguments.startswith("(") or not arguments):  # PyTorch takes one axis at a time
        dims = sorted((x.layout.index(n % x.rank) for n in w.static(axis) or range(x.rank)), reverse=True)
        calls = (f".prod({dim}{', keepdim=True' * bool(keepdims)})" for dim in dims)
        return w.line(f"{x}{''.join(calls) if arguments else '.prod()'}", layout=layout)
    if method == "logsumexp" and not arguments:
        arguments = str(tuple(range(x.rank)))
    if method in ("var", "std"):
        arguments = f"{arguments}, correction=0".removeprefix(", ")
    initial = rest.get("initial")
    bound = "" if initial is None else f".clamp({'min' if method == 'amax' else 'max'}={w.operand(initial)})"
    return w.line(f"{x}.{method}({arguments}){bound}", layout=layout)


@writes("kernel.argmax kernel.argmin")
def arg_kernel(w: Writer, kind: str, x: Any, axis: Any, output_type: Any) -> Var:
    return reduction(w, kind.removeprefix("kernel."), x, axis)


@writes("moments")
def moments(w: Writer, kind: str, x: Any, axes: Any, keepdims: bool = False, **_: Any) -> tuple[Var, Var]:
    return reduction(w, "mean", x, axes, keepdims), reduction(w, "var", x, axes, keepdims)


@writes("average")
def average(w: Writer, kind: str, x: Any, axis: Any = None, weights: Any = None) -> Var:
    if weights is None:
        return reduction(w, "mean", x, axis)
    x, weights = w.plain(x), w.plain(weights)
    if weights.rank < x.rank:  # there is one for each position along the axis
        return w.line(f"({x}.movedim({int(axis)}, -1) * {weights}).sum(-1) / {weights}.sum()")
    dims = _reduced(w, x, axis, False)[0]
    return w.line(f"({x} * {weights}).sum({dims}) / {weights}.sum({dims})")


@writes("tf.nn.weighted_moments")
def weighted_moments(w: Writer, kind: str, x: Any, axes: Any, weights: Any, keepdims: Any = False) -> tuple[Var, ...]:
    x = w.plain(x)
    dims = x.dims(w.static(axes))
    weights = w.line(f"{w.plain(w.floating(weights))}.expand_as({x})", x, hint="weights")
    shares = w.line(f"divide_or_zero({weights}, {weights}.sum({dims}, keepdim=True))", x, hint="shares")
    mean = w.line(f"({shares} * {x}).sum({dims}, keepdim=True)", hint="mean")
    variance = w.line(f"({shares} * ({x} - {mean}) ** 2).sum({dims}{', keepdim=True' * bool(keepdims)})")
    return mean if keepdims else w.line(f"{mean}.squeeze({dims})"), variance


@writes("tf.nn.l2_loss tf.nn.zero_fraction")
def over_all(w: Writer, kind: str, x: Any) -> Var:
    x = w.tensor(x)
    if kind.endswith("loss"):
        return w.line(f"{x}.square().sum() / 2")
    return w.line(f"({x} == 0).{w.cast_method('float')}().mean()")


@writes("count_nonzero tf.math.count_nonzero")
def count_nonzero(w: Writer, kind: str, x: Any, axis: Any = None, keepdims: Any = False, dtype: Any = None) -> Var:
    x = w.tensor(x)
    return reduction(w, "sum", w.line(f"{x} != 0", x, dtype="bool"), axis, keepdims)


@writes("median")
def median(w: Writer, kind: str, x: Any, axis: Any = None, keepdims: bool = False) -> Var:
    return quantile(w, "quantile", x, 0.5, axis, keepdims=keepdims)


@writes("quantile percentile")
def quantile(
    w: Writer, kind: str, x: Any, q: Any, axis: Any = None, method: str = "linear", keepdims: bool = False
) -> Var:
    """PyTorch takes one axis, so several are joined first."""
    x, axis, shares = w.plain(w.floating(x)), w.static(axis), np.divide(w.static(q), 100 if kind == "percentile" else 1)
    axes = sorted(n % x.rank for n in (range(x.rank) if axis is None else np.ravel(axis).tolist()))
    share = f"{x}.new_tensor({shares.tolist()})" if shares.ndim else w.operand(float(shares), "q")
    option = f", interpolation={method}" * (method != "linear")
    if len(axes) == 1:
        return w.line(f"{x}.quantile({share}, {axes[0]}{', keepdim=True' * bool(keepdims)}{option})")
    joined = f"{x}.movedim({tuple(axes)}, {tuple(range(-len(axes), 0))}).flatten({-len(axes)})"
    kept = "".join(f".unsqueeze({n + shares.ndim})" for n in axes if keepdims)
    return w.line(f"{joined}.quantile({share}, -1{option}){kept}")


@writes("norm tf.norm tf.linalg.norm tf.math.reduce_euclidean_norm")
def norm(w: Writer, kind: str, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Var:
    x, is_usual = w.floating(x), ord in (None, "euclidean", "fro")
    arguments, layout = _reduced(w, x, axis, keepdims)
    if not is_usual and (arguments.startswith("(") or (kind == "norm" and axis is None and x.rank == 2)):
        order = ord if isinstance(ord, str) else float(ord)
        return w.line(f"torch.linalg.matrix_norm({x}, {order}, {arguments or x.dims([0, 1])})", layout=layout)
    order = "" if is_usual or ord == 2 else f", ord={float(ord)}"
    return w.line(f"torch.linalg.vector_norm({x}{order}{f', dim={arguments}' if arguments else ''})", layout=layout)


@writes("tf.linalg.normalize")
def with_norm(w: Writer, kind: str, x: Any, ord: Any, axis: Any) -> tuple[Var, Var]:
    x = w.plain(x)
    w.result.values.reverse()  # the norm is written first
    length = norm(w, "tf.norm", x, ord, axis, keepdims=True)
    return w.line(f"{x} / {length}", x), length


@writes("tf.linalg.global_norm")
def global_norm(w: Writer, kind: str, parts: Any) -> Var:
    return w.line(f"torch.sqrt({' + '.join(f'{w.tensor(x)}.square().sum()' for x in parts if x is not None)})")


@writes("tf.clip_by_norm", channels="same")
def clip_by_norm(w: Writer, kind: str, x: Any, limit: Any, axes: Any = None) -> Var:
    x, limit = w.floating(x), w.operand(limit, "max_norm")
    dims = "" if axes is None else f", dim={_reduced(w, x, axes, True)[0]}"
    return w.keeping(f"{x} * {limit} / torch.linalg.vector_norm({x}{dims}).clamp(min={limit})", x)


@writes("cumsum cumprod tf.math.cumsum tf.math.cumprod tf.math.cumulative_logsumexp", channels="same")
def cumulative(
    w: Writer, kind: str, x: Any, axis: Any = None, dtype: Any = None, exclusive: bool = False, reverse: bool = False
) -> Var:
    x = w.tensor(x) if axis is not None else w.line(f"{w.plain(x)}.flatten()")
    dim, method = x.dim(w.static(axis) or 0), "logcumsumexp" if kind.endswith("exp") else kind.rpartition(".")[2]
    code = f"{x}.flip({dim})" if reverse else f"{x}"
    if exclusive:
        first = {"cumsum": 0, "cumprod": 1, "logcumsumexp": -math.inf}[method]
        code = f"shifted({code}, {dim}, first={first})"
    return w.keeping(f"{code}.{method}({dim}){f'.flip({dim})' * bool(reverse)}", x)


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


@writes("in_top_k tf.nn.in_top_k tf.math.in_top_k")
def in_top_k(w: Writer, kind: str, ids: Any, scores: Any, k: Any) -> Var:
    scores = w.plain(scores)
    return w.line(f"({scores} > {scores}.gather(-1, {w.ids(ids)}.unsqueeze(-1))).sum(-1) < {w.operand(k, 'k')}")


@writes(*(f"{way}segment_{name}" for way in ("", "tf.math.", "tf.math.unsorted_") for name in _SEGMENTS))
def segments(w: Writer, kind: str, x: Any, ids: Any, num_segments: Any = None, sorted: bool = False) -> Var:
    """TensorFlow's sorted form gives zero for an empty segment."""
    x, ids, name = w.plain(x), w.ids(ids), kind.rpartition("_")[2]
    count = f"int({ids}.max()) + 1" if num_segments is None else w.operand(num_segments, "size")
    operands = f"{x}.flatten(0, {ids.rank - 1}), {ids}.flatten()" if ids.rank > 1 else f"{x}, {ids}"
    if name in ("sum", "mean"):
        return w.line(f"segment_{name}({operands}, {count})")
    is_sorted = sorted or kind.startswith("tf.math.segment")
    return w.line(f"segment_extreme({operands}, {count}, 'a{name}'{', empty=0' * is_sorted})")


@writes("bincount tf.math.bincount")
def bincount(w: Writer, kind: str, x: Any, weights: Any = None, minlength: Any = None, **rest: Any) -> Var:
    ids = w.ids(x)
    if rest.get("maxlength") is not None or rest.get("binary_output") or weights is not None:
        raise Unwritable("with these arguments")
    least = w.operand(minlength or 0, "size")
    if w.out.rank == 1:
        counts = w.line(f"{ids}.flatten().bincount(minlength={least})", dtype="int64")
    else:
        counts = w.line(f"F.one_hot({ids}.long(), max({least}, int({ids}.max()) + 1)).sum(-2)", dtype="int64")
    return w.floating(counts) if w.out.is_floating else counts


@writes("tf.math.invert_permutation")
def invert_permutation(w: Writer, kind: str, x: Any) -> Var:
    return w.line(f"{w.ids(x)}.argsort()")
