"""One call of a PyTorch model, as a graph of operations that can be run again in parts."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parity.torch_side.judging import switched_off

# Operations that only move values about.
MOVES = frozenset(
    """
    T mT t transpose swapaxes swapdims permute movedim moveaxis view view_as reshape reshape_as flatten unflatten
    squeeze unsqueeze contiguous clone to type type_as float double half bfloat16 cpu cuda detach data port
    getitem chunk split split_with_sizes tensor_split unbind narrow select index_select
    """.split()
)


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands for a tensor among an operation's arguments."""

    value: int


@dataclass(frozen=True, slots=True)
class Place:
    """Where an operation was called."""

    module: str = ""
    file: str | None = None
    line: int | None = None


@dataclass(slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: str
    op: int | None = None
    tensor: str | None = None  # the name of a parameter or buffer
    constant: Any = None  # any other tensor from outside the call
    varies: bool = False  # it depends on the inputs

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        return "float" in self.dtype


@dataclass(slots=True)
class Op:
    name: str
    call: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # for stock operations, every argument by name
    outputs: list[int]
    place: Place
    tracks_gradient: bool = True
    mutates: tuple[int, ...] = ()
    inputs: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.inputs = list(dict.fromkeys(ref.value for ref in leaves((self.args, self.kwargs), Ref)))

    def operand(self, name: str) -> int | None:
        found = self.kwargs.get(name)
        return found.value if isinstance(found, Ref) else None

    def with_arguments(self, **changes: Any) -> "Op":
        return replace(self, kwargs=self.kwargs | changes)


@dataclass
class Graph:
    values: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    output_names: list[str] | None = None  # when the model returns a dict
    loss: int | None = None
    tensors: dict[str, int] = field(default_factory=dict)
    buffers: dict[str, int] = field(default_factory=dict)  # their values when the call ends
    escapes: list[Op] = field(default_factory=list)  # where Python took a tensor's values
    idle_dropouts: list[Op] = field(default_factory=list)
    hooks: list[Place] = field(default_factory=list)  # where the call put a gradient hook on a value
    hides_draws: bool = False  # a fused operation has dropout, so the real call may draw in another order
    has_fragile_convolution: bool = False
    follows_data: bool = False  # Python read a tensor's values, so other data may take another path
    device: Any = "cpu"

    def add_value(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def add_op(self, op: Op) -> None:
        self.ops.append(op)
        varies = any(self.values[value].varies for value in op.inputs)
        for value in op.outputs:
            self.values[value].op, self.values[value].varies = len(self.ops) - 1, varies

    def copy(self) -> "Graph":
        """A graph that can be edited without changing this one."""
        return replace(self, values=list(self.values), ops=list(self.ops), tensors=dict(self.tensors))

    def safe_kernels(self) -> AbstractContextManager[None]:
        """On one thread, oneDNN corrupts the heap in the backward pass of a strided 1x1 convolution, channels last."""
        return switched_off(torch.backends.mkldnn, when=self.has_fragile_convolution)

    def producer(self, value: int) -> Op | None:
        index = self.values[value].op
        return None if index is None else self.ops[index]

    def between(self, targets: Iterable[int], cuts: Container[int] = ()) -> tuple[list[int], list[int]]:
        """The operations that make `targets` from `cuts`, depth first in argument order, and where they start."""
        ops: list[int] = []
        starts: dict[int, None] = {}
        seen: set[int] = set()
        stack = [(value, True, False) for value in reversed(list(targets))]
        while stack:
            value, is_target, finished = stack.pop()
            index = self.values[value].op
            if index is None or (value in cuts and not is_target):
                starts[value] = None
            elif finished:
                ops.append(index)
            elif index not in seen:
                seen.add(index)
                stack.append((value, is_target, True))
                stack.extend((source, False, False) for source in reversed(self.ops[index].inputs))
        return ops, list(starts)

    def consumers(self) -> dict[int, list[int]]:
        """For each value, the operations that use it on the way to an output."""
        found = defaultdict(list)
        for index in self.between(self.ends)[0]:
            for value in self.ops[index].inputs:
                found[value].append(index)
        return found

    @property
    def ends(self) -> list[int]:
        return self.outputs if self.loss is None else [*self.outputs, self.loss]

    def path(self) -> list[tuple[str, list[int]]]:
        """Equal for two calls that took the same branches."""
        return [(op.name, op.inputs) for op in self.ops]


def leaves(structure: Any, kind: type) -> Iterator[Any]:
    if isinstance(structure, kind):
        yield structure
    elif isinstance(structure, list | tuple | dict):
        for item in structure.values() if isinstance(structure, dict) else structure:
            yield from leaves(item, kind)


def substitute(structure: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, with each `kind` changed."""
    if isinstance(structure, kind):
        return change(structure)
    if type(structure) in (list, tuple):
        return type(structure)([substitute(item, kind, change) for item in structure])
    if type(structure) is dict:
        return {key: substitute(item, kind, change) for key, item in structure.items()}
    return structure
