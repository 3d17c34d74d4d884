"""The state of a pairing in progress: which PyTorch values are known so far, and what they stand for.

Operations run as soon as their data is known and their weights are bound. Each result that equals
a Keras tensor becomes an anchor, and Keras's value goes on in its place. Every change can be undone.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np

from parity.pairing.align import Aligner, Anchor, Arrangement, channels_first
from parity.pairing.binding import Binding, Scene
from parity.pairing.edits import Edit, skip_dropout
from parity.pairing.links import WeightMap
from parity.pairing.sites import Site, Sites
from parity.recording.data import Array, Pass, Step, Weight
from parity.torch_side.evaluate import CannotRun, Segment
from parity.torch_side.graph import MOVES, Op
from parity.torch_side.model import TorchModel

_MISSING = object()
CHANNELS_FIRST = (
    "conv",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "max_pool",
    "avg_pool",
    "adaptive_",
    "interpolate",
)


class Board:
    def __init__(
        self,
        sites: Sites,
        run: Pass,
        weights: list[Weight],
        keras: Callable[[int], Array],
        model: TorchModel,
        same: float,
    ) -> None:
        self.sites, self.graph, self.run = sites, sites.graph, run
        self._keras, self._model = lru_cache(maxsize=8)(keras), model
        self.aligner, self.map = Aligner(run, same), WeightMap()
        self.values: dict[int, Array] = {}
        self.anchors: dict[int, Anchor] = {}
        self.found: dict[int, int] = {}  # for each Keras tensor that has been met, a value that equals it
        self.computed: dict[int, tuple[int, Arrangement, Array]] = {}  # and PyTorch's own result there
        self.waiting: dict[Site, None] = {}  # their data is known
        self.claimed: dict[Site, None] = {}
        self.released: dict[int, None] = {}  # operations that run on their own weights
        self.borrowed: dict[str, Anchor] = {}
        self.edits: dict[Edit, None] = {}
        self._given: dict[int, None] = {}  # operands that are bound, though their tensor is not yet whole
        self._undo: list[Callable[[], Any]] = []
        self._matches: dict[tuple[int, int], tuple[Array, Anchor | None]] = {}
        self.scene = Scene(run, weights, model.tensors, sites, self.aligner, self.map, self.values, self.arrival)

    def close(self) -> None:
        """Break the cycles that would keep a whole pass in memory until the garbage collector next runs."""
        del self.scene, self._undo

    def mark(self) -> int:
        return len(self._undo)

    def rewind(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()

    def put(self, table: dict[Any, Any], key: Any, value: Any = None) -> None:
        before = table.get(key, _MISSING)
        self._undo.append(partial(table.pop, key) if before is _MISSING else partial(table.__setitem__, key, before))
        table[key] = value

    def start(self, inputs: dict[int, Anchor]) -> None:
        for value, anchor in inputs.items():
            self.pin(value, anchor)
        self._spread(
            [
                index
                for index in self.sites.order
                if index in self.sites.at or set(self.graph.ops[index].inputs) & set(inputs)
            ]
        )

    def pin(self, value: int, anchor: Anchor) -> None:
        self.put(self.anchors, value, anchor)
        self.put(self.values, value, anchor.arrangement.to_torch(self.run.tensors[anchor.tensor]))
        self.put(self.found, anchor.tensor, value)

    def edit(self, edit: Edit) -> None:
        index = edit.args[0]
        self._undo.append(partial(self.graph.ops.__setitem__, index, self.graph.ops[index]))
        self.put(self.edits, edit)
        edit(self.graph)

    def match(self, tensor: int, value: int | None) -> Anchor | None:
        """How a known value equals a Keras tensor, if it does."""
        if value is None or (array := self.values.get(value)) is None:
            return None
        if (anchor := self.anchors.get(value)) and anchor.tensor == tensor:
            return anchor
        if self._matches.get((tensor, value), (None,))[0] is not array:
            self._matches[tensor, value] = array, self.aligner.match(tensor, array)
        return self._matches[tensor, value][1]

    def arrival(self, tensor: int, value: int | None) -> Anchor | None:
        if value is None or value not in self.values:
            return None
        if anchor := self.match(tensor, value):
            return anchor
        reordered = tensor in self.aligner.orders and self._flattens_channels_first(value)
        return self.aligner.nearest(tensor, self.values[value], self._usual_axes(tensor, value), reordered=reordered)

    def _flattens_channels_first(self, value: int) -> bool:
        while (
            (op := self.graph.producer(value))
            and op.inputs
            and not op.name.startswith(("perm", "transp", "mT", "movedim"))
        ):
            if op.name.startswith(CHANNELS_FIRST) and len(self.graph.values[value].shape) > 2:
                return True
            value = op.inputs[0]
        return False

    def _usual_axes(self, tensor: int, value: int) -> tuple[int, ...]:
        """Channels come first beside a convolution. Elsewhere the batch and time axes stay as they last were."""
        shape = self.run.tensors[tensor].shape
        near = [self.graph.producer(value), *(self.graph.ops[index] for index in self.sites.users.get(value, ()))]
        if any(op is not None and op.name.startswith(CHANNELS_FIRST) for op in near):
            return channels_first(len(shape))
        last = next(reversed(self.anchors.values())).arrangement
        return (1, 0) if last.axes[:2] == (1, 0) and last.keras_shape[:2] == shape[:2] else (0,)

    def gap(self, tensor: int, value: int | None) -> float:
        anchor = self.arrival(tensor, value)
        return (
            math.inf
            if anchor is None or value is None
            else self.aligner.gap(tensor, anchor.arrangement, self.values[value])
        )

    def wrong_share(self, tensor: int, value: int | None) -> float:
        """The share of a Keras tensor's channels that a value does not have."""
        anchor, array = self.arrival(tensor, value), self.run.tensors[tensor]
        if anchor is None or value is None or array.dtype.kind != "f":
            return 1.0
        close = np.isclose(anchor.arrangement.to_keras(self.values[value]), array, self.aligner.same, 1e-6)
        return 1 - float(close.reshape(-1, array.shape[-1]).all(axis=0).mean())

    def has_result(self, step: Step) -> bool:
        return step.kind != "Noise" and any(tensor in self.found for tensor in step.outputs)

    def has_parameters(self, site: Site) -> bool:
        return any(self._model.tensors[name].is_parameter for name in site.tensors)

    def bind(self, step: Step, binding: Binding, *, port: bool = False, output: bool = False) -> int:
        """Returns the mark that undoes it. `port` and `output` put Keras's values there, equal or not."""
        mark, result = self.mark(), step.outputs[0] if output else None
        is_data = binding.port is not None and self.run.tensors[step.inputs[0]].dtype.kind == "f"
        if is_data and (given := (self.arrival if port else self.match)(step.inputs[0], binding.port)):
            self.pin(cast(int, binding.port), given)
        for link in binding.links:
            self.map.add(link)
            self._undo.append(partial(self.map.remove, link))
            self.put(self._given, link.slot.operand)
        for name, fill in binding.fills.items():
            self.put(self.map.fills, name, fill)
        for name, anchor in binding.borrowed.items():
            self.put(self.borrowed, name, anchor)
        for edit in binding.edits:
            self.edit(edit)
        for site in binding.sites:
            self.put(self.claimed, site)
            if binding.problems or not site.tensors:
                self.put(self.released, site.op)
        if result is not None and binding.output is not None and (made := self.arrival(result, binding.output)):
            self.pin(binding.output, made)
        self._spread([site.op for site in self.open_sites(claimed=True)], {binding.output: result})
        return mark

    def release(self, site: Site) -> None:
        """Let a site that Keras does not claim run as it is, but without randomness."""
        if site.kind == "dropout":
            self.edit(partial(skip_dropout, site.op))
        self.put(self.released, site.op)
        self._spread([site.op])

    def blocked(self) -> list[Site]:
        return [site for site in self.open_sites(claimed=True) if site.op not in self.released]

    def open_sites(self, *, claimed: bool = False) -> list[Site]:
        """The sites that have their data and wait for weights."""
        return [
            site for site in self.waiting if site.output not in self.values and (claimed or site not in self.claimed)
        ]

    def _is_bound(self, index: int) -> bool:
        operands = self.sites.operands[index]
        return index in self.released or (
            bool(operands)
            and all(v in self._given or all(map(self.map.covers, self.sites.sources[v])) for v in operands)
        )

    def _spread(self, pending: list[int], forced: dict[int | None, int | None] | None = None) -> None:
        pending = pending[::-1]
        while pending:
            index = pending.pop()
            op = self.graph.ops[index]
            if op.outputs[0] in self.values or op.outputs[0] not in self.sites.dynamic:
                continue
            if any(value in self.sites.dynamic and value not in self.values for value in op.inputs):
                continue
            if index in self.sites.at and not self._is_bound(index):
                for site in self.sites.at[index]:
                    if site not in self.waiting:
                        self.put(self.waiting, site)
                continue
            for value, array in zip(op.outputs, self._run(index), strict=True):
                self.put(self.values, value, array)
                if (wanted := (forced or {}).get(value)) is not None:
                    anchor = self.arrival(wanted, value)
                elif (op.name in MOVES and array.size == self.graph.values[op.inputs[0]].size) or op.name == "join":
                    anchor = None
                else:
                    anchor = self._recognise(op, value, array)
                if anchor:
                    self.pin(value, anchor)
                pending += self.sites.users.get(value, ())[::-1]

    def _recognise(self, op: Op, value: int, array: Array) -> Anchor | None:
        """An operation that changes nothing on this pass, such as a cap, is not its own input on the next."""
        given = {self.anchors[source].tensor for source in op.inputs if source in self.anchors}
        anchor = min(self.aligner.find(array), key=lambda found: found.tensor in given, default=None)
        if anchor is None:
            return None
        self.put(self.computed, anchor.tensor, (value, anchor.arrangement, array))
        return None if anchor.tensor in given else anchor

    def _run(self, index: int) -> list[Array]:
        op = self.graph.ops[index]
        if op.name == "port" and op.inputs[0] in self.values:
            return [self.values[op.inputs[0]]]
        try:
            results = Segment.of(self.graph, op.outputs, self.values).forward(self._value)
        except CannotRun:  # the replay meets the same error, and reports it
            results = []
        shapes = [self.graph.values[value].shape for value in op.outputs]
        return results if len(results) == len(shapes) else [np.full(shape, np.nan, np.float32) for shape in shapes]

    def _value(self, value: int) -> Array:
        name = self.graph.values[value].tensor
        if name is None:
            return self.values[value]
        if anchor := self.borrowed.get(name):
            return anchor.arrangement.to_torch(self.run.tensors[anchor.tensor])
        return self.map.torch_tensor(name, self._keras, self._model.own)
