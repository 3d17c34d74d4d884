"""Small questions and changes that the passes over a program share."""

from collections.abc import Iterable, Sequence
from typing import Any

from parity.program.calls import Program, descend
from parity.program.nodes import Node, Value


def new_value(program: Program, like: Value) -> int:
    program.values.append(like)
    return len(program.values) - 1


def made_by(nodes: Iterable[Node]) -> list[int]:
    """The values that these nodes compute, in order. One that a node only hands on is not among them."""
    return list(dict.fromkeys(value for node in descend(nodes) for value in node.outputs if value not in node.inputs))


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items at the start are the same in both."""
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
