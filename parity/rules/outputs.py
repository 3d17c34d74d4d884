"""An output that PyTorch lacks, or has in another shape."""

from collections.abc import Iterator
from dataclasses import replace

from parity.matching.arrangement import Anchor, Arrangement, channels_at
from parity.matching.layouts import is_convolutional
from parity.measure.passes import Passes
from parity.measure.plan import Plan
from parity.measure.replay import Replay
from parity.measure.whole_call import OTHER_SHAPES
from parity.program.edits import SetArguments
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.guard import attempted
from parity.rules.parting import naming, search

_ELEMENTWISE = ("add", "sub", "mul", "div")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "prod", "logsumexp", "norm")


def missing(replay: Replay, tensor: int) -> Draft:
    counts = len(replay.run.outputs), len(replay.graph.outputs)
    message = f"Keras returns {counts[0]} outputs, and PyTorch returns {counts[1]}"
    return Draft("output-count", message, "return every output", *counts, step=replay.plan.flow.producer.get(tensor))


def as_if_anchored(difference: StepDifference) -> StepDifference:
    """The difference at an output of another shape, under a plan in which fixes can be tried on it."""
    plan, shape, value = difference.plan, difference.expected.shape, difference.value
    axes = channels_at(1, len(shape)) if is_convolutional(difference.graph) else tuple(range(len(shape)))
    anchor = Anchor(difference.tensor, Arrangement(shape, axes, difference.graph.values[value].shape))
    plan = Plan(replace(plan.pairing, anchors={**plan.anchors, value: anchor}), plan.run, plan.outline, plan.epsilon)
    replay = replace(difference.replay, plan=plan)
    return StepDifference(replay, value, difference.tensor, OTHER_SHAPES, difference.keras_weight, Passes(plan))


def other_shape(difference: StepDifference) -> list[Draft]:
    keras, torch = difference.expected.shape, difference.graph.values[difference.value].shape
    message = f"the output has the shape {keras} in Keras, and {torch} in PyTorch"
    draft = replace(difference.draft("output-shape", message, "return the same shape", keras, torch), measured=None)
    mends = attempted(search.mend, difference)
    found = [replace(draft, message=f"{message}: {mend.message}", fix=mend.fix, op=mend.op) for mend in mends]
    found = found or attempted(_dropped_axis, difference, draft)
    return found or attempted(naming.marked, difference, draft) or [draft]


def _dropped_axis(difference: StepDifference, draft: Draft) -> Iterator[Draft]:
    """A sum without its axis has the shape (n,), and broadcasts against (n, 1) to (n, n)."""
    graph, values = difference.graph, difference.graph.values
    for op in (op for op in difference.ops.values() if len(op.inputs) == 2 and op.kind in _ELEMENTWISE):
        short, long = sorted(op.inputs, key=lambda value: len(values[value].shape))
        if values[short].size == values[long].size < values[op.outputs[0]].size:
            sums = (n for n in graph.between([short])[0] if graph.ops[n].kind in _REDUCTIONS)
            if (index := max(sums, default=None)) is not None:
                shapes = f"{values[short].shape} is broadcast against {values[long].shape}"
                message = f"{draft.message}: the {graph.ops[index].kind} drops its axis, so {shapes}"
                yield replace(draft, message=message, fix=SetArguments(index, {"keepdim": True}), op=graph.ops[index])
                return
