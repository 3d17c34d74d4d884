"""Divide a program into the steps that the checker compares.

A step is one stock layer call, a fused activation, a random draw, or a stretch of raw nodes. A stretch ends where its
result enters or leaves a layer, and where a layer first brings one of its weights and data together. A pass stores
the values at the ends of steps, and no others.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from parity.program.calls import NUMBERS, Composite, Program, Scope, StockCall, Summary, descend
from parity.program.nodes import Node, Ref, leaves
from parity.program.settings import attention_settings, step_settings
from parity.program.vocabulary import LOOKUPS, SIZES


@dataclass(eq=False)
class Part:
    """What a step is made of. `layers/` adds what is known about its kind."""

    layer: str  # the layer's path: "outer/inner" when nested
    kind: str  # a stock Keras class, "Activation", "Noise", "Ops" (raw code) or "Custom" (raw code with a weight)
    inputs: list[int]  # positions among the tensors of the pass
    outputs: list[int]
    weights: dict[str, int] = field(default_factory=dict)  # by role: "kernel", "bias", ...
    settings: dict[str, Any] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list, repr=False)  # those that it covers, in order

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes, and those inside them, such as the code of an activation."""
        return descend(self.nodes)


def divide(program: Program, stored: Sequence[int] | None = None) -> tuple[list[Part], list[int]]:
    """Return a part for each step, and the values that their tensors are, by position.

    Give `stored` if the positions are settled already. Then a `KeyError` names a value that is needed and not there.
    """
    cutter = _Cutter(program)
    cutter.visit(program.nodes)
    for value in program.outputs:
        cutter.cut_at(value)
    order = list(cutter.ends if stored is None else stored)
    position = {value: place for place, value in enumerate(order)}
    for part in cutter.parts:  # so far they refer to the program's values
        part.inputs, part.outputs = ([position[value] for value in values] for values in (part.inputs, part.outputs))
        if "keep" in part.settings:
            part.settings["keep"] = position[part.settings["keep"]]
    return cutter.parts, order


@dataclass(eq=False)
class _Pending:
    """The raw nodes behind a value that belong to no step yet, and the step outputs and weights that they read."""

    ends: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    kinds: tuple[str, ...] = ()
    node: Node | None = None
    turn: int = 0  # when that node ran
    sources: Sequence[_Pending] = ()

    def nodes(self) -> list[Node]:
        found: dict[int, Node] = {}
        stack = [self]
        while stack:
            pending = stack.pop()
            if pending.node is not None and pending.turn not in found:
                found[pending.turn] = pending.node
                stack.extend(pending.sources)
        return [found[turn] for turn in sorted(found)]


