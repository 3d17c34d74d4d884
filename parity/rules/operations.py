"""Small questions about PyTorch's operations, which many rules ask."""

from types import UnionType

from parity.layers import family_of_operation
from parity.layers.step import Step
from parity.program.graph import Graph, Op

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
TESTS = {"eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_ALIASES = {"and": "logical_and", "or": "logical_or", "multiply": "mul", "subtract": "sub", "divide": "div"}


def plain_name(op: Op) -> str:
    """The name of an operation, whether it is written as an operator, in place or with its operands reversed."""
    name = op.kind.rstrip("_").replace("truediv", "div").replace("true_divide", "div")
    name = _ALIASES.get(name, name)
    return name[1:] if name[:1] in "ir" and name[1:] in SYMBOLS else name


def is_clamp(op: Op) -> bool:
    return op.kind.startswith(("clamp", "clip"))


def is_of(op: Op, family: type[Step] | UnionType) -> bool:
    return issubclass(family_of_operation(op.kind), family)


def runs_in(op: Op, module: str) -> bool:
    """Whether it runs in this module, or in one inside it. The model itself has the empty name."""
    return not module or f"{op.scope}.".startswith(f"{module}.")


def used_tensors(graph: Graph) -> set[str]:
    """The parameters and buffers that reach an output."""
    return {name for start in graph.between(graph.outputs)[1] if (name := graph.values[start].tensor)}


def at_call(op: Op, value: int) -> Op:
    """Where to point if a module is given the wrong value. A tap cites the call, and not the constructor."""
    return op.as_tap(value) if op.in_module else op
