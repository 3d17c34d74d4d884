"""Compare the outputs of whole calls, in which nothing is replaced by Keras's values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from parity.checks.floor import Distance, Rounding, judge
from parity.checks.replay import JITTERS, Plan, Replay
from parity.pairing.pair import input_anchors
from parity.recording.data import Array, Pass
from parity.torch_side.evaluate import CannotRun, Jitter, Segment
from parity.torch_side.feeding import Feed
from parity.torch_side.graph import Graph

_AGREEMENT = 4  # errors that pile up over many layers spread wider than those of one step
_APART = Distance(math.inf, math.inf)


def against_keras(
    plan: Plan,
    run: Pass,
    outputs: Sequence[Array] | None,
    graph: Callable[[], Graph],
    feed: Feed,
    weights: Callable[[str], Array],
    *,
    careful: bool,
) -> Distance:
    """`outputs` are those of the real model. Its traced `graph` gives the floor, and stands in where they are None.

    Unless `careful`, only the size of the error is wanted.
    """
    expected = run.predicted if run.predicted and outputs is not None else [run.tensors[n] for n in run.outputs]
    roundings = plan.roundings.values()
    longest = (max((getattr(step, name) for step in roundings), default=1) for name in ("length", "pooled"))
    rounding = Rounding(plan.epsilon, False, *longest)

    def replayed(*, precise: bool = False, jitter: Jitter | None = None) -> list[Array]:
        given = partial(Replay(plan, graph(), run, weights).start, anchors=input_anchors(graph(), feed, run))
        return Segment.of(graph(), graph().outputs).forward(given, precise=precise, jitter=jitter)

    real = replayed() if outputs is None else outputs

    def worst(runs: list[Sequence[Array]], exact: Sequence[Array]) -> Distance:
        distances = []
        for ours, theirs in plan.pairing.outputs.items():
            keras, value = expected[ours], plan.pairing.graph.outputs[theirs]
            layout = replace(plan.anchors[value].arrangement, keras_shape=keras.shape)
            if (
                len(real) != len(exact)
                or theirs >= len(real)
                or {real[theirs].size, exact[theirs].size} != {keras.size}
            ):
                return _APART
            # Code that overflows in float32 is at fault on the user's data, but not on a far probe.
            result = np.where(np.isfinite(real[theirs]) | (not run.draws), real[theirs], exact[theirs])
            # Only the trace's rounding makes the floor. The real call's own error must not raise it.
            moved = [layout.to_keras(result + (r[theirs] * 1.0 - exact[theirs])) for r in runs]
            found = judge(keras, moved, layout.to_keras(result), rounding)
            distances.append(replace(found, multiple=found.multiple / _AGREEMENT))
        return replace(max(distances, key=lambda d: d.multiple), error=max(d.error for d in distances))

    if (distance := worst([], real)).agrees or not careful:  # the measured floor could only be higher
        return distance
    runs: list[Sequence[Array]] = [replayed()]
    try:
        exact = replayed(precise=True)
    except CannotRun:
        exact = list(runs[0])
    if not worst(runs, exact).agrees:
        absolute = {value for value, step in plan.roundings.items() if step.absolute}
        runs += [replayed(jitter=Jitter(seed, absolute)) for seed in range(JITTERS)]
    return worst(runs, exact)


def between(
    real: Sequence[Array], traced: Sequence[Array], jittered: Callable[[int], Sequence[Array]], epsilon: float
) -> Distance:
    """The distance between two PyTorch calls. In it the traced values stand where Keras's usually do."""
    if [output.shape for output in real] != [output.shape for output in traced]:
        return _APART

    def worst(runs: list[Sequence[Array]]) -> Distance:
        found = [
            judge(picture, [output + (run[index] * 1.0 - picture) for run in runs], output, Rounding(epsilon))
            for index, (output, picture) in enumerate(zip(real, traced, strict=True))
        ]
        return max((replace(d, multiple=d.multiple / _AGREEMENT) for d in found), key=lambda d: d.multiple)

    distance = worst([])
    return distance if distance.agrees else worst([jittered(seed) for seed in range(JITTERS)])
