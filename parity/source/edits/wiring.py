"""Which operation takes which value, as the source code has it."""

from collections.abc import Iterator
from typing import Any

from parity.program.graph import Graph, Op
from parity.program.nodes import Ref

Path = tuple[Any, ...]  # an argument's position or name, and then the positions within it


def arguments(op: Op) -> dict[Any, Any]:
    return {**dict(enumerate(op.args)), **op.kwargs}


def paths(op: Op) -> Iterator[tuple[Path, int]]:
    """Each operand that is an argument or an item of one."""
    for key, given in arguments(op).items():
        listed = enumerate(given) if isinstance(given, list | tuple) else ()
        found = [((key,), given), *(((key, position), item) for position, item in listed)]
        yield from ((path, item.value) for path, item in found if isinstance(item, Ref))


class Wiring:
    """A graph without its taps, which no source code has."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._consumers = graph, graph.consumers()

    def plain(self, value: int) -> int:
        """The value before any taps that hand it on."""
        while (op := self.graph.producer(value)) and op.kind == "tap":
            value = op.inputs[0]
        return value

    def users(self, value: int) -> list[int]:
        """The operations that take a value. A tap stands for an output of the model."""
        found = []
        for index in self._consumers.get(value, ()):
            op = self.graph.ops[index]
            found += (self.users(op.outputs[0]) if op.kind == "tap" else []) or [index]
        return list(dict.fromkeys(found))

    def uses(self, value: int) -> Iterator[tuple[int, Path]]:
        """Each operation that takes a value, with the way to it among that operation's arguments."""
        for user in self.users(value):
            taken = paths(self.graph.ops[user])
            yield from ((user, path) for path, operand in taken if self.plain(operand) == self.plain(value))

    def data(self, op: Op) -> list[int]:
        """The operands that depend on the model's inputs."""
        return [self.plain(value) for value in op.inputs if self.graph.values[value].varies]
