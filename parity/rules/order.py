"""Layers that both sides have, but in another order."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from parity.layers.norms import Norm
from parity.layers.pooling import Pooling
from parity.layers.step import Step
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.operations import is_of


def swapped_layers(difference: StepDifference) -> Iterator[Draft]:
    """A norm and a pooling. The order does not matter for a maximum, until a scale turns negative."""
    for (index, _), (pooling, _) in itertools.product(difference.steps(Norm), difference.steps(Pooling)):
        if (op := difference.plan.pairing.op_of(index)) is None:
            continue
        before = difference.graph.between(op.inputs, difference.plan.anchors.keys() - set(op.inputs))[0]
        is_pooled = any(is_of(difference.graph.ops[n], Pooling) for n in before)
        if is_pooled == (index < pooling) and (is_pooled or difference.ops_of(Pooling)):
            first, second = ("the norm", "the pooling") if is_pooled else ("the pooling", "the norm")
            yield difference.draft(**_other_order(first, second), step=index, op=op)


def merge_moved_activations(drafts: Sequence[Draft], steps: Sequence[Step]) -> list[Draft]:
    """Merge two findings: an activation that is missing before a norm and extra after it is in the wrong place."""
    result = list(drafts)
    moved = (d for d in drafts if d.rule in ("missing-activation", "extra-activation") and d.step is not None)
    for first, second in itertools.pairwise(sorted(moved, key=lambda draft: draft.step or 0)):
        between = [step for step in steps[(first.step or 0) + 1 : (second.step or 0) + 1] if step.weights]
        is_swapped = (str(first.keras), str(first.torch)) == (str(second.torch), str(second.keras))
        if is_swapped and len(between) == 1 and isinstance(between[0], Norm) and any(d is first for d in result):
            is_missing_first = first.rule == "missing-activation"
            in_keras = (first.keras, "the norm") if is_missing_first else ("the norm", first.torch)
            merged = replace(first, **_other_order(*in_keras))
            result = [merged, *(draft for draft in result if draft is not first and draft is not second)]
    return result


def _other_order(first: object, second: object) -> dict[str, Any]:
    """The fields of a draft for two layers that Keras applies in this order, and PyTorch in the other."""
    keras, torch = f"{first}, then {second}", f"{second}, then {first}"
    message = f"the layers are in another order: Keras applies {keras}, and PyTorch {torch}"
    return {"rule": "layer-order", "message": message, "fix": f"apply {keras}", "keras": keras, "torch": torch}
