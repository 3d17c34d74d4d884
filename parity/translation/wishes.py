"""Look ahead from each tensor, to choose a layout that the layers after it can take as it is."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from parity.program.calls import Program, Scope, StockCall
from parity.program.nodes import Node, Ref, leaves
from parity.program.settings import step_settings
from parity.translation.lines import is_channels_first
from parity.translation.registry import translator_of

_OVER_TIME = ("TimeDistributed", "RNN")
# These treat each feature alike or have a weight for each, so the features can reach them in any order.
_PER_FEATURE = ("BatchNormalization", "LayerNormalization", "Dropout", "ReLU", "LeakyReLU", "ELU", "Activation")


class Wishes:
    """What the users of each value would like. A translator gets its share of this as `Writer.result`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.channels: dict[int, int] = {}  # by value, where its users want the channel axis
        self.any_order: set[int] = set()  # values whose features end in dense layers, which can take them in any order
        self.images: dict[int, tuple[int, ...]] = {}  # results of dense layers that become images, with their shapes
        self.input_shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)  # by layer, over all its calls
        self.fixed: set[str] = set()  # layers that serve several purposes, so their weights stay in Keras's order
        self._users: dict[int, list[Node]] = defaultdict(list)
        nodes = list(self._leaves(program.nodes, "", Counter({"": 1})))
        for node in nodes:
            for value in node.inputs:
                self._users[value].append(node)
        for node in reversed(nodes):
            self._look_back(node)
        for node in (node for node in nodes if node.kind == "Dense" and node.scope not in self.fixed):
            self._follow(node.outputs[0])

    def _leaves(self, nodes: list[Node], parent: str, calls: Counter[str]) -> Iterator[Node]:
        """The layers and operations in order. `calls` counts the calls of each scope so far."""
        for node in nodes:
            if isinstance(node, Scope):
                calls[node.scope] += 1
                if node.stock in _OVER_TIME:
                    node.body[0].inputs = node.inputs[:1]  # the step is a part of the sequence
                yield from self._leaves(node.body, node.scope or parent, calls)
                continue
            if isinstance(node, StockCall) and node.inputs:
                calls[node.scope] += 1
                self.input_shapes[node.scope].add(self._program.values[node.inputs[0]].shape[1:])
                is_read = not set(self._program.weights.values()).isdisjoint(node.weights.values())
                if is_read or calls[node.scope] > calls[parent]:
                    self.fixed.add(node.scope)
            yield node

    def _look_back(self, node: Node) -> None:
        """Pass what the users of a node's result wish on to its operands."""
        operands = [ref.value for ref in leaves(node.args, Ref)] or node.inputs
        if not (operands and node.outputs):
            return
        result, rank = node.outputs[0], self._rank
        if node.kind == "step" and result in self.channels:
            self.channels[operands[0]] = self.channels[result] + 1
        wants = _wants(node, rank(operands[0]))
        if wants == "same" and result in self.channels:
            for value in (value for value in operands if rank(value) == rank(result)):
                self.channels.setdefault(value, self.channels[result])
        elif isinstance(wants, int):
            self.channels[operands[0]] = wants
        self.any_order.update(v for v in operands if rank(v) == 2 and all(map(self._absorbs, self._users[v])))

    def _absorbs(self, node: Node) -> bool:
        """Whether a node can take its features in any order."""
        if node.kind == "Dense":
            return node.scope not in self.fixed
        return (self._is_per_feature(node) or node.kind == "Concatenate") and node.outputs[0] in self.any_order

    def _follow(self, start: int) -> None:
        """Note the image that a dense layer's result is reshaped to, if nothing on the way cares about the order."""
        value = start
        while self._rank(value) == 2 and len(self._users[value]) == 1:
            (node,) = self._users[value]
            if node.kind == "Reshape" and self.channels.get(node.outputs[0]) == 1:
                self.images[start] = self._program.values[node.outputs[0]].shape[1:]
            if not self._is_per_feature(node):
                return
            value = node.outputs[0]

    def _is_per_feature(self, node: Node) -> bool:
        is_elementwise = isinstance(node, StockCall) and node.config.get("activation") != "glu"
        return is_elementwise and node.kind in _PER_FEATURE and node.scope not in self.fixed

    def _rank(self, value: int) -> int:
        return len(self._program.values[value].shape)


def _wants(node: Node, rank: int) -> int | str | None:
    """The position that a node wants its operand's channels at, or "same" for that of its result."""
    translator = translator_of(node)
    settings = step_settings(node, [])[1] if isinstance(node, StockCall) else node.kwargs
    if translator is None or translator.channels in (None, "same"):
        return translator.channels if translator else None
    if is_channels_first(settings.get("data_format")) or settings.get("axis", -1) not in (-1, rank - 1, [rank - 1]):
        return None
    return "same" if rank < translator.least_rank else translator.channels
