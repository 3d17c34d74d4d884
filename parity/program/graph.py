"""One traced call of a PyTorch model, as a graph whose operations can be run again in parts.

Beside PyTorch's operations a graph has two kinds of its own. A "tap" hands its input on unchanged: it gives
a weighted operation, or an output, a value of its own that a recorded one can replace. A "code" operation is
a Python expression that a fix has put there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from parity.program.nodes import Node, Ref, Span, Value
from parity.program.walks import walk


@dataclass
class TracedValue(Value):
    op: int | None = None  # the position of the operation that computes it
    tensor: str | None = None  # the name of a parameter or buffer
    constant: Any = None  # the tensor itself, if it is neither an input, a parameter nor a buffer
    varies: bool = False  # whether it depends on the inputs


class OpenCall(NamedTuple):
    """An expression of the user's that was being evaluated."""

    span: Span
    module: str | None  # the one that it called, if any
    owner: str  # the module that it is part of


@dataclass
class Op(Node):
    """A node of the graph. A stock layer's operation has every argument in `kwargs`, by name."""

    call: Callable[..., Any] | None = None  # None for a tap and for code
    in_module: bool = False  # a stock module called it, so its settings are that module's arguments
    tracks_gradient: bool = True
    mutates: tuple[int, ...] = ()
    calls: tuple[OpenCall, ...] = ()  # those that it ran in, from `span` outwards

    def with_arguments(self, **changes: Any) -> Op:
        return replace(self, kwargs={**self.kwargs, **changes})

    def beside(
        self, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[int], call: Any = None
    ) -> Op:
        """Another operation, written at the same place as this one."""
        return replace(self, kind=kind, args=args, kwargs=kwargs, outputs=outputs, call=call, mutates=())

    def as_tap(self, value: int) -> Op:
        """An operation that hands `value` on in place of this one's result."""
        return self.beside("tap", (Ref(value),), {}, self.outputs[:1])


class Branch(NamedTuple):
    """Python has asked whether a tensor is true, as an `if` or an `assert` does."""

    op: Op
    answer: bool


@dataclass
class Graph:
    values: list[TracedValue] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    output_names: list[str] = field(default_factory=list)  # when the model returns a dict
    loose_ends: tuple[int, ...] = ()  # results that lead to no output, and are compared all the same
    loss: int | None = None  # only a call in training mode has one
    tensors: dict[str, int] = field(default_factory=dict)  # the value of each parameter and buffer
    buffers: dict[str, int] = field(default_factory=dict)  # their values when the call ends
    written: dict[str, int] = field(default_factory=dict)  # the same for the parameters that the call writes to
    escapes: list[Op] = field(default_factory=list)  # where a tensor left PyTorch, as a NumPy array or a list
    idle_dropouts: list[Op] = field(default_factory=list)  # dropouts that did nothing: not training, or p=0
    placeholders: dict[int, str] = field(default_factory=dict)  # the `nn.Identity` that a value went through
    hooks: list[Op] = field(default_factory=list)  # where the call put a gradient hook on a value
    branches: list[Branch] = field(default_factory=list)
    hides_draws: bool = False  # a fused operation has dropout, so the real call may draw in another order
    has_fragile_convolution: bool = False  # see `torch_side.judging.safe_kernels`
    follows_data: bool = False  # Python read a tensor's values, so other data may take another path
    device: Any = "cpu"

    @property
    def is_training(self) -> bool:
        return self.loss is not None

    def add_value(self, value: TracedValue) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def add_op(self, op: Op) -> None:
        self.ops.append(op)
        varies = any(self.values[value].varies for value in op.inputs)
        for value in op.outputs:
            made = self.values[value]
            self.values[value] = TracedValue(made.shape, made.dtype, op=len(self.ops) - 1, varies=varies)

    def copy(self) -> Graph:
        """A graph that can be edited without changing this one."""
        return replace(self, values=list(self.values), ops=list(self.ops), tensors=dict(self.tensors))

    def producer(self, value: int) -> Op | None:
        index = self.values[value].op
        return None if index is None else self.ops[index]

    def final_value(self, name: str) -> int | None:
        """The value of a buffer, or of a parameter that the call writes to, when the call ends."""
        return self.written.get(name, self.buffers.get(name))

    def between(self, targets: Iterable[int], cuts: Container[int] = ()) -> tuple[list[int], list[int]]:
        """The operations that compute `targets` from `cuts`, and the values that they start from."""
        values = self.values
        return walk(self.ops, lambda value: values[value].op, targets, cuts)

    def live_ops(self) -> dict[int, Op]:
        """The operations that lead to an output, by position, depth first in argument order."""
        return {index: self.ops[index] for index in self.between([*self.outputs, *self.loose_ends])[0]}

    def consumers(self) -> dict[int, list[int]]:
        """For each value, the operations that use it on the way to an output or to the loss."""
        found = defaultdict(list)
        for index in self.between([*self.outputs, *self.loose_ends, *([] if self.loss is None else [self.loss])])[0]:
            for value in self.ops[index].inputs:
                found[value].append(index)
        return found

    def path(self) -> list[tuple[str, list[int]]]:
        """Something that is equal for two calls only if they took the same branches."""
        return [(op.kind, op.inputs) for op in self.ops]

    def shapes(self) -> list[tuple[int, ...]]:
        """After an operation such as `nonzero`, these follow the data too."""
        return [value.shape for value in self.values]
