"""Operations that make a new tensor, of constants or of random numbers."""

from typing import Any

import numpy as np

from parity.translation.broadcasting import aligned
from parity.translation.code import Setting, Unwritable, commas
from parity.translation.lines import Var
from parity.translation.numbers import is_sizes
from parity.translation.operations.elementwise import elementwise
from parity.translation.registry import writes
from parity.translation.writer import Writer

_MOST_AXES = 6  # a range no longer than this may be a list of axes, so its values are kept at hand


@writes("zeros ones empty")
def zeros(w: Writer, kind: str, sizes: Any, **_: Any) -> Var:
    return w.line(f"torch.{'ones' if kind == 'ones' else 'zeros'}({w.shape(sizes)}{w.placed(w.out.dtype, 'float')})")


@writes("full kernel.fill")
def full(w: Writer, kind: str, sizes: Any, value: Any, **_: Any) -> Var:
    if isinstance(value, Var) and not value.is_number:
        return w.line(f"{w.plain(value)}.expand({w.shape(sizes)})")
    natural = value.dtype if isinstance(value, Var) else type(value).__name__
    return w.line(f"torch.full({tuple(w.sizes(sizes))}, {w.operand(value)}{w.placed(w.out.dtype, natural)})")


@writes("tf.constant")
def constant(w: Writer, kind: str, value: Any, shape: Any, **_: Any) -> Any:
    """Only a constant that is given a shape keeps TensorFlow's name."""
    values = np.array(w.static(value), w.out.dtype)
    return full(w, kind, shape, values.item()) if values.size == 1 else values.reshape(w.out.shape)


@writes("zeros_like ones_like full_like kernel.zeroslike kernel.oneslike", channels="same")
def like(w: Writer, kind: str, x: Any, *value: Any, **_: Any) -> Any:
    if is_sizes(x) and not value and "int" in w.out.dtype:
        return [int("ones" in kind)] * len(x)
    x, name = w.tensor(x), "full" if value else "ones" if "ones" in kind else "zeros"
    typed = "" if w.dtype(x.dtype) == w.dtype(w.out.dtype) else f", dtype={w.dtype(w.out.dtype)}"
    return w.line(f"torch.{name}_like({commas([x, *map(w.operand, value)])}{typed})", layout=x.layout)


