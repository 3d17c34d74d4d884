"""The parts of a program: values, the nodes that compute them, and where each node was written.

A program describes one call of a model. Values are referred to by their position in `Program.values`.
Both sides use these classes. This module imports neither framework.

>>> double = Node("multiply", (Ref(0), 2.0), {}, [1])
>>> double.inputs
[0]
>>> list(double.with_item((1,), 3.0).items())
[((0,), Ref(value=0)), ((1,), 3.0)]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Tuple, TypeVar, Union

# The way to one item among a node's arguments: its position or keyword, then positions in tuples and lists, and at
# last perhaps "start", "stop" or "step" in a slice. The position 0 of a method is the tensor that it is called on.
Path = Tuple[Union[int, str], ...]
AnyNode = TypeVar("AnyNode", bound="Node")

_SLICE = ("start", "stop", "step")


@dataclass(frozen=True)
class Ref:
    """Stands for a value among a node's arguments. Every other argument is a constant."""

    value: int


@dataclass(frozen=True)
class Span:
    """A piece of the user's source code. Columns are known only on Python 3.11 and later."""

    file: str
    line: int
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None


@dataclass
class Value:
    """A tensor in a program. It is an input, a weight, a constant, or the result of a node."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        return "float" in self.dtype


@dataclass
class Node:
    """One call of a stock layer or of a raw operation."""

    kind: str  # a layer's class, such as "Dense", or an operation, such as "matmul"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[int]
    scope: str = ""  # the path of the Keras layer, or the name of the PyTorch module, that it runs in
    span: Span | None = None

    def __post_init__(self) -> None:
        self.inputs: list[int] = list(dict.fromkeys(ref.value for ref in leaves((self.args, self.kwargs), Ref)))

    def operand(self, name: str) -> int | None:
        """The value that is passed under this keyword, or None if that is a constant or absent."""
        found = self.kwargs.get(name)
        return found.value if isinstance(found, Ref) else None

    def items(self) -> Iterator[tuple[Path, Any]]:
        """Each operand and each constant among the arguments, with the way to it."""
        yield from _items(self.args, ())
        yield from _items(self.kwargs, ())

    def with_item(self: AnyNode, path: Path, item: Any) -> AnyNode:
        if isinstance(path[0], str):
            return replace(self, kwargs=_with_item(self.kwargs, path, item))
        return replace(self, args=_with_item(self.args, path, item))


def _parts(structure: Any) -> dict[Any, Any] | None:
    if isinstance(structure, slice):
        return {name: getattr(structure, name) for name in _SLICE}
    if isinstance(structure, (list, tuple)):
        return dict(enumerate(structure))
    return structure if isinstance(structure, dict) else None


def _items(structure: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    parts = _parts(structure)
    if parts is None:
        yield path, structure
    for key, part in (parts or {}).items():
        yield from _items(part, (*path, key))


def _with_item(structure: Any, path: Path, item: Any) -> Any:
    if not path:
        return item
    parts = dict(_parts(structure) or {})
    parts[path[0]] = _with_item(parts.get(path[0]), path[1:], item)
    if isinstance(structure, slice):
        return slice(*parts.values())
    return parts if isinstance(structure, dict) else (list if isinstance(structure, list) else tuple)(parts.values())


def leaves(structure: Any, kind: Any) -> Iterator[Any]:
    """The items of one type, or of a tuple of types, among nested arguments."""
    if isinstance(structure, kind):
        yield structure
    elif isinstance(structure, (list, tuple, dict)):
        for item in structure.values() if isinstance(structure, dict) else structure:
            yield from leaves(item, kind)
    elif isinstance(structure, slice):
        yield from leaves((structure.start, structure.stop, structure.step), kind)


def substitute(structure: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, in which each item of this type has gone through `change`."""
    if isinstance(structure, kind):
        return change(structure)
    if type(structure) in (list, tuple):
        return type(structure)([substitute(item, kind, change) for item in structure])
    if type(structure) is dict:
        return {key: substitute(item, kind, change) for key, item in structure.items()}
    if isinstance(structure, slice):
        return slice(*substitute((structure.start, structure.stop, structure.step), kind, change))
    return structure
