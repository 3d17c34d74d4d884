"""Find a Python loop over a free axis, and roll its turns up into one.

Such a loop shows as a stretch of nodes that one call repeats more often than another. It becomes a scope of the kind
`LOOP`, which takes the number of turns and the first states. It gives the last states, and then whatever is collected
from all turns, stacked along the second axis.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.program.calls import Program, Scope, descend
from parity.program.nodes import Node, Ref, Value, leaves
from parity.translation.programs import common_length, made_by, new_value

LOOP = "Loop"


class _Irregular(Exception):
    """The turns differ by more than a counter and the states that they hand on."""


def rolled(programs: list[Program], bodies: list[list[Node]]) -> list[list[Node]] | None:
    """The same body in two calls, with the first loop that differs rolled up. The programs gain values."""
    keys = [[(node.kind, node.scope, node.span) for node in body] for body in bodies]
    end, longer = common_length(*keys), max(keys, key=len)
    # Where the shorter call leaves the loop, the longer one repeats its last turn.
    period = next((p for p in range(1, end // 2 + 1) if longer[end - p : end] == longer[end : end + p]), None)
    if period is None:
        return None
    start, turn = end, longer[end : end + period]
    while start >= period and longer[start - period : start] == turn:
        start -= period
    counts = [next(n for n in range(len(own)) if own[start + n * period :][:period] != turn) for own in keys]
    try:
        return [_Loop(*each, start, period).body() for each in zip(programs, bodies, counts, strict=True)]
    except _Irregular:
        return None


class _Loop:
    """The second turn stands for all. The values that the first gave it become its states.

    A value's *place* is its position among those that its turn makes, and so is the same in every turn.
    """

    def __init__(self, program: Program, nodes: list[Node], count: int, start: int, period: int) -> None:
        if count < 2:
            raise _Irregular
        self._program, self._before, self._after = program, nodes[:start], nodes[start + count * period :]
        self._turns = [nodes[start + n * period :][:period] for n in range(count)]
        self._made = [made_by(turn) for turn in self._turns]  # by turn and place
        self._pieces = {  # of tensors that were taken apart before the loop
            value: (node, position)
            for node in self._before
            if node.kind == "unstack"
            for position, value in enumerate(node.outputs)
        }
        self._counter = new_value(self._program, Value((), "python_int"))
        self._states: dict[int, Ref] = {}  # by place, what the first turn has instead
        self._collected: dict[int, int] = {}  # by place, the value that has it from all turns
        self._prelude: list[Node] = []

    def body(self) -> list[Node]:
        first, (scope, span) = self._made[0], (self._turns[0][0].scope, self._turns[0][0].span)
        turn = [self._node(*nodes) for nodes in zip(*self._turns, strict=True)]
        after = [each for node in self._after for each in self._later(node)]
        states, path = [first[place] for place in self._states], f"{scope}/loop {len(self._before)}"
        results = [Ref(self._made[1][place]) for place in (*self._states, *self._collected)]
        given = tuple(map(Ref, [self._counter, *states]))
        step = Scope(
            "Step", given, {}, [], f"{path}/step", span, result=results, body=self._prelude + turn, custom=True
        )
        outputs = [*(self._made[-1][place] for place in self._states), *self._collected.values()]
        loop = Scope(
            LOOP, (len(self._turns),), {"states": list(self._states.values())}, outputs, path, span,
            result=list(map(Ref, outputs)), body=[Node("step", (), {}, [self._counter, *states]), step], stock=LOOP,
        )  # fmt: skip
        # Nothing outside may read a value of one turn, unless the loop gives it.
        inside = {id(node) for nodes in (*self._turns, self._after) for node in descend(nodes)}
        others = [*(node for node in self._program.all_nodes() if id(node) not in inside), *descend(after)]
        read = {value for node in others for value in node.inputs}
        if not read.isdisjoint({value for made in self._made for value in made} - {*outputs, *made_by(after)}):
            raise _Irregular
        return [*(n for n in self._before if n.kind != "unstack" or read.intersection(n.outputs)), loop, *after]

    def _node(self, *nodes: Node) -> Node:
        """One node for its copies in all turns."""
        node, items = nodes[1], [dict(each.items()) for each in nodes]
        if any(each.keys() != items[1].keys() for each in items):
            raise _Irregular
        for path in items[1]:
            node = node.with_item(path, self._item([each[path] for each in items]))
        if isinstance(node, Scope):
            bodies = [getattr(each, "body", []) for each in nodes]
            if len({tuple(inner.kind for inner in body) for body in bodies}) > 1:
                raise _Irregular
            node = replace(node, body=[self._node(*inner) for inner in zip(*bodies, strict=True)])
        return node

    def _item(self, items: list[Any]) -> Any:
        """One argument for what it is in each turn."""
        if not all(isinstance(item, Ref) for item in items):
            if all(item == items[0] for item in items):
                return items[0]
            return self._counting(items)
        values, constants = [item.value for item in items], self._program.constants
        if len(set(values)) == 1:
            return items[0]
        if set(values) <= constants.keys() and all(np.array_equal(constants[v], constants[values[0]]) for v in values):
            return items[0]
        if set(values) <= self._pieces.keys() and len({id(self._pieces[value][0]) for value in values}) == 1:
            whole, index = self._pieces[values[0]][0], self._counting([self._pieces[value][1] for value in values])
            axis = whole.kwargs.get("axis", 0) % self._rank(whole.inputs[0])
            key = (*[slice(None)] * axis, index)
            return self._added("get_item", (whole.args[0], key), self._program.values[values[0]])
        if self._place(values, self._made) is None:
            place = self._place(values[1:], self._made[:-1])
            if place is None or self._states.setdefault(place, items[0]) != items[0]:
                raise _Irregular
        return items[1]

    def _counting(self, numbers: list[Any]) -> Ref:
        """The counter, plus an offset, for numbers that rise by one in each turn."""
        if type(numbers[0]) is not int or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            raise _Irregular
        counter, number = Ref(self._counter), self._program.values[self._counter]
        return self._added("add", (counter, numbers[0]), number) if numbers[0] else counter

    def _later(self, node: Node) -> Iterator[Node]:
        """A node after the loop, which may read what all turns made, or what the last one did."""
        parts = [ref.value for ref in leaves(node.args[:1], Ref)]
        place = self._place(parts, self._made) if node.kind in ("stack", "concatenate") else None
        if place is None:
            for value in set(node.inputs).intersection(self._made[-1]):
                if (place := self._made[-1].index(value)) not in self._states:
                    yield Node("get_item", (self._stacked(place), (slice(None), -1)), {}, [value], node.scope)
            yield node
            return
        axis = (*node.args[1:], node.kwargs.get("axis", 0))[0] % self._rank(node.outputs[0])
        if node.kind == "stack":
            yield replace(node, kind="moveaxis", args=(self._stacked(place), 1, axis), kwargs={})
        elif axis == 1 and self._program.values[parts[0]].shape[1] == 1:
            yield replace(node, kind="squeeze", args=(self._stacked(place), 2), kwargs={})
        else:
            raise _Irregular

    def _stacked(self, place: int) -> Ref:
        """The value that holds what all turns made at this place."""
        piece = self._program.values[self._made[0][place]]
        if not piece.shape:
            raise _Irregular
        if place not in self._collected:
            shape = (piece.shape[0], len(self._turns), *piece.shape[1:])
            self._collected[place] = new_value(self._program, replace(piece, shape=shape))
        return Ref(self._collected[place])

    @staticmethod
    def _place(values: list[int], made: list[list[int]]) -> int | None:
        """The place at which each of these turns made its value."""
        columns = enumerate(zip(*made, strict=False))
        return next((place for place, column in columns if list(column) == values), None)

    def _rank(self, value: int) -> int:
        return len(self._program.values[value].shape)

    def _added(self, kind: str, args: tuple[Any, ...], result: Value) -> Ref:
        self._prelude.append(Node(kind, args, {}, [new_value(self._program, result)]))
        return Ref(self._prelude[-1].outputs[0])
