"""Compare a call with the same call at other sizes: which axes are free, and where a size is built in.

A size that Python has taken out of a shape is a constant in the program. It is written as that size again where the
two calls show which one it is. Otherwise its node is marked as unwritable.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity.program.calls import Program, Scope, StockCall, descend
from parity.program.nodes import Node, Ref, Value, leaves
from parity.recording.blueprint import Calls
from parity.recording.data import Array
from parity.translation.loops import LOOP, rolled
from parity.translation.programs import common_length, made_by, new_value

UNWRITABLE = "unwritable"
_MOST_OFFSET = 2  # from a size, as in `range(1, length)`
_POWERS = (1, 0.5, -0.5, -1)  # of a size, as in `math.sqrt(length)`
_INT, _FLOAT = Value((), "python_int"), Value((), "python_float")


@dataclass
class Sized:
    program: Program
    free: dict[int, tuple[bool, ...]] = field(default_factory=dict)  # by value and axis


def compared(calls: Calls) -> Sized:
    """Without a second call, only the rows can be free."""
    given, resized = calls.given, calls.resized
    if resized is None:
        has_free_rows = given.free_axes is None or all(0 in axes for axes in given.free_axes)
        fixed = {*given.weights, *given.constants}
        ranks = {n: len(value.shape) for n, value in enumerate(given.values) if n not in fixed}
        free = {n: tuple(has_free_rows and axis == 0 for axis in range(rank)) for n, rank in ranks.items()}
        return Sized(given, free)
    cause = "what Python draws or counts" if calls.is_erratic else "a size that Python has built in"
    given, resized = (replace(program, values=list(program.values)) for program in (given, resized))
    comparison = _Comparison(given, resized, cause)
    for pair in zip(given.inputs, resized.inputs, strict=True):
        comparison.pair(*pair)
    comparison.program.nodes = comparison.nodes(given.nodes, resized.nodes, given.inputs)
    return Sized(comparison.program, comparison.free)


class _BuiltIn(Exception):
    """A constant differs between the two calls, and no size explains it."""


class _Comparison:
    def __init__(self, program: Program, resized: Program, cause: str) -> None:
        self.program, self._resized, self._cause = program, resized, cause
        self.free: dict[int, tuple[bool, ...]] = {}
        self._other_shapes: dict[int, tuple[int, ...]] = {}

    def pair(self, value: int, other: int) -> None:
        """Note which axes of a value have another size in the other call."""
        shape, self._other_shapes[value] = self.program.values[value].shape, self._resized.values[other].shape
        same_rank = len(shape) == len(self._other_shapes[value])
        self.free[value] = tuple(not same_rank or n != self._other_shapes[value][a] for a, n in enumerate(shape))

    def nodes(self, nodes: list[Node], others: list[Node], inputs: list[int]) -> list[Node]:
        """Where the two calls ran other nodes, and not as a loop does, those become one."""
        while len(nodes) != len(others) and (bodies := rolled([self.program, self._resized], [nodes, others])):
            nodes, others = bodies
        start = _alike(nodes, others)
        end = _alike(nodes[start:][::-1], others[start:][::-1])
        middle = nodes[start : len(nodes) - end]
        done = [each for pair in zip(nodes[:start], others, strict=False) for each in self._node(*pair, inputs)]
        if middle or len(others) != len(nodes):
            what = f"code whose steps depend on {self._cause}"
            done.append(_as_one(middle or others[start : start + 1], what, is_absent=not middle))
        rest = zip(nodes[len(nodes) - end :], others[len(others) - end :], strict=True)
        return done + [each for pair in rest for each in self._node(*pair, inputs)]

    def _node(self, node: Node, other: Node, inputs: list[int]) -> list[Node]:
        """The node, after those that compute the sizes which it had built in."""
        before: list[Node] = []
        if isinstance(node, Scope) and isinstance(other, Scope):
            node = replace(node, body=self.nodes(node.body, other.body, node.inputs))
        if node.kind == LOOP or not (isinstance(node, Scope) or node.kind == "assume"):
            seed = {"seed": node.kwargs["seed"]} if "seed" in node.kwargs else {}  # Keras 2 draws one for each call
            try:
                given, others = (node.args, node.kwargs), (other.args, {**other.kwargs, **seed})
                args, kwargs = self._restored(given, others, [*node.inputs, *inputs], before)
                node = replace(node, args=args, kwargs=kwargs)
            except _BuiltIn:
                before, node = [], _as_one([node], f"{node.kind} with {self._cause}")
        for pair in zip(node.outputs, other.outputs, strict=False):
            self.pair(*pair)
        if isinstance(node, StockCall) and isinstance(other, StockCall):
            if node.before_activation is not None:
                self.pair(node.before_activation, other.outputs[0])
            if node.activation and other.activation:
                body = self.nodes(node.activation.body, other.activation.body, node.activation.inputs)
                node = replace(node, activation=replace(node.activation, body=body))
        return [*before, node]

    def _restored(self, given: Any, other: Any, near: list[int], before: list[Node]) -> Any:
        """Arguments in which each constant that differs is a size of a value in `near`."""
        if isinstance(given, slice) and isinstance(other, slice):
            bounds, others = ((each.start, each.stop, each.step) for each in (given, other))
            return slice(*self._restored(bounds, others, near, before))
        if isinstance(given, dict) and isinstance(other, dict) and given.keys() == other.keys():
            return {key: self._restored(given[key], other[key], near, before) for key in given}
        if isinstance(given, list | tuple) and type(given) is type(other) and len(given) == len(other):
            return type(given)(self._restored(a, b, near, before) for a, b in zip(given, other, strict=True))
        if isinstance(given, Ref) and isinstance(other, Ref):
            a, b = self.program.constants.get(given.value), self._resized.constants.get(other.value)
            if a is None or b is None or np.array_equal(a, b, equal_nan=a.dtype.kind == "f"):
                return given
            return self._array(a, b, self.program.values[given.value], near, before)
        if given == other or (given != given and other != other):  # NaN differs from itself
            return given
        return self._number(given, other, near, before)

    def _number(self, given: Any, other: Any, near: list[int], before: list[Node]) -> Ref:
        """A constant that Python has made of one size: the size itself, a power of it, or a little more or less."""
        sizes = [
            ((Ref(value), axis), self.program.values[value].shape[axis], m)
            for value in near
            for axis, m in enumerate(self._other_shapes.get(value, ())[: len(self.program.values[value].shape)])
        ]
        for power in _POWERS if isinstance(given, float) and isinstance(other, float) else (1,):
            for source, n, m in sizes:
                if n and m and _is_near(given, n**power) and _is_near(other, m**power):
                    size = self._added(before, "axis_size", source, _INT)
                    return size if power == 1 else self._added(before, "power", (size, power), _FLOAT)
        for source, n, m in sizes if type(given) is type(other) is int else ():
            is_rows = source[1] == 0  # they are few, so any small number would be near them
            if not is_rows and given - n == other - m and abs(given - n) <= _MOST_OFFSET:
                return self._added(before, "add", (self._added(before, "axis_size", source, _INT), given - n), _INT)
        raise _BuiltIn

    def _array(self, a: Array, b: Array, like: Value, near: list[int], before: list[Node]) -> Any:
        """A constant that NumPy has made of sizes: a range, or a mask with one value in each triangle."""
        if all(np.array_equal(each, np.arange(each.size)) for each in (a, b)):
            return self._added(before, "arange", (self._restored(len(a), len(b), near, before),), like, free=(True,))
        for diagonal in (0, -1) if a.ndim == b.ndim > 1 and a.size and b.size else ():
            below, above = (max(a, b, key=np.size)[..., row, column].item(0) for row, column in ((-1, 0), (0, -1)))
            if all(np.array_equal(x, np.where(np.tril(np.ones(x.shape), diagonal), below, above)) for x in (a, b)):
                free = tuple(n != m for n, m in zip(a.shape, b.shape, strict=True))
                flags, shape = Value(a.shape, "bool"), self._restored(a.shape, b.shape, near, before)
                ones = self._added(before, "ones", (shape,), flags, free)
                lower = self._added(before, "tril", (ones, diagonal), flags, free)
                kind, args = ("cast", (like.dtype,)) if (below, above) == (1, 0) else ("where", (below, above))
                return self._added(before, kind, (lower, *args), like, free)
        return self._restored(a.tolist(), b.tolist(), near, before)

    def _added(self, before: list[Node], kind: str, args: Any, result: Value, free: tuple[bool, ...] = ()) -> Ref:
        value = new_value(self.program, result)
        self.free[value] = free
        before.append(Node(kind, args, {}, [value]))
        return Ref(value)


def _is_near(constant: Any, number: float) -> bool:
    """A float may have gone through float32."""
    return math.isclose(constant, number, rel_tol=1e-7) if isinstance(constant, float) else constant == number


def _alike(nodes: list[Node], others: list[Node]) -> int:
    """How many nodes at the start are the same in both lists."""
    keys = [[(node.kind, node.scope, node.span, len(node.outputs)) for node in each] for each in (nodes, others)]
    return common_length(*keys)


def _as_one(nodes: list[Node], what: str, *, is_absent: bool = False) -> Node:
    """One unwritable node in place of these. With `is_absent`, they ran only at the other size."""
    inner = [] if is_absent else list(descend(nodes))
    made = dict.fromkeys([] if is_absent else made_by(nodes))
    read = (ref for node in inner for ref in leaves((node.args, node.kwargs), Ref))
    used = dict.fromkeys(ref for ref in read if ref.value not in made)
    weights = [position for node in inner for position in getattr(node, "weights", {}).values()]
    span = next((node.span for node in nodes if node.span), None)
    return Node(UNWRITABLE, tuple(used), {"what": what, "weights": weights}, list(made), nodes[0].scope, span)
