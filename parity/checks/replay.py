"""Replay one Keras pass on the PyTorch graph, a step at a time.

Each anchor is computed from the anchors before it, which hold Keras's recorded values. So errors
cannot pile up or hide each other, and one pass finds every fault.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from parity.checks.floor import EPSILON, EPSILONS, LIMIT, Distance, Rounding, judge
from parity.pairing.align import Anchor
from parity.pairing.binding import Pairing
from parity.pairing.flow import Flow
from parity.recording.data import Array, Outline, Pass, Step
from parity.torch_side.evaluate import CannotRun, Jitter, Segment
from parity.torch_side.graph import MOVES, Graph

JITTERS = 3
_SETTLED = 3  # multiples of the floor; up to here, a better measure of it would change nothing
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
        self.undone: set[int] = set()  # anchors whose difference later steps undid on the pairing pass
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
        length = max((_sum_length(step, run, outline) for step in steps), default=1)
        averages = (
            step for step in steps if "Average" in step.kind or {"Mean", "Sum"} & set(step.settings.get("ops", ()))
        )
        pooled = max((_sum_length(step, run, outline) for step in averages), default=1)
        return Rounding(self.epsilon, any(map(_is_curved, steps)), length, pooled)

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
        return self.start(value, self.plan.anchors)

    def start(self, value: int, anchors: Mapping[int, Anchor]) -> Array:
        """What a segment begins from: a weight, Keras's random draw, or Keras's value at one of these anchors."""
        name = self.graph.values[value].tensor
        anchor = anchors[value] if name is None else self.plan.pairing.borrowed.get(name)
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
        if _SETTLED < distance.multiple < 1e3 * LIMIT:
            # One float32 run can be lucky where the step magnifies rounding.
            runs += [back(forward(jitter=Jitter(seed))) for seed in range(JITTERS)]
            distance = judge(keras, runs, back(exact), rounding)
        return Attempt(distance, rounded, exact)
