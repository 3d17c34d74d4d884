"""Compare the outputs of whole calls, in which nothing is replaced by Keras's values."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from parity.matching.outputs import input_anchors
from parity.measure.floor import Distance, Rounding, jitters, judge
from parity.measure.plan import Plan
from parity.measure.replay import Replay
from parity.recording.data import Array
from parity.torch_side.evaluate import CannotRun, Jitter, Segment
from parity.torch_side.feeding import Feed

Outputs = Sequence[Array]

OTHER_SHAPES = Distance(math.inf, math.inf)


def replayed(replay: Replay, feed: Feed, *, precise: bool = False, jitter: Jitter | None = None) -> list[Array]:
    """The outputs of the whole graph, from Keras's inputs and random draws."""
    given = partial(replay.start, anchors=input_anchors(replay.graph, feed, replay.run))
    return Segment.of(replay.graph, replay.graph.outputs).forward(given, precise=precise, jitter=jitter)


def against_keras(
    plan: Plan, keras: Outputs, torch: Outputs, trace: Callable[..., Outputs] | None, *, may_overflow: bool
) -> Distance:
    """The distance between the outputs of two whole calls.

    `trace` runs the traced graph as `replayed` does, to measure the floor. Without it, only the error counts.
    Code that overflows in float32 is at fault on the user's data, but it `may_overflow` on a probe.
    """
    roundings = plan.roundings.values()
    longest = (max((getattr(step, name) for step in roundings), default=1) for name in ("length", "pooled"))
    rounding = Rounding(plan.epsilon, False, *longest)

    def worst(runs: list[Outputs], exact: Outputs) -> Distance:
        distances = []
        for position, index in plan.pairing.outputs.items():
            expected, value = keras[position], plan.pairing.graph.outputs[index]
            if index >= min(len(torch), len(exact)) or {torch[index].size, exact[index].size} != {expected.size}:
                return OTHER_SHAPES
            back = replace(plan.anchors[value].arrangement, keras_shape=expected.shape).to_keras
            result = np.where(np.isfinite(torch[index]), torch[index], exact[index]) if may_overflow else torch[index]
            # Only the trace's rounding makes the floor. The error of the call that is judged must not raise it.
            moved = [back(result + (run[index] * 1.0 - exact[index])) for run in runs]
            distances.append(judge(expected, moved, back(result), rounding).over_whole_call())
        return replace(
            max(distances, key=lambda d: d.multiple),
            error=max(d.error for d in distances),
            conclusive=all(d.conclusive for d in distances),
        )

    if (distance := worst([], torch)).agrees or trace is None:  # the measured floor could only be higher
        return distance
    runs = [trace()]
    try:
        exact = trace(precise=True)
    except CannotRun:
        exact = runs[0]
    absolute = {value for value, step in plan.roundings.items() if step.absolute}
    return _with_more_runs(partial(worst, exact=exact), runs, (trace(jitter=jitter) for jitter in jitters(absolute)))


def other_shapes(plan: Plan, keras: Outputs, torch: Outputs) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The two shapes of the first output that is not laid out as it was in the call that was paired."""
    for position, index in plan.pairing.outputs.items():
        layout = plan.anchors[plan.pairing.graph.outputs[index]].arrangement
        expected, found = keras[position].shape, torch[index].shape if index < len(torch) else ()
        moved = [expected[axis] for axis in layout.axes]
        if len(found) != len(layout.torch_shape) or [n for n in moved if n != 1] != [n for n in found if n != 1]:
            return expected, found
    return None


def against_trace(real: Outputs, traced: Outputs, trace: Callable[[Jitter], Outputs], epsilon: float) -> Distance:
    """The distance between two PyTorch calls. In the result, the traced values stand where Keras's usually do."""
    if [output.shape for output in real] != [output.shape for output in traced]:
        return OTHER_SHAPES

    def worst(runs: list[Outputs]) -> Distance:
        found = (
            judge(expected, [output + (run[index] * 1.0 - expected) for run in runs], output, Rounding(epsilon))
            for index, (output, expected) in enumerate(zip(real, traced, strict=True))
        )
        return max(found, key=lambda distance: distance.multiple)

    return _with_more_runs(worst, [], map(trace, jitters()))


def _with_more_runs(
    worst: Callable[[list[Outputs]], Distance], runs: list[Outputs], more: Iterator[Outputs]
) -> Distance:
    """Add runs until the outputs agree. Each is a whole forward pass, and could only raise the floor."""
    while not (distance := worst(runs)).agrees and (run := next(more, None)) is not None:
        runs = [*runs, run]
    return distance
