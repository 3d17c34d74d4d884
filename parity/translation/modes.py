"""Merge a call in inference and a call in training into one program.

Nodes that ran in one mode only go into a scope of the kind `ONLY`. Where a later node then reads other values in the
two modes, an `either` node chooses between them. Each layer's keyword "training" becomes a pair: what it was told in
inference, and what in training.
"""

from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from parity.program.calls import Call, Scope
from parity.program.nodes import Node, Ref, leaves, substitute
from parity.translation.loops import LOOP
from parity.translation.programs import made_by, new_value
from parity.translation.sizes import Sized

ONLY = "only in one mode"


def merged(inference: Sized, training: Sized) -> Sized:
    merger = _Merger(inference, training)
    merger.result.program.nodes = merger.nodes(inference.program.nodes, training.program.nodes)
    return merger.result


class _Merger:
    """The result keeps the numbers of the values in inference, and adds those that only training has."""

    def __init__(self, inference: Sized, training: Sized) -> None:
        first, self._training = inference.program, training
        program = replace(first, values=[*first.values], weights={**first.weights}, constants={**first.constants})
        self.result = Sized(program, dict(inference.free))
        self._numbers = dict(zip(training.program.inputs, first.inputs, strict=True))  # by value in training
        held = {position: value for value, position in first.weights.items()}
        self._numbers.update(
            {v: held[position] for v, position in training.program.weights.items() if position in held}
        )
        self._eithers: dict[tuple[int, int], int] = {}
        self._in_one_mode: set[int] = set()
        self._chosen: dict[int, int] = {}  # for such a value, the first `either` that gives it

    def nodes(self, inference: list[Node], training: list[Node]) -> list[Node]:
        done: list[Node] = []
        keys = [[_key(node) for node in nodes] for nodes in (inference, training)]
        changes: list[Any] = [("equal", 0, len(inference), 0, len(training))]
        if keys[0] != keys[1]:  # the search is slow for a long model
            changes = SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes()
        for change, a, b, c, d in changes:
            if change == "equal":
                for pair in zip(inference[a:b], training[c:d], strict=True):
                    done.append(self._both(*pair, done))
                continue
            for is_training, nodes in ((True, training[c:d]), (False, inference[a:b])):
                if body := [self._alone(node, is_training) for node in nodes]:
                    done.append(Scope(ONLY, (), {}, [], config={"training": is_training}, body=body))
                    self._in_one_mode.update(made_by(body))
        return done

    def _both(self, inference: Node, training: Node, before: list[Node]) -> Node:
        """One node for a pair that ran in both modes. Any `either` that it needs is added to `before`."""
        args, kwargs = self._arguments(_arguments(inference), _arguments(training), before)
        if not isinstance(inference, Scope):
            for value, other in zip(inference.outputs, training.outputs, strict=True):
                self._numbers.setdefault(other, value)
        if not isinstance(inference, Call):
            return replace(inference, args=args, kwargs=kwargs)
        kwargs["training"] = tuple(bool(node.kwargs.get("training")) for node in (inference, training))
        if not (isinstance(inference, Scope) and isinstance(training, Scope)):
            return replace(inference, args=args, kwargs=kwargs)
        body = self.nodes(inference.body, training.body)
        if inference.stock in ("RNN", "TimeDistributed", LOOP):  # their results come from no node inside them
            self._numbers.update(
                (b, a) for a, b in zip(inference.outputs, training.outputs, strict=True) if b not in self._numbers
            )
        result = self._arguments(inference.result, training.result, body)
        return replace(inference, args=args, kwargs=kwargs, body=body, result=result)

    def _arguments(self, inference: Any, training: Any, before: list[Node]) -> Any:
        others = list(leaves(training, Ref))
        if len(others) != len(list(leaves(inference, Ref))):  # only a scope's can differ, and nothing reads those
            return inference
        return substitute(
            inference, Ref, lambda ref: Ref(self._either(ref.value, self._number(others.pop(0).value), before))
        )

    def _either(self, inference: int, training: int, before: list[Node]) -> int:
        """The value that is one of these two, by the mode."""
        program = self.result.program
        a, b = (program.constants.get(value) for value in (inference, training))
        if inference == training or (a is not None and b is not None and np.array_equal(a, b)):
            return inference
        if (inference, training) not in self._eithers:
            chosen = self._eithers[inference, training] = new_value(program, program.values[inference])
            self.result.free[chosen] = self.result.free.get(inference, ())
            operands = tuple(Ref(self._chosen.get(value, value)) for value in (training, inference))
            before.append(Node("either", operands, {}, [chosen]))
            self._chosen.update({v: chosen for v in (inference, training) if v in self._in_one_mode} | self._chosen)
        return self._eithers[inference, training]

    def _alone(self, node: Node, is_training: bool) -> Node:
        """A node that ran in one mode only, with the numbers that its values have in the result."""

        def number(value: int) -> int:
            value = self._number(value) if is_training else value
            return self._chosen.get(value, value)

        def renumbered(structure: Any) -> Any:
            return substitute(structure, Ref, lambda ref: Ref(number(ref.value)))

        args, kwargs = renumbered(_arguments(node))
        changes = {"args": args, "kwargs": kwargs, "outputs": list(map(number, node.outputs))}
        if isinstance(node, Call):
            is_told = bool(node.kwargs.get("training"))
            kwargs["training"] = (False, is_told) if is_training else (is_told, True)
            changes |= {"result": renumbered(node.result), "masks": {}}
        if isinstance(node, Scope):
            changes["body"] = [self._alone(inner, is_training) for inner in node.body]
        return replace(node, **changes)

    def _number(self, value: int) -> int:
        """The number in the result of a value in training."""
        if value not in self._numbers:
            source, program = self._training.program, self.result.program
            number = self._numbers[value] = new_value(program, source.values[value])
            self.result.free[number] = self._training.free.get(value, ())
            if value in source.weights:
                program.weights[number] = source.weights[value]
            if value in source.constants:
                program.constants[number] = source.constants[value]
        return self._numbers[value]


def _arguments(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    is_layer = isinstance(node, Call)
    return node.args, {name: value for name, value in node.kwargs.items() if not (is_layer and name == "training")}


def _key(node: Node) -> tuple[Any, ...]:
    """What two nodes must have in common to be the same in both modes."""
    if isinstance(node, Scope):
        return node.kind, node.scope, node.span
    constants = repr(substitute(_arguments(node), Ref, lambda _: Ref(0)))
    return node.kind, node.scope, node.span, constants, len(node.outputs)
