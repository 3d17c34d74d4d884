"""Replay one Keras pass on the PyTorch graph, a step at a time.

Each anchor is computed from the anchors before it, which hold Keras's recorded values. So errors
cannot pile up or hide each other, and one pass finds every fault.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from parity.checks.floor import EPSILON, EPSILONS, LIMIT, Distance, Rounding, judge
from parity.pairing.binding import Pairing
from parity.pairing.flow import Flow
from parity.recording.data import Array, Outline, Pass, Step
from parity.recording.seeded import rms
from parity.torch_side.evaluate import CannotRun, Jitter, Segment
from parity.torch_side.graph import MOVES, Graph

_JITTERS = 3
_HEALING_STEPS = 8
_EXACT_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "linear")
_CURVED = ("ELU", "Softmax", "Ops", "Custom", "LSTM", "GRU", "SimpleRNN")


class Plan:
    """What all passes share: the segment behind each anchor, and the Keras steps that it stands for."""

    def __init__(self, pairing: Pairing, run: Pass, outline: Outline, precision: str) -> None:
        self.pairing, self.flow, self.steps = pairing, Flow(run), run.steps
        self.anchors, graph = pairing.anchors, pairing.graph
        self.epsilon = EPSILONS.get(precision, EPSILON)
        self.anchored = {anchor.tensor for anchor in self.anchors.values()}
        order = (value for index in graph.between(graph.outputs)[0] for value in graph.ops[index].outputs)
        self.segments = {v: Segment.of(graph, [v], self.anchors) for v in order if v in self.anchors}
        self.rank = {value: rank for rank, value in enumerate(self.segments)}
        self.later: dict[int, list[int]] = defaultdict(list)
        for value, segment in self.segments.items():
            for start in segment.starts:
                self.later[start].append(value)
        self.regions = {value: self.region(self.anchors[value].tensor, self.segments[value]) for value in self.segments}
        self.roundings = {value: self._rounding(value, run, outline) for value in self.segments}
        self.copies: set[int] = set()  # anchors shown to be only a rearranged earlier one

    def region(self, tensor: int, segment: Segment) -> list[int]:
        """The Keras steps that a segment has to match, to arrive at `tensor`."""
        step = self.flow.producer.get(tensor)
        if step is None or any(
            start in self.anchors and self.anchors[start].tensor == tensor for start in segment.starts
        ):
            return []
        return sorted([*self.flow.upstream(self.steps[step].inputs, self.anchored), step])

    def _rounding(self, value: int, run: Pass, outline: Outline) -> Rounding:
        steps = [self.steps[index] for index in self.regions[value]]
        lengths = (_sum_length(step, run, outline) for step in steps)
        return Rounding(self.epsilon, any(map(_is_curved, steps)), max(lengths, default=1))

    def fits(self, run: Pass) -> bool:
        return [(s.layer, s.inputs, s.outputs) for s in run.steps] == [
            (s.layer, s.inputs, s.outputs) for s in self.steps
        ]


def _is_curved(step: Step) -> bool:
    return step.kind in _CURVED or (step.kind == "Activation" and step.settings["activation"] not in _EXACT_ACTIVATIONS)


def _sum_length(step: Step, run: Pass, outline: Outline) -> int:
    if not (step.inputs and step.outputs):
        return 1
    given, made = run.tensors[step.inputs[0]], run.tensors[step.outputs[0]]
    if "kernel" in step.weights:
        return math.prod(outline.weights[step.weights["kernel"]].shape) // made.shape[-1]
    if step.kind.endswith("Normalization") and step.kind != "BatchNormalization":
        return given.size // len(given) if step.kind == "GroupNormalization" else given.shape[-1]
    return max(given.size // max(made.size, 1), 1)


@dataclass
class Attempt:
    distance: Distance
    rounded: Array  # in PyTorch's layout
    exact: Array


class Replay:
    def __init__(self, plan: Plan, graph: Graph, run: Pass, weights: Callable[[str], Array]) -> None:
        self.plan, self.graph, self.run = plan, graph, run
        self.weights = lru_cache(maxsize=8)(weights)
        self.dropped: set[int] = set()  # anchors that turned out not to stand for their Keras tensors in this pass

    @property
    def is_small(self) -> bool:
        return self.run.name == "small probe"

    def given(self, value: int) -> Array:
        name = self.graph.values[value].tensor
        anchor = self.plan.anchors[value] if name is None else self.plan.pairing.borrowed.get(name)
        if anchor is None:
            return self.weights(str(name))
        return anchor.arrangement.to_torch(self.run.tensors[anchor.tensor])

    def segment(self, value: int) -> Segment:
        planned = self.plan.segments.get(value)
        return (
            planned if planned and planned.graph is self.graph else Segment.of(self.graph, [value], self.plan.anchors)
        )

    def attempt(
        self, value: int, segment: Segment | None = None, instead: Mapping[int, tuple[Array, Array]] | None = None,
        *, measured: bool = True,
    ) -> Attempt:  # fmt: skip
        """Judge one anchor. `instead` replaces starts, in float32 and float64.

        Unless `measured`, float64 is skipped for a result within the least floor, which it could only raise.
        """
        segment, instead, anchor = segment or self.segment(value), instead or {}, self.plan.anchors[value]
        keras, rounding, back = self.run.tensors[anchor.tensor], self.plan.roundings[value], anchor.arrangement.to_keras

        def forward(*, precise: bool = False, jitter: Jitter | None = None) -> Array:
            def given(start: int) -> Array:
                return instead[start][precise] if start in instead else self.given(start)

            return segment.forward(given, precise=precise, jitter=jitter)[0]

        rounded = forward()
        if all(self.graph.ops[i].name in MOVES for i in segment.ops) and np.array_equal(back(rounded), keras):
            return Attempt(Distance(0.0, 0.0), rounded, rounded)
        if not (measured or instead) and (distance := judge(keras, [], back(rounded), rounding)).agrees:
            return Attempt(replace(distance, multiple=0.0), rounded, rounded)
        try:
            exact = forward(precise=True)
        except CannotRun:  # then only jitter can show the floor
            exact = rounded
        runs = [back(rounded)]
        distance = judge(keras, runs, back(exact), rounding)
        if LIMIT / 2 < distance.multiple < 1e3 * LIMIT:
            # One float32 run can be lucky where the step magnifies rounding.
            runs += [back(forward(jitter=Jitter(seed))) for seed in range(_JITTERS)]
            distance = judge(keras, runs, back(exact), rounding)
        return Attempt(distance, rounded, exact)

    def compare(self, *, measured: bool, known: set[int]) -> dict[int, Distance]:
        """The distance at each anchor. `known` ones are faults already, so nothing excuses them."""
        distances: dict[int, Distance] = {}
        for value, segment in self.plan.segments.items():
            if value in self.plan.copies or value in distances:
                continue
            attempt = self.attempt(value, measured=measured)
            if not attempt.distance.agrees and self._starts_without_numbers(self.segment(value)):
                continue
            distances[value] = attempt.distance
            if not attempt.distance.agrees and value not in known:
                distances |= self._healed(value, attempt)
            elif (
                self.run.draws
                and not attempt.distance.error
                and all(self.graph.ops[i].name in MOVES for i in segment.ops)
            ):
                if not any(self.graph.values[start].tensor for start in segment.starts) and self._is_varied(value):
                    self.plan.copies.add(value)
        return distances

    def _is_varied(self, value: int) -> bool:
        tensor = self.run.tensors[self.plan.anchors[value].tensor]
        return self.run.name.startswith("middle") and bool(tensor.size) and tensor.min() != tensor.max()

    def _starts_without_numbers(self, segment: Segment) -> bool:
        return any(not np.isfinite(self.given(start)).all() for start in segment.starts if start in self.plan.anchors)

    def _healed(self, value: int, attempt: Attempt) -> dict[int, Distance]:
        """A difference that later steps undo is no fault, such as a scale applied earlier, or values at padding.

        PyTorch carries on with its own values until every path agrees again. Returns the distances
        to use instead, or nothing if an output is reached first.
        """
        carried: dict[int, tuple[Array, Array]] = {}
        healed: dict[int, Distance] = {}
        budget = math.inf if self._spares_rows(value, attempt) else _HEALING_STEPS
        queue = [(self.plan.rank[value], value)]
        while queue:
            current = heapq.heappop(queue)[1]
            if current in healed:
                continue
            attempt = attempt if current == value else self.attempt(current, instead=carried)
            if attempt.distance.agrees and attempt.distance.conclusive:
                healed[current] = attempt.distance
                continue
            if current in self.graph.outputs or len(carried) >= budget:
                return {}
            carried[current], healed[current] = (attempt.rounded, attempt.exact), Distance(0.0, 0.0)
            for later in self.plan.later[current]:
                heapq.heappush(queue, (self.plan.rank[later], later))
        self.dropped.update(carried)
        return healed

    def _spares_rows(self, value: int, attempt: Attempt) -> bool:
        """Padded positions may differ through a whole stack of layers, until a mask removes them."""
        anchor = self.plan.anchors[value]
        keras = self.run.tensors[anchor.tensor]
        if keras.ndim < 3 or keras.dtype.kind != "f":
            return False
        gaps = np.abs(anchor.arrangement.to_keras(attempt.exact) - keras).reshape(*keras.shape[:2], -1).max(axis=-1)
        return bool((gaps < 1e3 * self.plan.epsilon * rms(keras)).any())
