"""Replay one Keras pass on the PyTorch graph, a step at a time.

Each anchor is computed from the anchors before it, which hold Keras's recorded values. So errors
cannot pile up or hide each other, and one pass finds every fault.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.layers.moves import MOVES
from parity.layers.stepped import SteppedPass
from parity.matching.arrangement import Anchor
from parity.measure.floor import Distance, jitters, judge, loses_precision
from parity.measure.plan import Plan
from parity.program.edits import Edit, edited
from parity.program.graph import Graph
from parity.recording.data import Array
from parity.torch_side.evaluate import CannotRun, Jitter, Segment
from parity.torch_side.model import TorchWeights


@dataclass(frozen=True)
class Attempt:
    """What PyTorch computes for one anchor, in its own layout, and how far that is from Keras's tensor."""

    distance: Distance
    rounded: Array  # in float32
    exact: Array  # in float64


@dataclass(frozen=True)
class Replay:
    plan: Plan
    graph: Graph  # the plan's, or one that has the same values
    run: SteppedPass
    weights: TorchWeights
    passed_over: frozenset[int] = frozenset()  # anchors that turned out not to stand for their tensors in this pass

    @cached_property
    def cuts(self) -> set[int]:
        """The anchors at which this pass puts Keras's values in: all but those passed over."""
        return self.plan.anchors.keys() - self.passed_over

    def after(self, edits: Iterable[Edit]) -> "Replay":
        """The same replay on an edited graph."""
        return replace(self, graph=edited(self.graph, edits))

    def as_keras_ran(self) -> "Replay":
        """The same replay, for comparing gradients, losses and statistics."""
        return replace(self, run=self.run.as_keras_ran())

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
        if self.graph is self.plan.pairing.graph and value in self.plan.segments:
            return self.plan.segments[value]
        return Segment.of(self.graph, [value], self.plan.anchors)

    def attempt(self, value: int, instead: Mapping[int, Attempt] | None = None, *, measured: bool = True) -> Attempt:
        """Compute one anchor and judge it. `instead` has earlier results to start from, in place of Keras's.

        With `measured=False`, a result that agrees even under the lowest possible floor is not run in float64,
        since that run could only raise the floor.
        """
        segment, earlier, anchor = self.segment(value), instead or {}, self.plan.anchors[value]
        keras, rounding, back = self.run.tensors[anchor.tensor], self.plan.roundings[value], anchor.arrangement.to_keras
        if self.run.varies == "constants" and all(self.plan.steps[n].is_arithmetic for n in self.plan.regions[value]):
            rounding = replace(rounding, absolute=False)

        def forward(*, precise: bool = False, jitter: Jitter | None = None) -> Array:
            def given(start: int) -> Array:
                if start not in earlier:
                    return self.given(start)
                return earlier[start].exact if precise else earlier[start].rounded

            return segment.forward(given, precise=precise, jitter=jitter)[0]

        rounded = forward()
        if rounded.size != keras.size:
            raise CannotRun(f"the result has the shape {rounded.shape}")
        if all(self.graph.ops[index].kind in MOVES for index in segment.ops) and np.array_equal(back(rounded), keras):
            return Attempt(Distance(0.0, 0.0), rounded, rounded)
        if not (measured or earlier) and (distance := judge(keras, [], back(rounded), rounding)).agrees:
            return Attempt(replace(distance, multiple=0.0), rounded, rounded)
        try:
            exact = forward(precise=True)
        except CannotRun:  # then only jitter can show the floor
            exact = rounded
        runs = [back(rounded)]
        if (distance := judge(keras, runs, back(exact), rounding)).is_close_call:
            runs += [back(forward(jitter=jitter)) for jitter in jitters()]
            distance = judge(keras, runs, back(exact), rounding)
        if self.run.kind == "middle" and loses_precision(keras, back(rounded), back(exact), distance, rounding):
            distance = judge(keras, [], back(rounded), rounding)
        return Attempt(distance, rounded, exact)

    def agrees(self, value: int) -> bool:
        """Whether an anchor can be computed, and then agrees with Keras."""
        try:
            return self.attempt(value).distance.agrees
        except CannotRun:
            return False
