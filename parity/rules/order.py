"""Layers that both sides have, but in another order."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.layers import family_of_operation
from parity.layers.norms import Norm
from parity.layers.pooling import Pooling
from parity.layers.step import Step
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft


def swapped_layers(difference: StepDifference) -> Iterator[Draft]:
    """A norm and a pooling. The order does not matter for a maximum, until a scale turns negative."""
    for (index, _), (pooling, _) in itertools.product(difference.steps(Norm), difference.steps(Pooling)):
        if (op := difference.plan.pairing.op_of(index)) is None:
            continue
        before = difference.graph.between(op.inputs, difference.plan.anchors.keys() - set(op.inputs))[0]
        is_pooled = any(issubclass(family_of_operation(difference.graph.ops[n].kind), Pooling) for n in before)
        if is_pooled == (index < pooling) and (is_pooled or difference.ops_of(Pooling)):
            keras, torch = ["the norm, then the pooling", "the pooling, then the norm"][:: 1 if is_pooled else -1]
            message = f"the layers are in another order: Keras applies {keras}, and PyTorch {torch}"
            yield difference.draft("layer-order", message, f"apply {keras}", keras, torch, step=index, op=op)


def merge_moved_activations(drafts: Sequence[Draft], steps: Sequence[Step]) -> list[Draft]:
    """Merge two findings: an activation that is missing before a norm and extra after it is in the wrong place."""
    result = list(drafts)
    moved = (d for d in drafts if d.rule in ("missing-activation", "extra-activation") and d.step is not None)
    for first, second in itertools.pairwise(sorted(moved, key=lambda draft: draft.step or 0)):
        between = [step for step in steps[(first.step or 0) + 1 : (second.step or 0) + 1] if step.weights]
        is_swapped = (str(first.keras), str(first.torch)) == (str(second.torch), str(second.keras))
        if is_swapped and len(between) == 1 and isinstance(between[0], Norm) and any(d is first for d in result):
            is_first_in_keras = first.rule == "missing-activation"
            name = first.keras if is_first_in_keras else first.torch
            keras, torch = [f"{name}, then the norm", f"the norm, then {name}"][:: 1 if is_first_in_keras else -1]
            message = f"the layers are in another order: Keras applies {keras}, and PyTorch {torch}"
            merged = replace(first, rule="layer-order", message=message, fix=f"apply {keras}", keras=keras, torch=torch)
            result = [merged, *(draft for draft in result if draft is not first and draft is not second)]
    return result
