"""Compare the outputs of a whole call, in which nothing is replaced by Keras's values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from parity.checks.floor import Distance, Rounding, judge
from parity.checks.replay import JITTERS, Plan, Replay
from parity.pairing.pair import input_anchors
from parity.recording.data import Array, Pass
from parity.torch_side.evaluate import CannotRun, Jitter, Segment
from parity.torch_side.graph import Graph
from parity.torch_side.model import Feed

_AGREEMENT = 4  # errors that pile up over many layers spread wider than those of one step


def compare(
    plan: Plan,
    graph: Graph,
    feed: Feed,
    outputs: Sequence[Array] | None,
    run: Pass,
    weights: Callable[[str], Array],
    *,
    careful: bool,
) -> Distance:
    """`outputs` are those of the real model, and `graph` is its trace, which gives the float64 run.

    Unless `careful`, only the size of the error is wanted.
    """
    given = partial(Replay(plan, graph, run, weights).start, anchors=input_anchors(graph, feed, run))
    segment = Segment.of(graph, graph.outputs)
    outputs = segment.forward(given) if outputs is None else outputs
    roundings = plan.roundings.values()
    longest = (max((getattr(step, name) for step in roundings), default=1) for name in ("length", "pooled"))
    rounding = Rounding(plan.epsilon, False, *longest)

    def worst(runs: list[Sequence[Array]], exact: Sequence[Array]) -> Distance:
        distances = []
        for ours, theirs in plan.pairing.outputs.items():
            keras, value = run.tensors[run.outputs[ours]], plan.pairing.graph.outputs[theirs]
            layout = replace(plan.anchors[value].arrangement, keras_shape=keras.shape)
            if keras.size != outputs[theirs].size:
                return Distance(float("inf"), float("inf"))
            found = judge(keras, [layout.to_keras(r[theirs]) for r in runs], layout.to_keras(exact[theirs]), rounding)
            error = judge(keras, [], layout.to_keras(outputs[theirs]), rounding)
            # Code that overflows in float32 is at fault on the user's data, but not on a far probe.
            overflows = error.multiple == float("inf") and not run.draws
            multiple = error.multiple if overflows else found.multiple / _AGREEMENT
            distances.append(replace(found, error=error.error, multiple=multiple))
        return replace(max(distances, key=lambda d: d.multiple), error=max(d.error for d in distances))

    if (distance := worst([], outputs)).agrees or not careful:  # the measured floor could only be higher
        return distance
    try:
        exact = segment.forward(given, precise=True)
    except CannotRun:
        exact = list(outputs)
    runs = [outputs]
    if not worst(runs, exact).agrees:
        absolute = {value for value, step in plan.roundings.items() if step.absolute}
        runs += [segment.forward(given, jitter=Jitter(seed, absolute)) for seed in range(JITTERS)]
    return worst(runs, exact)
