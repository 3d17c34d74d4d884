"""Numbers that remember which size of which tensor they were computed from.

Raw code is given these in place of the integers in a shape. They are real `int`s and `float`s, so the code runs as it
always does. Arithmetic on them makes nodes. Where Python takes the plain number, to compare it or to convert it, an
`assume` node says what it saw. Once the capture has ended, they record nothing.
"""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from parity.program.nodes import leaves, substitute

if TYPE_CHECKING:
    from parity.keras_side.capture.builder import Builder

ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "mod", "pow": "power",
}  # fmt: skip
COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "int": int, "float": float, "bool": bool, "hash": hash, "round": round, "trunc": math.trunc, "format": format,
    "str": str, "lshift": operator.lshift, "rshift": operator.rshift, "and": operator.and_, "or": operator.or_,
}  # fmt: skip
_SHAPE_CONSTRUCTOR = tf.compat.v1.Dimension.__init__.__code__  # it makes sure that each size is not negative


class Traced:
    """The node that computes the number is made when it is first used, since most sizes never are."""

    plain: Any
    builder: weakref.ref[Builder]
    recipe: tuple[str, tuple[Any, ...]]  # the kind and the arguments of that node
    value: int | None = None

    def recorder(self) -> Builder | None:
        builder = self.builder()
        return builder if builder and builder.is_recording else None

    def pinned(self, by: str) -> Any:
        """The plain number, which the program now depends on."""
        if builder := self.recorder():
            builder.assume(self, self.plain, by)
        return self.plain

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.plain), (self.pinned("copy"),)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """NumPy would widen a float32 array for a subclass of `int`, which it does not for a plain one."""
        return getattr(ufunc, method)(*pin(args, "numpy"), **kwargs)


class Size(Traced, int):
    pass


class Ratio(Traced, float):
    pass


def traced(builder: Builder, number: Any, kind: str, *args: Any) -> Any:
    """`number`, as the result of a node of this kind."""
    if type(number) not in (int, float):
        pin(args, kind)
        return number
    result: Traced = Size(number) if isinstance(number, int) else Ratio(number)
    result.plain, result.builder, result.recipe = number, weakref.ref(builder), (kind, args)
    return result


def pin(structure: Any, by: str) -> Any:
    return substitute(structure, Traced, lambda number: number.pinned(by))


def untraced(structure: Any) -> Any:
    """Nested arguments with plain numbers, for a framework that tests their exact types."""
    if not any(isinstance(item, Traced) or _is_traced_shape(item) for item in leaves(structure, _CARRIERS)):
        return structure
    return substitute(structure, _CARRIERS, _plain)


_CARRIERS = (Traced, tf.TensorShape)


def _is_traced_shape(shape: Any) -> bool:
    return any(isinstance(size, Traced) for size in shape._dims or ())


def _plain(item: Any) -> Any:
    if isinstance(item, Traced):
        return item.plain
    return tf.TensorShape(untraced(item._dims)) if _is_traced_shape(item) else item


def _arithmetic(function: Callable[..., Any], kind: str, *, reflected: bool = False) -> Any:
    def method(self: Traced, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if any(other is None or (not isinstance(other, (int, float)) and tf.is_tensor(other)) for other in others):
            return NotImplemented  # a tensor's own operator records it, and None is unequal to every size
        if not all(isinstance(other, Traced) or type(other) in (int, float, bool) for other in others):
            return function(*pin(operands, kind))  # a list that is repeated, or a NumPy number
        result, builder = function(*untraced(operands)), self.recorder()
        if builder is None or sys._getframe(1).f_code is _SHAPE_CONSTRUCTOR:
            return result
        if not isinstance(result, bool):
            return traced(builder, result, kind, *operands)
        builder.assume(builder.number(kind, operands, bool), result, "comparison")
        return result

    return method


def _conversion(name: str, function: Callable[..., Any]) -> Any:
    return lambda self, *rest: function(self.pinned(name), *rest)


for _name, _kind in ARITHMETIC.items():
    setattr(Traced, f"__{_name}__", _arithmetic(getattr(operator, _name), _kind))
    setattr(Traced, f"__r{_name}__", _arithmetic(getattr(operator, _name), _kind, reflected=True))
for _name, _kind in {**COMPARISONS, "neg": "negative", "abs": "abs"}.items():
    setattr(Traced, f"__{_name}__", _arithmetic(getattr(operator, _name), _kind))
for _name in ("floor", "ceil"):
    setattr(Traced, f"__{_name}__", _arithmetic(getattr(math, _name), _name))
for _name, _function in _CONVERSIONS.items():
    setattr(Traced, f"__{_name}__", _conversion(_name, _function))
