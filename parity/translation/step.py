"""One step of a recorded pass as a PyTorch function, whose operands and results are laid out as Keras's are.

The program may come from a file, so no string in it that could spell a call reaches a translator.
"""

import ast
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parity.program.calls import Composite, Program, Scope, StockCall
from parity.program.nodes import Node, Ref, substitute
from parity.recording.blueprint import Blueprint, Calls, Names
from parity.recording.data import Weight, is_text
from parity.translation.code import Unwritable, commas
from parity.translation.lines import Line, Stored, Var, needed
from parity.translation.lowering import Lowering
from parity.translation.programs import new_value
from parity.translation.raw_weights import RawWeights
from parity.translation.simplifying import simplified
from parity.translation.writer import Writer

_HARMLESS = re.compile(r"[\w ,.>-]*", re.ASCII)  # names, and the equations of einsum


@dataclass(frozen=True)
class Function:
    code: list[ast.stmt]  # it makes the members, and defines `step`
    reads: list[int]  # the values of the program that `step` takes; any weights come last
    stored: dict[str, dict[str, Stored]]  # by member, and by key in its state dict
    data: dict[str, Any]  # what the code expects to find, by name


class Steps:
    """The steps of one program. `is_training` is the mode that the model was called in."""

    def __init__(self, program: Program, weights: Sequence[Weight], *, is_training: bool, is_keras_2: bool) -> None:
        constants = {value: array for value, array in program.constants.items() if not is_text(array)}
        self._program = replace(program, nodes=[], values=list(program.values), weights={}, constants=constants)
        self._weights, self._weight_values, self._is_keras_2 = weights, program.weights, is_keras_2
        self._nodes = list(self._leaves(program.nodes, is_training))
        self._makers: dict[int, int] = {}  # by value, the first node that gives it
        for position, node in enumerate(self._nodes):
            for value in node.outputs:
                if value not in node.inputs:
                    self._makers.setdefault(value, position)

    def function(self, results: Sequence[int], known: Container[int], precision: str) -> Function:
        """The code that computes these values from the nearest `known` ones. Raises `Unwritable`."""
        nodes, reads = self._behind(results, known)
        program = replace(self._program, nodes=nodes, inputs=reads)
        blueprint = Blueprint(Calls(program), None, Names(), self._is_keras_2, [], {}, {})
        w = Writer(precision, is_keras_2=self._is_keras_2)
        raw_weights = RawWeights(self._weights, _unknown, blueprint)
        lowering = Lowering(program, {}, blueprint, raw_weights, w, moves_channels=False)
        lowering.nodes(nodes)
        outputs = [w.plain(lowering.resolved(Ref(value))) for value in results]
        lines = needed(w.lines, outputs)
        if any(line.kind != "value" for line in lines):
            raise Unwritable
        used = {x.original for x in outputs}.union(*(line.uses for line in lines))
        operands = {value: x for value, x in zip(reads, w.inputs, strict=True) if x in used}
        members = dict.fromkeys(member for line in lines for member in line.members)
        text = [
            *(f"{member} = {member.constructor.source()}" for member in members),
            f"def step({commas(operands.values())}):",
            *(f"    {_statement(line)}" for line in lines),
            f"    return {[x.original for x in outputs]}",
        ]
        stored = {repr(member): member.stored for member in members}
        data = {name.upper(): content for name, content in w.data.items()}
        return Function(ast.parse("\n".join(text)).body, list(operands), stored, data)

    def _behind(self, results: Sequence[int], known: Container[int]) -> tuple[list[Node], list[int]]:
        """The nodes that lead to these values, and the values that those start from."""
        positions: set[int] = set()
        reads: set[int] = set()
        waiting = list(results)
        while waiting:
            value = waiting.pop()
            if value in known or value in self._weight_values:
                reads.add(value)
            elif value in self._makers and self._makers[value] not in positions:
                positions.add(self._makers[value])
                waiting += self._nodes[self._makers[value]].inputs
        # An earlier layer may be here for its mask alone. Its result must not take the place of the known one.
        nodes = (self._nodes[position] for position in sorted(positions))
        renumbered = [replace(n, outputs=[self._like(v) if v in known else v for v in n.outputs]) for n in nodes]
        return renumbered, sorted(reads, key=lambda value: (value in self._weight_values, value))

    def _leaves(self, nodes: Sequence[Node], is_training: bool) -> Iterator[Node]:
        """The layers and the operations, each told what Keras tells it without an argument."""
        for node in nodes:
            told = node.kwargs.get("training")
            mode = told if isinstance(told, bool) else is_training
            if isinstance(node, Scope):
                yield from self._leaves(node.body, mode)
            elif isinstance(node, StockCall) and node.keep is not None:
                yield from self._dropout(node, node.keep)
            elif isinstance(node, StockCall):
                for part in simplified(replace(self._program, nodes=[node])).nodes:
                    yield from [_told(part, mode)] if isinstance(part, StockCall) else self._leaves([part], mode)
            else:
                if not (isinstance(node, Composite) and any(inner.kind == "draw" for inner in node.body)):
                    yield Node(node.kind, _harmless(node.args), _harmless(node.kwargs), node.outputs)
                yield from self._leaves(getattr(node, "body", []), mode)  # a step may end inside a composite

    def _dropout(self, node: StockCall, keep: int) -> Iterator[Node]:
        """With Keras's mask, where the layer's own translation would draw another."""
        kept = self._like(node.outputs[0])
        yield Node("multiply", (node.args[0], Ref(keep)), {}, [kept])
        yield Node("divide", (Ref(kept), 1 - float(node.config["rate"])), {}, node.outputs[:1])

    def _like(self, value: int) -> int:
        """A new value with the shape and the type of this one."""
        return new_value(self._program, self._program.values[value])


def _told(layer: StockCall, is_training: bool) -> StockCall:
    mask = next(iter(layer.kwargs.get("masks", ())), None)
    kwargs = {"mask": mask, **_harmless(layer.kwargs), "training": (is_training, is_training)}
    return replace(layer, args=_harmless(layer.args), kwargs=kwargs, config=_harmless(layer.config))


def _harmless(structure: Any) -> Any:
    return substitute(structure, str, lambda text: text if _HARMLESS.fullmatch(text) else "")


def _unknown(position: int) -> Any:
    """Stands for the values of the weights, which a step takes as operands and never writes into its code."""
    raise Unwritable


def _statement(line: Line) -> str:
    targets: list[Var] | Var = line.targets if line.unpacks else line.targets[0]
    return f"{targets} = {line.code.source()}"
