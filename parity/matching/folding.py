"""Accept a bias that only one side has, where a batch norm follows.

Such a bias only shifts the norm's mean: (x + b) - m = x - (m - b). So it is folded into that mean.
"""

from dataclasses import replace

from parity.layers.norms import BatchNorm, Norm
from parity.layers.stepped import SteppedPass
from parity.matching.binding import Pairing
from parity.matching.differences import ExtraOperand, FoldedBias, MissingOperand
from parity.matching.links import Link, WeightMap, whole
from parity.program.edits import SetArguments, edited


def fold_biases(pairing: Pairing, run: SteppedPass) -> Pairing:
    """The pairing in which each such bias is no longer a difference. The layer before the norm loses its anchor."""
    links, fills, graph = pairing.map.links(), dict(pairing.map.fills), pairing.graph
    edits, differences, folded = list(pairing.edits), list(pairing.differences), set()
    for position, difference in enumerate(pairing.differences):
        if not isinstance(difference, MissingOperand | ExtraOperand) or difference.what != "bias":
            continue
        if (mean := _following_mean(pairing, run, difference)) is None:
            continue
        if isinstance(difference, ExtraOperand):
            slot = difference.slots[0]
            links.append(Link(mean.weight, whole, slot, "zero; folded into the mean on the way back", "to keras", -1))
            del fills[slot.tensor]
        elif difference.supply:
            supplied = pairing.map.by_weight[difference.weight][0]
            links.remove(supplied)
            links.append(Link(supplied.weight, supplied.pick, mean.slot, "subtracted from the mean", "to torch", -1))
            edits = [edit for edit in edits if edit is not difference.supply]
            graph = edited(graph, [SetArguments(difference.supply.index, {"bias": None})])
        else:
            continue
        differences[position] = FoldedBias(step=difference.step, site=difference.site)
        folded.add(run.steps[difference.step or 0].outputs[0])
    if not folded:
        return pairing
    anchors = {value: anchor for value, anchor in pairing.anchors.items() if anchor.tensor not in folded}
    return replace(
        pairing, graph=graph, edits=edits, map=WeightMap(links, fills), anchors=anchors, differences=differences
    )


def _following_mean(pairing: Pairing, run: SteppedPass, difference: MissingOperand | ExtraOperand) -> Link | None:
    """The link of a batch norm's mean, if that norm is all that takes the step's output."""
    assert difference.step is not None and difference.site is not None
    step, binding = run.steps[difference.step], pairing.bindings[difference.step]
    users = run.flow.users[step.outputs[0]]
    if len(users) != 1 or step.outputs[0] in run.outputs or isinstance(step, Norm):
        return None
    norm = run.steps[users[0]]
    if not isinstance(norm, BatchNorm) or users[0] not in pairing.bindings or difference.site.output != binding.output:
        return None
    return next(iter(pairing.map.by_weight.get(norm.weights["mean"], ())), None)