class _Cutter:
    """Goes through the nodes in order. Raw nodes wait in a `_Pending` until `cut_at` makes them a step."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.parts: list[Part] = []
        self.ends: dict[int, int] = {}  # the values to store, each with its position in the order found
        self._pending = {value: _Pending(weights=(weight,)) for value, weight in program.weights.items()}
        self._shapes = {weight: program.values[value].shape for value, weight in program.weights.items()}
        self._model = self._current_scope = Scope(program.kind, (), {}, [], program.name)
        self._used: set[tuple[str, int]] = set()  # each layer with the weights that it has used
        self._turn = 0
        self._end(program.inputs)

    def visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if isinstance(node, Composite) or (isinstance(node, Scope) and node.inline):
                self.visit(node.body)
            elif isinstance(node, Scope) and node.kind == "Operation" and not node.custom:
                self.visit(node.body)
                for value in self._tensors(node.result):
                    self.cut_at(value, node.scope)
            elif isinstance(node, Scope):
                self._scope(node)
            elif isinstance(node, StockCall):
                self._stock(node)
            elif isinstance(node, Summary):
                inputs = self._tensors(node.args)
                self._add(node.scope, node.kind, inputs, node.outputs, node.weights, node.config, node)
            elif node.kind == "draw":
                settings = {"noise": node.kwargs["distribution"]}
                self._add(self._place([]), "Noise", [], node.outputs[:1], {}, settings, node)
            else:
                self._raw(node)

    def cut_at(self, value: int, layer: str | None = None) -> int:
        """Make a value the end of a step. If raw nodes computed it, they become that step."""
        if value not in self.ends:
            pending = self._pending.get(value, _Pending())
            if pending.ends or not self._use_weights(pending, [], "copy", value):
                settings = {"ops": list(pending.kinds), **attention_settings(self._current_scope)}
                # Attention projects query, key and value in that order, but multiplies them in another.
                inputs = sorted(pending.ends, key=self.ends.__getitem__) if "heads" in settings else list(pending.ends)
                self._add(layer or self._place(inputs), "Ops", inputs, [value], {}, settings, *pending.nodes())
        return value

    def _scope(self, scope: Scope) -> None:
        for value in self._tensors((scope.args, scope.kwargs)):
            self.cut_at(value)
        outer, self._current_scope = self._current_scope, scope
        self.visit(scope.body)
        for value in self._tensors(scope.result):
            self.cut_at(value)
        self._current_scope = outer

    def _stock(self, call: StockCall) -> None:
        inputs = [self.cut_at(value) for value in self._tensors((call.args, call.kwargs))]
        kind, settings = step_settings(call, inputs)
        settings.update(attention_settings(self._current_scope))
        self._end([] if call.keep is None else [call.keep])
        outputs = self._tensors(call.result)
        if call.before_activation is None:
            self._add(call.scope, kind, inputs, outputs, call.weights, settings, call)
        else:
            between = [call.before_activation]
            self._add(call.scope, kind, inputs, between, call.weights, settings, call)
            self._add(call.scope, "Activation", between, outputs, {}, {"activation": settings["activation"]}, call)

    def _raw(self, node: Node) -> None:
        self._turn += 1
        operands = [] if node.kind in SIZES else [ref.value for ref in leaves((node.args, node.kwargs), Ref)]
        sources = [_Pending((v,)) if v in self.ends else self._pending.get(v, _Pending()) for v in operands]
        ends = tuple(dict.fromkeys(end for source in sources for end in source.ends))
        weights = tuple(dict.fromkeys(weight for source in sources for weight in source.weights))
        kinds = tuple(dict.fromkeys([*(kind for source in sources for kind in source.kinds), node.kind]))
        pending = _Pending(ends, weights, kinds if ends or weights else (), node, self._turn, sources)
        if ends and weights and node.outputs:
            data = [value for value, source in zip(operands, sources) if source.ends]
            others = replace(pending, sources=[source for source in sources if not source.ends])
            self._use_weights(others, data, node.kind, node.outputs[0])
            pending.weights = ()
        self._pending.update((value, pending) for value in node.outputs)

    def _use_weights(self, pending: _Pending, data: list[int], kind: str, output: int) -> bool:
        """Make a step if the current layer uses any of these weights for the first time."""
        layer = self._current_scope.scope
        fresh = [weight for weight in pending.weights if (layer, weight) not in self._used]
        if fresh:
            self._used.update((layer, weight) for weight in fresh)
            inputs = [self.cut_at(value, layer) for value in data]
            settings: dict[str, Any] = {"op": kind, "class": self._current_scope.kind}
            if kind in LOOKUPS and self._shapes[fresh[0]]:
                settings["rows"] = self._shapes[fresh[0]][0]
            weights = {f"weight {weight}": weight for weight in fresh}
            self._add(layer, "Custom", inputs, [output], weights, settings, *pending.nodes())
        return bool(fresh)

    def _place(self, inputs: list[int]) -> str:
        """Raw code belongs to the layer around it. In the model's own `call`, it belongs to the layer before it."""
        if (self._current_scope.scope, self._current_scope.kind) != (self._model.scope, self._model.kind):
            return self._current_scope.scope
        before = (part.layer for part in reversed(self.parts) if set(part.outputs) & set(inputs))
        return next(before, self._model.scope)

    def _tensors(self, structure: Any) -> list[int]:
        """The values among a layer's arguments or results, other than weights and sizes."""
        values = (ref.value for ref in leaves(structure, Ref) if ref.value not in self._program.weights)
        return [value for value in values if self._program.values[value].dtype not in NUMBERS]

    def _add(
        self, layer: str, kind: str, inputs: list[int], outputs: list[int],
        weights: dict[str, int], settings: dict[str, Any], *nodes: Node,
    ) -> None:  # fmt: skip
        self.parts.append(Part(layer, kind, inputs, outputs, dict(weights), dict(settings), list(nodes)))
        self._end(outputs)

    def _end(self, values: Iterable[int]) -> None:
        for value in values:
            self.ends.setdefault(value, len(self.ends))
