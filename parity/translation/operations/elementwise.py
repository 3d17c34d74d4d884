"""Operations on each element. Those whose operands are all sizes and constants stay in Python."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from parity.translation import activations
from parity.translation.broadcasting import aligned, with_axes_after
from parity.translation.code import arguments, commas, from_float32
from parity.translation.lines import Var, is_channels_first
from parity.translation.numbers import either_number, is_number, is_sizes
from parity.translation.registry import writes
from parity.translation.writer import Writer, listed

# Each has its code, and the function that gives its result where the operands are known numbers.
_OPERATORS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("{} + {}", operator.add),
    "subtract": ("{} - {}", operator.sub),
    "multiply": ("{} * {}", operator.mul),
    "divide": ("{} / {}", operator.truediv),
    "floor_divide": ("{} // {}", operator.floordiv),
    "mod": ("{} % {}", operator.mod),
    "power": ("{} ** {}", operator.pow),
    "negative": ("-{}", operator.neg),
    "equal": ("{} == {}", operator.eq),
    "not_equal": ("{} != {}", operator.ne),
    "less": ("{} < {}", operator.lt),
    "less_equal": ("{} <= {}", operator.le),
    "greater": ("{} > {}", operator.gt),
    "greater_equal": ("{} >= {}", operator.ge),
    "square": ("{} ** 2", lambda x: x * x),
    "reciprocal": ("1 / {}", lambda x: 1 / x),
    "tf.math.squared_difference": ("({} - {}) ** 2", lambda a, b: (a - b) ** 2),
    "kernel.squareddifference": ("({} - {}) ** 2", lambda a, b: (a - b) ** 2),
    "tf.math.scalar_mul": ("{} * {}", operator.mul),
    "tf.scalar_mul": ("{} * {}", operator.mul),
    "bitwise_and": ("{} & {}", operator.and_),
    "bitwise_or": ("{} | {}", operator.or_),
    "bitwise_xor": ("{} ^ {}", operator.xor),
    "left_shift": ("{} << {}", operator.lshift),
    "right_shift": ("{} >> {}", operator.rshift),
}
_OPERATORS |= {f"tf.bitwise.{name}": _OPERATORS[name] for name in _OPERATORS if "bitwise" in name or "shift" in name}
_OPERATORS |= {f"bitwise_{name}": _OPERATORS[name] for name in ("left_shift", "right_shift")}
_IN_MATH = "sqrt exp log log2 log10 sin cos tanh floor ceil"
_ON_NUMBERS: dict[str, tuple[str, Callable[..., Any]]] = {
    **_OPERATORS,
    **{name: (f"math.{name}({{}})", getattr(math, name)) for name in _IN_MATH.split()},
    "rsqrt": ("{} ** -0.5", lambda x: x**-0.5),
    "abs": ("abs({})", abs),
    "maximum": ("max({}, {})", max),
    "minimum": ("min({}, {})", min),
    "logical_and": ("{} and {}", lambda a, b: a and b),
    "logical_or": ("{} or {}", lambda a, b: a or b),
    "logical_not": ("not {}", operator.not_),
}
_SAME_NAME = """abs sqrt rsqrt exp exp2 expm1 log log1p log2 log10 sin cos tan sinh cosh arcsin arccos arctan arctan2
    arcsinh arccosh arctanh erf erfc erfinv lgamma floor ceil trunc sign sinc isnan isinf isfinite isneginf isposinf
    maximum minimum fmax fmin fmod hypot logaddexp logaddexp2 copysign heaviside deg2rad rad2deg real angle conj i0
    signbit logical_xor gcd lcm float_power"""
_FUNCTIONS = {
    **{name: f"torch.{name.replace('arc', 'a')}({{}})" for name in _SAME_NAME.split()},
    "fabs": "torch.abs({})",
    "conjugate": "torch.conj({})",
    "cbrt": "torch.sign({0}) * torch.abs({0}) ** (1 / 3)",
    "bitwise_not": "~{}",
    "bitwise_invert": "~{}",
    "tf.bitwise.invert": "~{}",
    **{f"tf.math.{name}": f"torch.{name}({{}})" for name in "xlogy lgamma digamma erfc erfinv real angle conj".split()},
    **{f"tf.math.{name}": f"torch.special.{name}({{}})" for name in ("xlog1py", "ndtri")},
    **{f"tf.math.bessel_{name}": f"torch.special.{name}({{}})" for name in ("i0", "i0e", "i1", "i1e")},
    "tf.math.rint": "torch.round({})",
    "tf.truncatediv": "torch.div({}, rounding_mode='trunc')",
    "tf.truncatemod": "torch.fmod({})",
    "tf.complex": "torch.complex({})",
    "tf.dtypes.complex": "torch.complex({})",
    "stop_gradient": "{}.detach()",
}
# PyTorch raises in the backward pass of its plain forms of these.
_WITHOUT_GRADIENT = {"floor_divide": "torch.floor({} / {})", "heaviside": "torch.heaviside({}, {}).detach()"}
_LOGIC = {"logical_and": "{} & {}", "logical_or": "{} | {}", "logical_not": "~{}"}


def _on_numbers(w: Writer, kind: str, operands: tuple[Any, ...]) -> Var:
    template, function = _ON_NUMBERS[kind]
    known = [x.known if isinstance(x, Var) else x for x in operands]
    code, dtype = template.format(*map(w.operand, operands)), w.out.dtype
    return w.number(code, None if None in known else function(*known), "float" if "float" in dtype else dtype)


@writes(*_ON_NUMBERS, *_FUNCTIONS, channels="same")
def elementwise(w: Writer, kind: str, *operands: Any) -> Any:
    if kind in _ON_NUMBERS and all(map(is_number, operands)):
        return _on_numbers(w, kind, operands)
    if kind in _ON_NUMBERS and (rows := _by_axis(w, operands)):
        return [_on_numbers(w, kind, row) for row in rows]
    if kind in _WITHOUT_GRADIENT and w.out.is_floating:
        (a, b), layout = aligned(w, operands, as_tensors=kind == "heaviside")
        return w.line(_WITHOUT_GRADIENT[kind].format(a, b), layout=layout)
    if kind in ("maximum", "minimum") and sum(map(is_number, operands)) == 1:
        x, bound = sorted(operands, key=is_number)
        return clip(w, "clip", x, *((bound, None) if kind == "maximum" else (None, bound)))
    if kind in _LOGIC:
        parts, layout = aligned(w, list(map(w.flags, operands)))
        return w.line(_LOGIC[kind].format(*parts), layout=layout)
    parts, layout = aligned(w, operands, as_tensors=kind not in _OPERATORS)
    if w.out.is_floating and kind != "divide" and not any(_is_floating(x) for x in parts):
        parts = [w.floating(x) if isinstance(x, Var) and not x.is_number else x for x in parts]
    code = _OPERATORS[kind][0].format(*parts) if kind in _OPERATORS else _FUNCTIONS[kind].format(commas(parts))
    return w.line(code, layout=layout)


def _by_axis(w: Writer, operands: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Where the operands are shapes and constants, their numbers for each axis, so that the result is a shape too."""
    if w.out.rank != 1 or not any(map(is_sizes, operands)):
        return []
    columns = [listed(w.static(x) if isinstance(x, np.ndarray) else x) for x in operands]
    if not all(is_number(item) for column in columns for item in column):
        return []
    return list(zip(*(column * (w.out.shape[0] // len(column)) for column in columns), strict=True))


def _is_floating(x: Any) -> bool:
    return x.is_floating or "complex" in x.dtype if isinstance(x, Var) else isinstance(getattr(x, "value", x), float)


@writes("clip", channels="same")
def clip(w: Writer, kind: str, x: Any, low: Any, high: Any) -> Var:
    bounds = {name: bound for name, bound in (("min", low), ("max", high)) if bound is not None}
    is_mixed = len(set(map(is_number, bounds.values()))) > 1
    (x, *values), layout = aligned(w, [w.tensor(x), *bounds.values()], as_tensors=is_mixed)
    if len(values) == 2 and not all(map(is_number, bounds.values())):  # where they cross, Keras gives the lower bound
        return w.line(f"{x}.clamp(max={values[1]}).clamp(min={values[0]})", layout=layout)
    keywords = [f"{name}={value}" for name, value in zip(bounds, values, strict=True)]
    return w.line(f"{x}.clamp({commas(values if len(values) == 2 else keywords)})", layout=layout)


@writes("where nonzero tf.where kernel.selectv2 kernel.select", channels="same")
def where(w: Writer, kind: str, condition: Any, x1: Any = None, x2: Any = None, x: None = None, y: None = None) -> Any:
    if x1 is None and kind == "tf.where":
        return w.line(f"{w.plain(condition)}.nonzero()")
    if x1 is None:
        return tuple(w.several(f"{w.plain(condition)}.nonzero(as_tuple=True)"))
    if rows := _by_axis(w, (condition, x1, x2)):
        return [either_number(w, *row) for row in rows]
    if kind == "kernel.select" and 0 < (flags := w.tensor(condition)).rank < w.out.rank:  # it then chooses whole rows
        condition = with_axes_after(w, flags, w.out.rank - 1)
    parts, layout = aligned(w, [w.flags(condition), x1, x2])
    return w.line(f"torch.where({commas(parts)})", layout=layout)


@writes("divide_no_nan", channels="same")
def divide_no_nan(w: Writer, kind: str, *operands: Any) -> Var:
    (a, b), layout = aligned(w, operands, as_tensors=True)
    return w.line(f"divide_or_zero({a}, {b})", layout=layout)


@writes("tf.math.reciprocal_no_nan", channels="same")
def reciprocal_no_nan(w: Writer, kind: str, x: Any) -> Var:
    x = w.tensor(x)
    return w.keeping(f"divide_or_zero(1, {x})", x)


@writes("tf.math.multiply_no_nan tf.math.xdivy", channels="same")
def zero_wins(w: Writer, kind: str, *operands: Any) -> Var:
    (a, b), layout = aligned(w, operands, as_tensors=True)
    if kind.endswith("xdivy"):
        return w.line(f"{a} / torch.where({a} == 0, 1.0, {b})", layout=layout)
    return w.line(f"torch.where({b} == 0, 0.0, {a} * {b})", layout=layout)


@writes("imag tf.math.imag", channels="same")
def imaginary(w: Writer, kind: str, x: Any) -> Var:
    x = w.tensor(x)
    return w.keeping(f"{x}.imag" if "complex" in x.dtype else f"torch.zeros_like({x})", x)


@writes("isclose", channels="same")
def isclose(w: Writer, kind: str, a: Any, b: Any, rtol: float, atol: float, equal_nan: bool) -> Var:
    (a, b), layout = aligned(w, [w.floating(a), w.floating(b)])
    settings = arguments("rtol=1e-05, atol=1e-08, equal_nan=False", rtol, atol, equal_nan)
    return w.line(f"torch.isclose({a}, {b}, {settings})", layout=layout)


@writes("isin", channels="same")
def isin(w: Writer, kind: str, x: Any, members: Any, assume_unique: bool = False, invert: bool = False) -> Var:
    x = w.tensor(x)
    return w.keeping(f"{'~' * bool(invert)}torch.isin({x}, {w.tensor(members)})", x)


@writes("tf.math.polyval", channels="same")
def polynomial(w: Writer, kind: str, coefficients: list[Any], x: Any) -> Var:
    (x, first, *rest), layout = aligned(w, [w.tensor(x), *coefficients])
    code = reduce(lambda total, term: f"({total}) * {x} + {term}", rest, f"{first}")
    return w.line(code if rest else f"torch.zeros_like({x}) + {first}", layout=layout)


@writes("tf.nn.silu", channels="same")
def scaled_silu(w: Writer, kind: str, x: Any, beta: Any) -> Var:
    (x, beta), layout = aligned(w, [x, beta])
    return w.line(f"{x} * torch.sigmoid({beta} * {x})", layout=layout)


@writes("tf.nn.crelu", channels="same")
def crelu(w: Writer, kind: str, x: Any, axis: int = -1) -> Var:
    x = w.tensor(x)
    return w.keeping(f"F.relu(torch.cat([{x}, -{x}], dim={x.dim(axis)}))", x)


@writes("tf.add_n tf.math.add_n tf.math.accumulate_n kernel.addn", channels="same")
def add_n(w: Writer, kind: str, operands: list[Any], **_: Any) -> Var:
    parts, layout = aligned(w, operands, as_tensors=True)
    return w.line(" + ".join(map(repr, parts)), layout=layout)


@writes("kernel.biasadd tf.nn.bias_add", channels="same")
def bias_add(w: Writer, kind: str, x: Any, bias: Any, data_format: str = "NHWC") -> Any:
    if is_channels_first(data_format) and w.out.rank > 2:
        bias = with_axes_after(w, bias, w.out.rank - 2)
    return elementwise(w, "add", x, bias)


@writes("round", channels="same")
def rounded(w: Writer, kind: str, x: Any, decimals: int = 0) -> Var:
    x = w.tensor(x)
    return w.keeping(f"torch.round({x}{f', decimals={int(decimals)}' if decimals else ''})", x)


@writes("nan_to_num", channels="same")
def nan_to_num(w: Writer, kind: str, x: Any, **values: Any) -> Var:
    x = w.tensor(x)
    given = (f", {name}={w.operand(values[name])}" for name in ("nan", "posinf", "neginf") if values.get(name))
    return w.keeping(f"torch.nan_to_num({x}{''.join(given)})", x)


@writes("cast array copy saturate_cast tf.saturate_cast tf.ensure_shape tf.debugging.check_numerics", channels="same")
def cast(w: Writer, kind: str, x: Any, *_: Any, **__: Any) -> Any:
    """Every float has the model's precision and every index is a long, so a cast within either is nothing."""
    dtype = w.out.dtype
    if is_sizes(x) and "complex" not in dtype:
        return [cast(w, kind, item) for item in x]
    if isinstance(x, list | tuple):
        is_kept = "int" in dtype and all(is_number(item) and not _is_floating(item) for item in x)
        if is_kept or not any(isinstance(item, Var) for item in np.ravel(np.array(x, object))):
            return list(x) if is_kept else np.array(x, dtype)
    if isinstance(x, np.ndarray) and "complex" not in dtype:
        return x.astype(np.float32 if "float16" in dtype else dtype)
    if is_number(x):
        convert = float if "float" in dtype else bool if dtype == "bool" else int
        if not isinstance(x, Var):
            return convert(x)
        is_same = convert is float or x.dtype.startswith(convert.__name__)
        return x if is_same else w.number(f"{convert.__name__}({x})", x.known and convert(x.known), convert.__name__)
    x = w.tensor(x)
    if "complex" in dtype:
        return x if "complex" in x.dtype else w.keeping(f"torch.complex({x}, torch.zeros_like({x}))", x)
    if "complex" in x.dtype:
        return w.keeping(f"{x}.real", x)
    if w.dtype(dtype) == w.dtype(x.dtype):
        return x
    if kind.endswith("saturate_cast") and dtype == "uint8":
        x = w.keeping(f"{x}.clamp(0, 255)", x)
    return w.line(f"{x}.{w.cast_method(dtype)}()", x, dtype=dtype, hint=x.hint)


@writes(*activations.NAMES, channels="same")
def activation(w: Writer, kind: str, x: Any, axis: Any = -1, **settings: Any) -> Var:
    if kind == "gelu" and settings.get("approximate"):
        x = w.floating(x)
        return w.keeping(f"F.gelu({x}, approximate='tanh')", x, "nn.GELU(approximate='tanh')")
    settings.pop("approximate", None)
    if kind == "squareplus" and settings:
        return w.keeping(f"squareplus({w.floating(x)}, {w.operand(settings['b'])})", w.floating(x))
    if settings:
        return activations.with_setting(w, x, kind, *w.static(list(settings.values())))
    return activations.activated(w, x, kind, w.static(axis))


@writes("kernel.leakyrelu kernel.elu kernel.logsoftmax", channels="same")
def activation_kernel(w: Writer, kind: str, x: Any, alpha: float | None = None) -> Var:
    if alpha is None:
        return activations.activated(w, x, "elu" if kind == "kernel.elu" else "log_softmax")
    return activations.rectified(w, x, from_float32(alpha), None, 0.0)


@writes("threshold", channels="same")
def threshold(w: Writer, kind: str, x: Any, limit: Any, default: Any) -> Var:
    x = w.floating(x)
    return w.keeping(f"F.threshold({x}, {w.operand(limit)}, {w.operand(default)})", x)


@writes("polar", channels="same")
def polar(w: Writer, kind: str, *operands: Any) -> Var:
    (length, angle), layout = aligned(w, operands, as_tensors=True)
    return w.line(f"{length} * torch.exp(1j * {angle})", layout=layout)
