"""Merge two findings into one: an activation that is missing before a norm and extra after it is in the wrong place."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from parity.layers.norms import Norm
from parity.layers.step import Step
from parity.rules.draft import Draft


def merge_moved_activations(drafts: Sequence[Draft], steps: Sequence[Step]) -> list[Draft]:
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
