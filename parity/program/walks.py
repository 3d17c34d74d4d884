"""Follow the data flow of a program, or of any list of things that have inputs and outputs.

>>> from parity.program.nodes import Node, Ref
>>> flow = Flow([Node("exp", (Ref(0),), {}, [1]), Node("sin", (Ref(0),), {}, [2]), Node("neg", (Ref(1),), {}, [3])])
>>> flow.upstream([3]), flow.users[0]
([0, 2], [0, 1])
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Protocol


class Connected(Protocol):
    inputs: list[int]
    outputs: list[int]


def walk(
    nodes: Sequence[Connected], producer: Callable[[int], int | None], targets: Iterable[int], cuts: Container[int] = ()
) -> tuple[list[int], list[int]]:
    """Return the nodes that compute `targets`, and the values that they start from.

    The walk goes depth first in argument order, and stops at any of `cuts` that is not a target itself.
    """
    order: list[int] = []
    starts: dict[int, None] = {}
    seen: set[int] = set()
    stack = [(value, True, False) for value in reversed(list(targets))]
    while stack:
        value, is_target, is_finished = stack.pop()
        index = producer(value)
        if index is None or (value in cuts and not is_target):
            starts[value] = None
        elif is_finished:
            order.append(index)
        elif index not in seen:
            seen.add(index)
            stack.append((value, is_target, True))
            stack.extend((source, False, False) for source in reversed(nodes[index].inputs))
    return order, list(starts)


class Flow:
    """For each value, the position of the node that computes it and of the nodes that use it."""

    def __init__(self, nodes: Sequence[Connected]) -> None:
        self._nodes = nodes
        self.producer: dict[int, int] = {}
        self.users: dict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            for value in node.inputs:
                self.users[value].append(index)
            for value in node.outputs:
                if value not in node.inputs:  # a layer may return its input, as dropout does in inference
                    self.producer.setdefault(value, index)

    def upstream(self, values: Iterable[int], cuts: Container[int] = ()) -> list[int]:
        """The nodes that compute `values` from `cuts`, depth first in argument order."""
        return walk(self._nodes, self.producer.get, (value for value in values if value not in cuts), cuts)[0]
