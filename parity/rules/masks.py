"""Ids that only PyTorch treats as padding."""

from collections.abc import Iterator

from parity.program.nodes import leaves
from parity.program.thresholds import COMPARISONS
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft


def only_in_torch(difference: StepDifference) -> Iterator[Draft]:
    values, steps = difference.graph.values, [difference.plan.steps[index] for index in difference.region]
    if any(step.is_masked or not COMPARISONS.isdisjoint(step.description) for step in steps):
        return
    for op in (op for op in difference.ops.values() if op.kind in COMPARISONS and len(op.inputs) == 1):
        if values[op.inputs[0]].varies and not values[op.inputs[0]].floating:
            number = next(leaves((op.args, op.kwargs), int), 0)
            message = f"PyTorch makes a mask by comparing the ids with {number}, and no mask reaches this step in Keras"
            advice = "treat that id like any other; or mask it in Keras too, as mask_zero=True does"
            yield difference.draft("mask", message, advice, "not masked", "masked", op=op)
            return
