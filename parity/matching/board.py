"""The state of a pairing in progress: which PyTorch values are known so far, and what they stand for.

An operation runs as soon as its data is known and its weights are bound. A result that equals a Keras
tensor becomes an anchor, and Keras's value goes on in its place. Only the methods here change the state,
and `rewind` undoes any change.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from parity.layers.dropout import Dropout, Noise
from parity.layers.moves import MOVES, RESHAPES, TRANSPOSES
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching import scores
from parity.matching.align import Aligner
from parity.matching.arrangement import Anchor, Arrangement, channels_at
from parity.matching.binding import Binding, Scene
from parity.matching.edits import SkipDropout
from parity.matching.layouts import takes_channels_first, was_flattened_channels_first
from parity.matching.links import KerasWeights, WeightMap
from parity.matching.sites import Site, Sites
from parity.program.edits import Edit
from parity.program.graph import Op
from parity.recording.data import Array, Weight
from parity.torch_side.evaluate import CannotRun, Segment
from parity.torch_side.model import TorchModel

_ABSENT = object()


class Board:
    values: Mapping[int, Array]  # the PyTorch values that are known
    anchors: dict[int, Anchor]
    found: Mapping[int, int]  # for each Keras tensor that has an anchor, the anchored value
    computed: Mapping[int, tuple[int, Arrangement, Array]]  # by Keras tensor: a value, its axes and PyTorch's result
    waiting: Mapping[Site, None]  # the sites whose data is known
    claimed: Mapping[Site, None]  # those that a Keras step has taken
    released: Mapping[int, None]  # the operations that run on their own weights
    borrowed: Mapping[str, Anchor]  # by name, the stand-in tensors that hold Keras's random draws
    edits: Mapping[int, Edit]  # in the order that they were made

    def __init__(
        self, sites: Sites, run: SteppedPass, weights: list[Weight], keras: KerasWeights, model: TorchModel,
        aligner: Aligner,
    ) -> None:  # fmt: skip
        self.sites, self.graph, self.run = sites, sites.graph, run
        self._keras, self._model = lru_cache(maxsize=8)(keras), model
        self.aligner, self.map = aligner, WeightMap()
        self.values, self.anchors, self.found, self.computed, self.borrowed, self.edits = {}, {}, {}, {}, {}, {}
        self.waiting, self.claimed, self.released = {}, {}, {}
        self._bound: Mapping[int, None] = {}  # operands that are linked, though their tensor may not be whole yet
        self._unchanged: Mapping[int, int] = {}  # results that happen to equal the Keras tensor that went in
        moves = [(step.outputs[0], step.inputs[0]) for step in run.steps if step.only_moves and len(step.inputs) == 1]
        self._moved_from = {a: b for a, b in moves if a != b and run.tensors[a].size == run.tensors[b].size}
        self.operations_run = 0  # in all, including those that were undone
        self._undo: list[Callable[[], Any]] = []
        self._matches: dict[tuple[int, int], tuple[Array, Anchor | None]] = {}
        self.scene = Scene(run, weights, model.tensors, sites, self.aligner, self.map, self.arrival)

    def close(self) -> None:
        """Break the cycles that would keep a whole pass in memory until the garbage collector next runs."""
        del self.scene, self._undo

    # Questions.

    def match(self, tensor: int, value: int | None) -> Anchor | None:
        """The anchor that makes a known value equal to a Keras tensor, if there is one."""
        if value is None or (array := self.values.get(value)) is None:
            return None
        if (anchor := self.anchors.get(value)) and anchor.tensor == tensor:
            return anchor
        if self._matches.get((tensor, value), (None,))[0] is not array:
            self._matches[tensor, value] = array, self.aligner.match(tensor, array)
        return self._matches[tensor, value][1]

    def arrival(self, tensor: int, value: int | None) -> Anchor | None:
        """Like `match`, but a value that differs from the tensor gets its likeliest arrangement."""
        if value is None or value not in self.values:
            return None
        if anchor := self.match(tensor, value):
            return anchor
        reordered = tensor in self.aligner.flattened and was_flattened_channels_first(self.graph, value)
        usual = self._usual_axes(tensor, value)
        is_odd = self._has_other_sizes(tensor, value, usual)
        return self.aligner.nearest(tensor, self.values[value], usual, reordered=reordered, or_none=is_odd)

    def gap(self, tensor: int, value: int | None) -> float:
        """The relative distance between a Keras tensor and a value."""
        anchor = self.arrival(tensor, value)
        if anchor is None or value is None:
            return math.inf
        return self.aligner.gap(tensor, anchor.arrangement, self.values[value])

    def wrong_share(self, tensor: int, value: int | None) -> float:
        """The share of a Keras tensor's channels, or of its positions, in which a value differs. The smaller counts."""
        anchor, array = self.arrival(tensor, value), self.run.tensors[tensor]
        if anchor is None or value is None or array.dtype.kind != "f":
            return 1.0
        close = np.isclose(anchor.arrangement.to_keras(self.values[value]), array, self.aligner.same, scores.NEAR_ZERO)
        return 1 - max(float(close.reshape(-1, *array.shape[-1:]).all(axis).mean()) for axis in (0, -1))

    def has_result(self, step: Step) -> bool:
        """Whether PyTorch has computed one of the step's outputs. Noise never counts: it is copied from Keras."""
        return not isinstance(step, Noise) and any(tensor in self.found for tensor in step.outputs)

    def has_parameters(self, site: Site) -> bool:
        return any(self._model.tensors[name].is_parameter for name in site.tensors)

    def open_sites(self, *, claimed: bool = False) -> list[Site]:
        """The sites that have their data and wait for weights. Those that are claimed count only on request."""
        unfinished = (site for site in self.waiting if site.output not in self.values)
        return [site for site in unfinished if claimed or site not in self.claimed]

    def has_room(self, site: Site) -> bool:
        """Whether a site reads a tensor that is not wholly paired."""
        return not all(map(self.map.covers, site.tensors))

    def blocked(self) -> list[Site]:
        """The sites that have their data and cannot run yet, whether claimed or not."""
        return [site for site in self.open_sites(claimed=True) if site.op not in self.released]

    def premature(self) -> set[int]:
        """The anchors that may lack the last operation of their Keras step, since that changed nearly nothing."""
        doubtful = {tensor for step in self.run.steps if step.may_end_idly for tensor in step.outputs}
        later = (value for value, tensor in self._unchanged.items() if self._unmoved(tensor) in doubtful)
        ops = (op for value in later if (op := self.graph.producer(value)) and op.kind != "tap")
        sources = (self._before_moves(value) for op in ops for value in op.inputs)
        anchored = (value for value in sources if value in self.anchors and self.anchors[value].tensor in doubtful)
        return {value for value in anchored if len(self.sites.users.get(value, ())) == 1}

    # Changes.

    def mark(self) -> int:
        return len(self._undo)

    def rewind(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()

    def start(self, inputs: Mapping[int, Anchor]) -> None:
        """Put Keras's inputs in, and run all that needs nothing more."""
        for value, anchor in inputs.items():
            self._set_anchor(value, anchor)
        ops, sites = self.graph.ops, self.sites
        first = (n for n in sites.order if n in sites.at or not ops[n].inputs or inputs.keys() & ops[n].inputs)
        self._run_ready(list(first))

    def bind(self, step: Step, binding: Binding, *, force_input: bool = False, force_output: bool = False) -> int:
        """Give a step's weights to PyTorch, and run on. Returns the mark that undoes it.

        A forced input or output gets Keras's values even though PyTorch's differ, so that one fault spoils no more.
        """
        mark, result = self.mark(), step.outputs[0] if force_output else None
        if binding.data is not None and self.run.tensors[step.inputs[0]].dtype.kind == "f":
            self._set_anchor(binding.data, (self.arrival if force_input else self.match)(step.inputs[0], binding.data))
        for link in binding.links:
            self.map.add(link)
            self._undo.append(partial(self.map.remove, link))
            self._put(self._bound, link.slot.operand)
        for name, fill in binding.fills.items():
            self._put(self.map.fills, name, fill)
        for name, anchor in binding.borrowed.items():
            self._put(self.borrowed, name, anchor)
        for edit in binding.edits:
            self._edit(binding.sites, edit)
        for site in binding.sites:
            self.claim(site)
            if binding.differences or not site.tensors:
                self._put(self.released, site.op)
        if result is not None and binding.output is not None:
            self._set_anchor(binding.output, self.arrival(result, binding.output))
        self._run_ready([site.op for site in self.open_sites(claimed=True)], {binding.output: result})
        return mark

    def claim(self, site: Site) -> None:
        """Note that a Keras step accounts for this site."""
        self._put(self.claimed, site)

    def release(self, site: Site) -> None:
        """Let a site that Keras does not claim run on its own weights. A dropout is left out."""
        if site.family is Dropout:
            self._edit([site], SkipDropout(site.op, self.graph.is_training))
        self._put(self.released, site.op)
        self._run_ready([site.op])

    def _put(self, table: Any, key: Any, value: Any = None) -> None:
        """Set an entry so that `rewind` can undo it."""
        before = table.get(key, _ABSENT)
        self._undo.append(partial(table.pop, key) if before is _ABSENT else partial(table.__setitem__, key, before))
        table[key] = value

    def _set_anchor(self, value: int, anchor: Anchor | None) -> None:
        if anchor is not None:
            self._put(self.anchors, value, anchor)
            self._put(self.values, value, anchor.arrangement.to_torch(self.run.tensors[anchor.tensor]))
            self._put(self.found, anchor.tensor, value)

    def _edit(self, sites: list[Site], edit: Edit) -> None:
        """The edit may change only the operations of these sites."""
        self._undo += [partial(self.graph.ops.__setitem__, site.op, self.graph.ops[site.op]) for site in sites]
        self._put(self.edits, len(self.edits), edit)
        edit.apply(self.graph)

    # Running the graph.

    def _run_ready(self, pending: list[int], forced: Mapping[int | None, int | None] | None = None) -> None:
        """Run these operations and all that become ready. `forced` gives some results their Keras tensor."""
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
                        self._put(self.waiting, site)
                continue
            for value, array in zip(op.outputs, self._run(op), strict=True):
                self._put(self.values, value, array)
                wanted = (forced or {}).get(value)
                anchor = self._recognise(op, value, array) if wanted is None else self.arrival(wanted, value)
                self._set_anchor(value, anchor)
                pending += self.sites.users.get(value, ())[::-1]

    def _is_bound(self, index: int) -> bool:
        operands = self.sites.operands[index]
        linked = (v in self._bound or all(map(self.map.covers, self.sites.sources[v])) for v in operands)
        return index in self.released or (bool(operands) and all(linked))

    def _recognise(self, op: Op, value: int, array: Array) -> Anchor | None:
        """The Keras tensor that a result newly stands for.

        It is never the tensor that went into the operation. A clip, say, may change nothing on this pass
        and still matter on another.
        """
        if op.kind == "join" or (op.kind in MOVES and array.size == self.graph.values[op.inputs[0]].size):
            return None
        given = {self._unmoved(tensor) for tensor in map(self._tensor_behind, op.inputs) if tensor is not None}
        anchor = min(self.aligner.find(array), key=lambda found: self._unmoved(found.tensor) in given, default=None)
        if anchor is None:
            return None
        self._put(self.computed, anchor.tensor, (value, anchor.arrangement, array))
        if self._unmoved(anchor.tensor) not in given:
            return anchor
        self._put(self._unchanged, value, anchor.tensor)
        return None

    def _unmoved(self, tensor: int) -> int:
        """The Keras tensor that this one only rearranges, or itself."""
        while tensor in self._moved_from:
            tensor = self._moved_from[tensor]
        return tensor

    def _tensor_behind(self, value: int) -> int | None:
        """The Keras tensor that a value holds, perhaps rearranged, if there is one."""
        value = self._before_moves(value)
        return self.anchors[value].tensor if value in self.anchors else self._unchanged.get(value)

    def _before_moves(self, value: int) -> int:
        while value not in self.anchors and (op := self.graph.producer(value)) and op.kind in RESHAPES | TRANSPOSES:
            value = op.inputs[0]
        return value

    def _usual_axes(self, tensor: int, value: int) -> tuple[int, ...]:
        """Channels come first beside a convolution. Elsewhere the batch and time axes stay as they last were."""
        shape = self.run.tensors[tensor].shape
        near = [self.graph.producer(value), *(self.graph.ops[index] for index in self.sites.users.get(value, ()))]
        if any(map(takes_channels_first, near)):
            return channels_at(1, len(shape))
        last = next(reversed(self.anchors.values())).arrangement
        return (1, 0) if last.axes[:2] == (1, 0) and last.keras_shape[:2] == shape[:2] else (0,)

    def _has_other_sizes(self, tensor: int, value: int, usual: tuple[int, ...]) -> bool:
        """Whether an image has other sizes than the tensor, both in the usual layout and in the last one.

        If the height and the width are padded the wrong way round, a transposition fits their sizes and means nothing.
        """
        keras, torch = self.run.tensors[tensor].shape, self.values[value].shape
        if not len(keras) == len(torch) == len(usual) > 3:
            return False
        last = next(reversed(self.anchors.values())).arrangement.axes
        return all(tuple(keras[axis] for axis in axes) != torch for axes in (usual, last) if len(axes) == len(keras))

    def _run(self, op: Op) -> list[Array]:
        if op.kind == "tap" and op.inputs[0] in self.values:
            return [self.values[op.inputs[0]]]
        self.operations_run += 1
        try:
            results = Segment.of(self.graph, op.outputs, self.values).forward(self._given)
        except CannotRun:  # the replay meets the same error, and reports it
            results = []
        shapes = [self.graph.values[value].shape for value in op.outputs]
        return results if len(results) == len(shapes) else [np.full(shape, np.nan, np.float32) for shape in shapes]

    def _given(self, value: int) -> Array:
        name = self.graph.values[value].tensor
        if name is None:
            return self.values[value]
        if anchor := self.borrowed.get(name):
            return anchor.arrangement.to_torch(self.run.tensors[anchor.tensor])
        return self.map.torch_tensor(name, self._keras, self._model.own)
