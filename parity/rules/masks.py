"""Recognise a mask, and ids that only PyTorch treats as padding."""

from collections.abc import Iterator

import numpy as np

from parity.program.nodes import leaves
from parity.program.thresholds import COMPARISONS
from parity.recording.data import Array
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft

_HIDING = -1e3  # a softmax gives nothing to a score that is this far down


def is_mask(array: Array) -> bool:
    """Whether an array holds only yes and no: as truth values, as ones and zeros, or as what is added to scores."""
    return array.dtype.kind in "biuf" and bool(np.isin(array, (0, 1)).all() or ((array == 0) | (array < _HIDING)).all())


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
