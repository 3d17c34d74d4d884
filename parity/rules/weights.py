"""PyTorch tensors that keep their own values, and do not hold Keras's: which they are, and why."""

from collections.abc import Iterator

import numpy as np

from parity.matching.binders.operands import REORDERED
from parity.matching.connect import Connection
from parity.matching.links import Link
from parity.measure.floor import epsilon_of, is_copy, is_same_table
from parity.recording.data import Array
from parity.rules.draft import Draft


def not_copied(connection: Connection) -> Iterator[Draft]:
    """For `weights="own"`: every paired tensor must be Keras's weight already."""
    pairing, model = connection.pairing, connection.model
    links = [(step, link) for step, binding in sorted(pairing.bindings.items()) for link in binding.links]
    held = ((step, link) for step, link in links if not link.only and link.slot.tensor in model.tensors)
    wrong = [(step, link) for step, link in held if not _holds(connection, link)]
    for step, link in wrong:
        name, path = link.slot.tensor, connection.outline.weights[link.weight].path
        rule, what = _reason(connection, link, [other for _, other in wrong if other is not link])
        expected = link.to_torch(connection.recording.weight(link.weight))
        values, measured = _worst(expected, link.slot.pick(model.own(name)))
        advice = f"copy {path} into {name} ({link.how}), or use parity convert"
        yield Draft(rule, f"{name} {what}", advice, *values, step, pairing.op_of(step), measured=measured)


def unsaved(connection: Connection) -> Iterator[Draft]:
    """A buffer that no state dict carries must hold Keras's values already."""
    model, pairing, copied = connection.model, connection.pairing, connection.in_torch(connection.recording.weight)
    for step, binding in pairing.bindings.items():
        for name in dict.fromkeys([*(link.slot.tensor for link in binding.links), *binding.fills]):
            if name in model.unsaved and not is_same_table(copied(name), model.own(name), epsilon_of(model.precision)):
                values, measured = _worst(copied(name), model.own(name))
                message = (
                    f"the buffer {name} differs from Keras's weight, and with persistent=False no state dict holds it"
                )
                advice = "compute it as Keras does, or remove persistent=False so that it is copied"
                yield Draft("unsaved-buffer", message, advice, *values, step, pairing.op_of(step), measured=measured)


def _equal(connection: Connection, keras: Array, torch: Array) -> bool:
    return is_copy(keras, torch, epsilon_of(connection.outline.precision, connection.model.precision))


def _holds(connection: Connection, link: Link) -> bool:
    """Whether a tensor holds its weight. PyTorch may split a sum over two biases, or fold one into a mean."""
    model, weights, keras = connection.model, connection.pairing.map, connection.recording.weight
    links = weights.by_weight[link.weight]
    if any(other.only == "to keras" for other in links) and all(other.slot.tensor in model.tensors for other in links):
        expected = keras(link.weight)
        return _equal(connection, expected, weights.keras_weight(link.weight, expected.shape, model.own))
    name = link.slot.tensor
    return _equal(connection, link.slot.pick(connection.in_torch(keras)(name)), link.slot.pick(model.own(name)))


def _reason(connection: Connection, link: Link, others: list[Link]) -> tuple[str, str]:
    """The rule, and the rest of a sentence about the tensor. `others` are the other links that do not hold."""
    weights, values = connection.outline.weights, connection.recording.weight
    path, keras = weights[link.weight].path, link.to_torch(values(link.weight))
    torch = link.slot.pick(connection.model.own(link.slot.tensor))
    if not weights[link.weight].trainable and not np.ptp(torch) and torch.flat[0] in (0, 1):
        return "weight-not-copied", f"still has its initial value: the statistics in {path} were not copied"
    if _equal(connection, keras, torch):
        return "weight-value", f"is {path}, but PyTorch adds a second bias to it, which should be zero"
    if _equal(connection, np.sort(keras, axis=None), np.sort(torch, axis=None)):
        return "weight-layout", f"has the values of {path} in another order: {_order(link, values(link.weight), torch)}"
    for other in others:
        if other.slot.size == link.slot.size and _equal(connection, other.to_torch(values(other.weight)), torch):
            return "weight-swapped", f"holds {weights[other.weight].path}, not {path}: they were swapped"
    return "weight-value", f"differs from {path}: it was not copied, or has changed since"


def _order(link: Link, keras: Array, torch: Array) -> str:
    if keras.size == torch.size and np.allclose(keras.ravel(), torch.ravel()):
        return "it was not transposed"
    if REORDERED in link.how:
        return "PyTorch flattens channels first, and the rows were not reordered for that"
    return "the gates were not reordered" if "gates" in link.how else "its axes were permuted wrongly"


def _worst(keras: Array, torch: Array) -> tuple[tuple[str, str], str]:
    """The two values that are furthest apart, and the same in words."""
    worst = int(np.nan_to_num(np.abs(keras - torch), nan=np.inf).argmax())
    values, where = (f"{keras.flat[worst]:.7g}", f"{torch.flat[worst]:.7g}"), np.unravel_index(worst, keras.shape)
    return values, f"worst at {list(map(int, where))}: keras {values[0]}, torch {values[1]}"