@writes("arange kernel.range")
def arange(w: Writer, kind: str, start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Var:
    bounds = [bound for bound in (start, stop, None if step == 1 else step) if bound is not None]
    if len(bounds) == 2 and stop is None:  # with a step, PyTorch needs a start
        bounds = [0, *bounds]
    elif len(bounds) == 2 and start == 0:
        bounds = bounds[1:]
    is_float = any(isinstance(bound, float) or getattr(bound, "is_floating", False) for bound in bounds)
    fixed = [bound.known if isinstance(bound, Var) else bound for bound in bounds]
    is_axes = not w.out.is_floating and w.out.shape[0] <= _MOST_AXES and all(isinstance(n, int) for n in fixed)
    code = f"torch.arange({commas(w.sizes(bounds))}{w.placed(w.out.dtype, 'float' if is_float else 'int')})"
    return w.line(code, known=list(range(*fixed)) if is_axes else None)


@writes("linspace tf.linspace")
def linspace(w: Writer, kind: str, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, **_: Any) -> Var:
    if w.out.rank != 1:
        raise Unwritable("between tensors")
    count, ends = w.operand(num, "size"), f"{w.operand(start)}, {w.operand(stop)}"
    code = f"torch.linspace({ends}, {count}{'' if endpoint else ' + 1'}{w.placed('float')})"
    return w.line(code if endpoint else f"{code}[:-1]")


@writes("eye identity tri tf.eye")
def eye(
    w: Writer, kind: str, rows: Any, M: Any = None, k: int = 0, num_columns: Any = None, batch_shape: Any = None,
    dtype: Any = None,
) -> Var:  # fmt: skip
    columns, placed = M or num_columns, w.placed(w.out.dtype, "float")
    if kind == "tri":
        return w.line(f"torch.ones({w.shape([rows, columns or rows])}{placed}).tril({int(k) or ''})")
    if k:
        return w.line(f"torch.ones({w.shape([rows, columns or rows])}{placed}).tril({int(k)}).triu({int(k)})")
    code = f"torch.eye({w.shape([rows, columns] if columns else [rows])}{placed})"
    return w.line(f"{code}.expand({w.shape(batch_shape)}, -1, -1)" if batch_shape else code)


@writes("hanning hamming tf.signal.hann_window tf.signal.hamming_window")
def window(w: Writer, kind: str, length: Any, periodic: bool = False, dtype: Any = None) -> Var:
    """TensorFlow ignores `periodic` for a window of odd length."""
    name, is_periodic = "hamming" if "hamming" in kind else "hann", bool(periodic and w.static(length) % 2 == 0)
    return w.line(f"torch.{name}_window({w.operand(length, 'length')}, periodic={is_periodic}{w.placed('float')})")


def _drawn(w: Writer, function: str, sizes: Any) -> Var:
    """Numbers in the shape of a tensor are drawn like that tensor."""
    sizes = w.sizes(sizes)
    source = next((x for x, own in w.measured.items() if own == sizes and x.is_floating), None)
    if source is not None:
        return w.line(f"torch.{function}_like({source})", layout=source.layout)
    ordered = [sizes[axis] for axis in w.wished]
    return w.line(f"torch.{function}({commas(ordered) or '()'}{w.placed('float')})", layout=w.wished)


def _spread(w: Writer, noise: Var, scale: Any, shift: Any) -> Var:
    noise = noise if scale == 1 else elementwise(w, "multiply", noise, scale)
    return noise if shift == 0 else elementwise(w, "add", noise, shift)


@writes("random.normal")
def normal(w: Writer, kind: str, sizes: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None) -> Var:
    return _spread(w, _drawn(w, "randn", sizes), stddev, mean)


@writes("random.truncated_normal")
def truncated_normal(w: Writer, kind: str, sizes: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None) -> Var:
    return _spread(w, w.line(f"nn.init.trunc_normal_(torch.empty({w.shape(sizes)}{w.placed('float')}))"), stddev, mean)


@writes("random.uniform random.randint")
def uniform(w: Writer, kind: str, sizes: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None) -> Var:
    if not w.out.is_floating:
        bounds = f"{w.operand(minval)}, {w.operand(maxval)}"
        return w.line(f"torch.randint({bounds}, {tuple(w.sizes(sizes))}{w.placed('int')})")
    noise = _drawn(w, "rand", sizes)
    if isinstance(minval, int | float) and isinstance(maxval, int | float):
        return _spread(w, noise, maxval - minval, minval)
    (noise, low, high), layout = aligned(w, [noise, minval, maxval])
    return w.line(f"{low} + ({high} - {low}) * {noise}", layout=layout)


@writes("random.shuffle tf.random.shuffle", channels="same")
def shuffle(w: Writer, kind: str, x: Any, axis: int = 0) -> Var:
    x = w.tensor(x)
    return w.keeping(f"{x}.index_select({x.dim(axis)}, torch.randperm({w.size(x, axis)}, device={x}.device))", x)


@writes("random.beta random.gamma random.binomial")
def sampled(w: Writer, kind: str, sizes: Any, *parameters: Any, dtype: Any = None) -> Var:
    given = [f"{w.plain(w.floating(each))}.expand({w.shape(sizes)})" for each in parameters]
    name = kind.removeprefix("random.").title()
    return w.line(f"torch.distributions.{name}({', '.join(given)}{', 1.0' * (name == 'Gamma')}).sample()")


@writes("random.dropout", channels="same")
def dropout(w: Writer, kind: str, x: Any, rate: Any, noise_shape: Any = None) -> Var:
    x, share = w.floating(x), Setting("dropout", w.static(rate))
    if noise_shape is None:
        return w.keeping(f"F.dropout({x}, {share})", x)
    x, given = w.plain(x), [*[1] * (x.rank - len(noise_shape)), *noise_shape]
    sizes = [w.size(x, axis) if size is None else size for axis, size in enumerate(given)]
    return w.line(f"{x} * F.dropout({x}.new_ones({w.shape(sizes)}), {share})")


@writes("random.categorical tf.random.categorical")
def categorical(w: Writer, kind: str, logits: Any, count: Any, dtype: Any = None) -> Var:
    return w.line(f"torch.multinomial({w.plain(logits)}.softmax(-1), {w.operand(count)}, replacement=True)")
