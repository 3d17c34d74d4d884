"""Strings stay outside the model, in NumPy arrays. Before a lookup they can only be picked and reshaped."""

import math
from typing import Any

from parity.program.nodes import leaves
from parity.translation.code import Unwritable, key_of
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
