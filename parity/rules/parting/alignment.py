"""Line the two sides of a step up by their values, and find where they part.

Two values count as alike if they hold the same numbers in any order. So neither the layout nor the spelling matters:
`x / 2` is like `0.5 * x`, and `F.silu(x)` like `x * sigmoid(x)`. From the result, each side is followed back until its
values are like some of the other side's. The operations on the way have parted, and the first is the likeliest fault.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np

from parity.layers.moves import MOVES
from parity.matching import scores
from parity.program.edits import Fix, edited
from parity.program.graph import Op
from parity.program.nodes import Node
from parity.program.walks import Flow
from parity.recording.data import Array
from parity.rules.difference import StepDifference
from parity.rules.parting.keras_code import KerasCode
from parity.torch_side.evaluate import CannotRun, Segment

_QUANTILES = (np.arange(64) + 0.5) / 64  # values are compared by these, which is cheaper than comparing all
_ROUNDING = 5e-7  # a few float32 roundings: values this near are always alike
_NEARER = 10  # a value that is this many times further off than the nearest is another one
_MOST_VALUES = 30_000_000  # of a step's inner values that are held at once


class Alignment:
    """`values` has the arrays of PyTorch's values, and `alike` has the Keras values that each of them is like."""

    def __init__(self, difference: StepDifference) -> None:
        self.difference, self.graph, self.keras = difference, difference.graph, KerasCode(difference)
        self.values = self._torch_values()
        summaries = {value: _summary(array) for value, array in self.keras.values.items()}
        self._keras_values = [value for value, summary in summaries.items() if summary is not None]
        self._summaries = np.array([summaries[value] for value in self._keras_values])
        self.alike = {value: alike for value, array in self.values.items() if (alike := self._like(array))}
        anchors = difference.plan.anchors
        for start in (start for start in difference.segment.starts if start in anchors):
            self.alike.setdefault(start, []).append(difference.replay.run.stored[anchors[start].tensor])
        last = [] if difference.value in self.alike else [difference.value]
        parted = self.graph.between(last, self.alike.keys() | anchors.keys())[0]
        self.parted_ops = sorted(index for index in parted if self.graph.ops[index].kind != "tap")
        matched = {value for alike in self.alike.values() for value in alike}
        self.parted_places = sorted(Flow(self.keras.nodes).upstream([self.keras.result], matched))
        self.parted_nodes = [self.keras.nodes[place] for place in self.parted_places]

    def _torch_values(self) -> dict[int, Array]:
        difference, starts = self.difference, self.difference.segment.starts
        made = [value for op in difference.ops.values() for value in op.outputs if value not in starts]
        if sum(self.graph.values[value].size for value in made) > _MOST_VALUES:
            made = []
        anchored = {start: difference.replay.given(start) for start in starts if start in difference.plan.anchors}
        return anchored | dict(zip(made, difference.compute(made), strict=True))

    def _like(self, array: Array) -> list[int]:
        if (summary := _summary(array)) is None or not self._keras_values:
            return []
        # The typical size counts too, but not the huge numbers of a mask, which would hide everything.
        sizes = np.abs(summary)
        typical = sizes[sizes < scores.MASKED].sum() / len(sizes)
        gaps = np.nan_to_num(np.abs(self._summaries - summary) / (sizes + typical + 1e-30), nan=np.inf).max(axis=1)
        # `v + 1e-6` is near to `v`, but a value that is much nearer to one of the two is only like that one.
        allowed = min(max(_NEARER * gaps.min(), _ROUNDING), scores.EXACT)
        return [self._keras_values[n] for n in np.flatnonzero(gaps <= allowed)]

    def gives_keras_value(self, fix: Fix, value: int) -> bool:
        """Whether a fix turns this value into one that so far only Keras has. That costs only one operation."""
        if not self.parted_nodes:
            return False
        known = self.values.keys() | self.difference.plan.anchors.keys()
        segment = Segment.of(edited(self.graph, [fix]), [value], known)
        try:
            (result,) = segment.forward(
                lambda v: self.values[v] if v in self.values else self.difference.replay.given(v), precise=True
            )
        except CannotRun:
            return False
        return any(alike in node.outputs for alike in self._like(result) for node in self.parted_nodes)

    @property
    def first_node(self) -> Node | None:
        return next(iter(self.parted_nodes), None)

    @property
    def first_op(self) -> int | None:
        return next(iter(self.parted_ops), None)

    @property
    def step(self) -> int | None:
        """The Keras step in which the two sides part."""
        return self.keras.steps[self.parted_places[0]] if self.parted_places else self.difference.step

    @cached_property
    def runs(self) -> dict[int, list[int]]:
        """For each operation, all in the step that the same code made with the same constants, as a loop does."""
        by_code = defaultdict(list)
        for index, op in self.difference.ops.items():
            constants = [(path, item) for path, item in op.items() if isinstance(item, int | float | str)]
            by_code[op.span or index, op.scope, op.kind, repr(constants)].append(index)
        return {index: group for group in by_code.values() for index in group}

    @cached_property
    def users(self) -> dict[int, list[int]]:
        return dict(self.graph.consumers())

    def keeps_values(self, op: Op) -> bool:
        before = {alike for value in op.inputs for alike in self.alike.get(value, ())}
        return op.kind in MOVES or not before.isdisjoint(self.alike.get(op.outputs[0], ()))

    def is_editable(self, op: Op) -> bool:
        """Whether the user wrote this operation, or called a stock module that does nothing else."""
        is_alone = len(self._kinds.get((op.span, op.scope), ())) < 2
        return op.call is not None and op.kind not in ("join", "masked") and is_alone

    @cached_property
    def _kinds(self) -> dict[object, set[str]]:
        """The operations that each call in the user's code has led to."""
        kinds: dict[object, set[str]] = defaultdict(set)
        for op in self.graph.ops:
            if op.call is not None and not op.kind.endswith("_through"):
                kinds[op.span, op.scope].add(op.kind)
        return kinds


def _summary(array: Array) -> Array | None:
    """Evenly spaced values in sorted order, and the two extremes. All masked scores count as equal."""
    if array.dtype.kind not in "biufc" or not array.size:
        return None
    values = np.sort(np.abs(array) if array.dtype.kind == "c" else array, axis=None)
    chosen = values[[0, *(_QUANTILES * values.size).astype(int), -1]].astype(np.float64)
    return np.clip(chosen, -scores.MASKED, scores.MASKED)
