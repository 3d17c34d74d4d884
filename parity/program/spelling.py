"""How PyTorch spells the raw operations of `vocabulary.py` that compute something, and do not only move values.

The code is run, so nothing of a node goes into it but numbers.

>>> spell(Node("maximum", (Ref(0), 1e-7), {}, [1]), lambda ref: "x")
'torch.clamp((x), min=(1e-07))'
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parity.program.nodes import Node, Ref

_SYMBOLS = """add + subtract - multiply * divide / power ** floor_divide // mod % equal == not_equal != less <
    less_equal <= greater > greater_equal >= logical_and & logical_or |""".split()
_IN_TORCH = """abs exp expm1 log log1p log2 log10 sqrt rsqrt square reciprocal sign floor ceil round sin cos tan sinh
    cosh tanh arcsin arccos arctan erf sigmoid""".split()
OPERATORS = dict(zip(_SYMBOLS[::2], _SYMBOLS[1::2]))
# PyTorch's name for each function of one value that has no settings.
FUNCTIONS = {
    **{name: f"torch.{name}" for name in _IN_TORCH},
    **{name: f"F.{name}" for name in "relu relu6 silu selu softplus softsign mish".split()},
    **{"hard_sigmoid": "F.hardsigmoid", "hard_silu": "F.hardswish", "hard_tanh": "F.hardtanh"},
    **{"log_sigmoid": "F.logsigmoid", "exponential": "torch.exp"},
}
_REDUCTIONS = {"max": "amax", "min": "amin", **{name: name for name in "sum mean prod logsumexp any all".split()}}
# A number stands for the operand in that position, and a word for that setting.
_TEMPLATES = {
    **{kind: f"{{0}} {symbol} {{1}}" for kind, symbol in OPERATORS.items()},
    **{kind: f"{name}({{0}})" for kind, name in FUNCTIONS.items()},
    **{kind: f"{{0}}.{name}(dim={{axis}}, keepdim={{keepdims}})" for kind, name in _REDUCTIONS.items()},
    **{kind: f"{{0}}.{kind}(dim={{axis}}, correction=0, keepdim={{keepdims}})" for kind in ("var", "std")},
    **{kind: f"{{0}}.{kind}(dim={{axis}})" for kind in ("softmax", "log_softmax", "cumsum", "cumprod")},
    **{kind: f"torch.{kind}({{0}}, {{1}})" for kind in ("maximum", "minimum")},
    **{kind: f"F.{kind}({{0}}, {{alpha}})" for kind in ("elu", "celu")},
    **{kind: f"{{0}}.{kind}({{k}})" for kind in ("tril", "triu")},
    "negative": "-{0}",
    "logical_not": "~{0}",
    "clip": "torch.clamp({0}, {1}, {2})",
    "where": "torch.where({0}, {x1}, {x2})",
    "flip": "{0}.flip({axis})",
    "roll": "{0}.roll({1}, {axis})",
    "normalize": "F.normalize({0}, {order}, dim={axis})",
    "leaky_relu": "F.leaky_relu({0}, {negative_slope})",
    "gelu": "F.gelu({0})",
    **dict.fromkeys(("cast", "copy", "stop_gradient"), "{0}"),
}


class _Unspelled(Exception):
    """An operand has no name, or an argument is no number."""


def spell(node: Node, name: Callable[[Ref], str | None], axis: Callable[[int], int] = int) -> str | None:
    """A node's code, or None if it has none. `name` gives the code of an operand, and `axis` PyTorch's for Keras's."""

    def text(item: Any, number: Callable[[Any], Any] = lambda n: n) -> str:
        if isinstance(item, (list, tuple)):
            return "(" + "".join(f"{text(part, number)}, " for part in item) + ")"
        code = name(item) if isinstance(item, Ref) else "None" if item is None else None
        if isinstance(item, (int, float)):
            code = number_code(number(item))
        if code is None:
            raise _Unspelled
        return f"({code})"

    template = _template(node)
    operands = sum(f"{{{position}}}" in template for position in range(len(node.args)))
    try:
        used = {key: item for key, item in node.kwargs.items() if f"{{{key}}}" in template}
        settings = {key: text(item, axis) if key == "axis" else text(item) for key, item in used.items()}
        return template.format(*map(text, node.args[:operands]), **settings) or None
    except (_Unspelled, LookupError):
        return None


def _template(node: Node) -> str:
    """Some operations are spelled otherwise for some arguments."""
    kind = node.kind
    if kind in ("maximum", "minimum") and not all(isinstance(arg, Ref) for arg in node.args):
        data, number = ("{1}", "{0}") if isinstance(node.args[-1], Ref) else ("{0}", "{1}")
        return f"torch.clamp({data}, {'min' if kind == 'maximum' else 'max'}={number})"
    if kind == "gelu" and node.kwargs.get("approximate"):
        return "F.gelu({0}, approximate='tanh')"
    if kind == "matmul":
        left, right = (".mT" if node.kwargs.get(name) else "" for name in ("transpose_a", "transpose_b"))
        return f"{{0}}{left} @ {{1}}{right}"
    return _TEMPLATES.get(kind, "")


def shortest(number: float) -> float:
    """The number with the fewest digits that is the same in float32.

    >>> shortest(float(np.float32(0.1)))
    0.1
    """
    return float(str(np.float32(number))) if isinstance(number, float) and 1e-37 < abs(number) < 1e38 else number


def number_code(number: float) -> str:
    return repr(shortest(number)) if math.isfinite(number) else f"{'-' * (number < 0)}torch.{abs(number)}"
