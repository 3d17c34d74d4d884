"""With `weights="own"`: which PyTorch tensor is not Keras's weight, and how it came to be wrong."""

from collections.abc import Iterator

import numpy as np

from parity.checks.connect import Connection
from parity.checks.floor import EPSILON, EPSILONS
from parity.pairing.layouts.operands import REORDERED
from parity.pairing.links import Link
from parity.recording.data import Array
from parity.rules.fault import Cause


def causes(connection: Connection) -> Iterator[Cause]:
    pairing, model, outline, keras = (
        connection.pairing,
        connection.model,
        connection.outline,
        connection.recording.weight,
    )
    epsilon = 4 * max(EPSILONS.get(name, EPSILON) for name in (outline.precision, model.precision))

    def close(first: Array, second: Array) -> bool:
        return first.size == second.size and np.allclose(
            first.ravel(), second.ravel(), epsilon, epsilon / 4 * np.abs(first).mean()
        )

    def is_right(link: Link) -> bool:
        """Either way will do: PyTorch may split a sum over two biases, or fold one into a mean."""
        theirs = link.slot.pick(model.own(link.slot.tensor))
        others = [other for other in pairing.map.by_weight[link.weight] if other.only == "to keras"]
        if others and all(other.slot.tensor in model.tensors for other in pairing.map.by_weight[link.weight]):
            return close(keras(link.weight), pairing.map.keras_weight(link.weight, keras(link.weight).shape, model.own))
        return close(link.slot.pick(connection.in_torch(keras)(link.slot.tensor)), theirs)

    links = [(step, link) for step, binding in sorted(pairing.bindings.items()) for link in binding.links]
    wrong = [
        (step, link)
        for step, link in links
        if not link.only and link.slot.tensor in model.tensors and not is_right(link)
    ]
    for step, link in wrong:
        weight, name = outline.weights[link.weight], link.slot.tensor
        ours, theirs = link.to_torch(keras(link.weight)), link.slot.pick(model.own(name))
        rivals = (other for _, other in wrong if other is not link and other.slot.size == link.slot.size)
        fix = f"copy {weight.path} into {name} ({link.how}), or use parity convert"
        if weight.name.endswith(("mean", "variance")) and np.ptp(theirs) == 0 and theirs.flat[0] in (0, 1):
            rule, what = (
                "weight-not-copied",
                f"still has its initial value: the statistics in {weight.path} were not copied",
            )
        elif close(ours, theirs):
            rule, what = "weight-value", f"is {weight.path}, but PyTorch adds a second bias to it, which should be zero"
        elif close(np.sort(ours, axis=None), np.sort(theirs, axis=None)):
            rule, what = (
                "weight-layout",
                f"has the values of {weight.path} in another order: {_order(link, keras(link.weight), theirs)}",
            )
        elif other := next((other for other in rivals if close(other.to_torch(keras(other.weight)), theirs)), None):
            rule, what = (
                "weight-swapped",
                f"holds {outline.weights[other.weight].path}, not {weight.path}: they were swapped",
            )
        else:
            rule, what = "weight-value", f"differs from {weight.path}: it was not copied, or has changed since"
        worst = int(np.nan_to_num(np.abs(ours - theirs), nan=np.inf).argmax())
        values = f"{ours.flat[worst]:.7g}", f"{theirs.flat[worst]:.7g}"
        measured = (
            f"worst at {list(map(int, np.unravel_index(worst, ours.shape)))}: keras {values[0]}, torch {values[1]}"
        )
        place = pairing.graph.ops[pairing.bindings[step].sites[0].op].place
        yield Cause(rule, step, place, f"{name} {what}", fix, False, *values, measured)


def _order(link: Link, keras: Array, theirs: Array) -> str:
    if keras.size == theirs.size and np.allclose(keras.ravel(), theirs.ravel()):
        return "it was not transposed"
    if REORDERED in link.how:
        return "PyTorch flattens channels first, and the rows were not reordered for that"
    return "the gates were not reordered" if "gates" in link.how else "its axes were permuted wrongly"
