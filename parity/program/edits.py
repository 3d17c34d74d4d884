"""Changes to a graph, as data.

A fix is an edit that can also be printed. The same object is tried on the graph and shown to the user,
so what a report calls "tried" is what it prints. An edit refers to operations by position, so it can
be made again on another trace that took the same path.

>>> print(SetArguments(3, {"eps": 0.001}))
use eps=0.001
>>> print(Redefine(7, Expression("F.relu(x)", {"x": 7}), "add {}"))
add F.relu(x)
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from parity.program.graph import Graph, Op, TracedValue
from parity.program.nodes import Path, Ref, substitute


class Edit(ABC):
    @abstractmethod
    def apply(self, graph: Graph) -> None:
        """Change the graph in place. Every value keeps its position."""


class Fix(Edit):
    @abstractmethod
    def __str__(self) -> str:
        """The change as the user would make it."""


def edited(graph: Graph, edits: Iterable[Edit]) -> Graph:
    """A copy of the graph with these edits."""
    result = graph.copy()
    for edit in edits:
        edit.apply(result)
    return result


@dataclass(frozen=True)
class Expression:
    """PyTorch code, which is both printed and run. It may use `torch`, `F` and the names of its operands.

    It is run with `eval`, so nothing from a model or a file may go into it but numbers.
    """

    code: str
    operands: Mapping[str, int]

    def add_to(self, graph: Graph, beside: Op, output: int) -> None:
        """Make this the operation that computes `output`. A result of the right size gets that value's shape."""
        operands = {name: Ref(value) for name, value in self.operands.items()}
        graph.add_op(beside.beside("code", (self.code, graph.values[output].shape), operands, [output]))


@dataclass(frozen=True)
class SetArguments(Fix):
    """Pass other arguments to an operation."""

    op: int
    arguments: Mapping[str, Any]

    def apply(self, graph: Graph) -> None:
        graph.ops[self.op] = graph.ops[self.op].with_arguments(**self.arguments)

    def __str__(self) -> str:
        return "use " + ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())


@dataclass(frozen=True)
class SetConstant(Fix):
    """Write another constant in the place of a positional argument, or of an item inside any argument."""

    op: int
    path: Path
    old: Any
    new: Any

    def apply(self, graph: Graph) -> None:
        graph.ops[self.op] = graph.ops[self.op].with_item(self.path, self.new)

    def __str__(self) -> str:
        return f"use {self.new!r} in place of {self.old!r}"


@dataclass(frozen=True)
class ReplaceFunction(Fix):
    """Call another function on the same arguments, as `sum` for `mean`, or `sub` for `add` in `a + b`."""

    op: int
    old: str  # the names are those of `torch` or of `torch.nn.functional`
    new: str
    call: Callable[..., Any]

    def apply(self, graph: Graph) -> None:
        graph.ops[self.op] = replace(graph.ops[self.op], kind=self.new, call=self.call, mutates=())

    def __str__(self) -> str:
        return f"use {self.new} in place of {self.old}"


@dataclass(frozen=True)
class SwapOperands(Fix):
    """Exchange two of an operation's arguments, or two items inside them. Both are values, or both are constants."""

    op: int
    first: Path
    second: Path
    names: str  # the two, in words

    def apply(self, graph: Graph) -> None:
        op = graph.ops[self.op]
        items = dict(op.items())
        graph.ops[self.op] = op.with_item(self.first, items[self.second]).with_item(self.second, items[self.first])

    def __str__(self) -> str:
        return f"swap {self.names}"


@dataclass(frozen=True)
class ReplaceOperand(Fix):
    """Give an operation another value, which was computed before it, in the place of one operand."""

    op: int
    path: Path
    value: int
    name: str  # that value, in words

    def apply(self, graph: Graph) -> None:
        op = graph.ops[self.op]
        graph.ops[self.op] = replace(
            op.with_item(self.path, Ref(self.value)), mutates=op.mutates and (self.value, *op.mutates)
        )

    def __str__(self) -> str:
        return f"use {self.name} there"


@dataclass(frozen=True)
class Remove(Fix):
    """Leave an operation out, and hand one of its inputs on in its place."""

    op: int
    kept: int  # the position of that input among the operation's
    name: str

    def apply(self, graph: Graph) -> None:
        op = graph.ops[self.op]
        graph.ops[self.op] = op.as_tap(op.inputs[self.kept])

    def __str__(self) -> str:
        return f"remove {self.name}"


@dataclass(frozen=True)
class Redefine(Fix):
    """Compute a value by an expression. Among its operands, that value stands for what was computed before."""

    value: int
    expression: Expression
    wording: str = "use {}"  # the code goes between the braces

    def apply(self, graph: Graph) -> None:
        index = graph.values[self.value].op
        assert index is not None
        op, before = graph.ops[index], graph.add_value(graph.values[self.value])
        graph.ops[index] = replace(op, outputs=[before if value == self.value else value for value in op.outputs])
        operands = {name: before if v == self.value else v for name, v in self.expression.operands.items()}
        replace(self.expression, operands=operands).add_to(graph, op, self.value)

    def __str__(self) -> str:
        return self.wording.format(self.expression.code)


@dataclass(frozen=True)
class Rewire(Fix):
    """Give some operations the result of an expression in place of a value. Its other users keep the value."""

    value: int
    users: tuple[int, ...]
    expression: Expression
    wording: str = "use {}"

    def apply(self, graph: Graph) -> None:
        old = graph.values[self.value]
        new = Ref(graph.add_value(TracedValue(old.shape, old.dtype)))
        self.expression.add_to(graph, graph.ops[self.users[0]], new.value)
        for index in self.users:
            op = graph.ops[index]
            args, kwargs = substitute((op.args, op.kwargs), Ref, lambda ref: new if ref.value == self.value else ref)
            graph.ops[index] = replace(op, args=args, kwargs=kwargs, mutates=op.mutates and (*op.mutates, new.value))

    def __str__(self) -> str:
        return self.wording.format(self.expression.code)


@dataclass(frozen=True)
class InTurn(Fix):
    """Several changes that only work together."""

    fixes: tuple[Fix, ...]

    def apply(self, graph: Graph) -> None:
        for fix in self.fixes:
            fix.apply(graph)

    def __str__(self) -> str:
        return ", then ".join(map(str, self.fixes))


class EachTime(InTurn):
    """One change to code that runs several times, as in a loop. There is a fix for each time, and all read alike."""

    def __str__(self) -> str:
        return str(self.fixes[0])
