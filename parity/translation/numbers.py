"""In a port, a size is a Python number, and so is what is computed from sizes alone. A shape is a list of them."""

from typing import Any

from parity.translation.lines import Var
from parity.translation.writer import Writer


def is_number(x: Any) -> bool:
    return isinstance(x, int | float) or (isinstance(x, Var) and x.is_number)


def is_sizes(x: Any) -> bool:
    """Whether this is a shape of which at least one size is computed."""
    return isinstance(x, list | tuple) and all(map(is_number, x)) and any(isinstance(item, Var) for item in x)


def either_number(w: Writer, condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Var) or condition.known is not None:
        return a if w.static(condition) else b
    return w.number(f"{w.operand(a)} if {condition} else {w.operand(b)}", dtype=w.out.dtype)
