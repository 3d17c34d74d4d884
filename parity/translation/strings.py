"""Strings stay outside the model, in NumPy arrays. Before a lookup they can only be picked and reshaped."""

import math
from typing import Any

from parity.program.nodes import leaves
from parity.translation.code import Unwritable
from parity.translation.lines import Var
from parity.translation.writer import Writer

_RESHAPES = ("Reshape", "Flatten", "Identity", "reshape", "expand_dims", "squeeze", "copy", "array", "cast")


def moved(w: Writer, kind: str, x: Any = None, *rest: Any) -> Var:
    if not isinstance(x, Var) or x.dtype != "string" or any(leaves(rest, Var)):
        raise Unwritable("on strings")
    with w.preparing():
        if kind == "get_item":
            return w.line(f"{x}[{key_of(rest[0])}]")
        if kind not in _RESHAPES or sum(w.out.free) > 1 or math.prod(w.out.shape) != math.prod(x.shape):
            raise Unwritable("on strings")
        sizes = tuple(-1 if is_free else size for size, is_free in zip(w.out.shape, w.out.free, strict=True))
        return x if x.shape == w.out.shape else w.line(f"{x}.reshape{sizes}")


def key_of(key: Any) -> str:
    """What goes between the brackets of a subscript."""
    if isinstance(key, tuple):
        return ", ".join(map(key_of, key)) or "()"
    if isinstance(key, slice):
        bounds = ["" if bound is None else format(bound) for bound in (key.start, key.stop, key.step)]
        return ":".join(bounds if bounds[2] else bounds[:2])
    return "..." if key is Ellipsis else format(key)
