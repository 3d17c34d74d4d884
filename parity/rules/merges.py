"""The code between layers: shortcuts, merges, and values that come from the wrong place or in the wrong order."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.layers.merging import Concatenation
from parity.layers.moves import RESHAPES, TRANSPOSES
from parity.matching.arrangement import permutations
from parity.program.edits import Expression, Fix
from parity.program.graph import Graph
from parity.rules.difference import StepDifference, tried_in_turn
from parity.rules.draft import Draft
from parity.rules.masks import is_mask
from parity.rules.operations import at_call
from parity.rules.places import escaped, name_of

_MOST_PLACES = 16  # at which one tensor is tried
_MOST_ORDERS = 120  # all the orders of five parts


@dataclass(frozen=True)
class _Place:
    """A value in the segment, and the Keras tensor that it holds."""

    value: int
    tensor: int


@dataclass(frozen=True)
class _Reorder(Fix):
    op: int
    order: tuple[int, ...]

    def apply(self, graph: Graph) -> None:
        op = graph.ops[self.op]
        graph.ops[self.op] = replace(op, args=([op.args[0][part] for part in self.order], *op.args[1:]))

    def __str__(self) -> str:
        return f"concatenate PyTorch's parts in the order {list(self.order)}"


@tried_in_turn
def shortcut(difference: StepDifference) -> Iterator[Draft]:
    """A residual addition, or a mask that is added to attention scores, that only Keras has."""
    for place, tensor, other, x in _unused(difference):
        if tensor == difference.tensor:
            continue
        step = next((index for index in difference.region if tensor in difference.plan.steps[index].inputs), None)
        rule, what, role = "missing-shortcut", "shortcut", "as a shortcut (a residual addition)"
        if is_mask(difference.tensors[tensor]):
            rule, what, role = "attention-mask", "mask", "as a mask"
        message = f"Keras adds {name_of(difference.plan, tensor)} here {role}, and PyTorch does not"
        addition = Expression(f"out + {x}", {"out": place.value, "x": other})
        fix = difference.replacing(place.value, addition, f"add the {what}: out = {{}}")
        before = difference.graph.producer(place.value)
        op = before and before.as_tap(place.value)
        yield difference.draft(rule, message, fix, "out + x", "out", step=step, op=op)


@tried_in_turn
def concatenation(difference: StepDifference) -> Iterator[Draft]:
    """The right values, joined in another order."""
    step = next((index for index, _ in difference.steps(Concatenation)), None)
    for index, op in difference.ops_of(Concatenation):
        orders = itertools.permutations(range(len(op.args[0]) if op.args else 0))
        for order in itertools.islice(orders, 1, _MOST_ORDERS):
            message, values = "the same parts are concatenated in another order", (list(order), sorted(order))
            yield difference.draft("concatenation-order", message, _Reorder(index, order), *values, step=step, op=op)


@tried_in_turn
def wrong_input(difference: StepDifference) -> Iterator[Draft]:
    """PyTorch has the value that Keras uses here, but uses another."""
    for place, tensor, other, x in _unused(difference):
        keras, torch = name_of(difference.plan, tensor), name_of(difference.plan, place.tensor)
        is_result = tensor == difference.tensor
        if is_result and difference.value in difference.graph.outputs:
            step, message = None, f"Keras returns {keras} here, and PyTorch returns {torch}"
        else:
            step = next(iter(difference.plan.flow.users[tensor][-1:]), None) if is_result else None
            message = (
                f"Keras takes {keras} here, and PyTorch takes {torch}, so a shortcut or a layer is connected to"
                " another place"
            )
        wording = ("use " if x == "x" else "use {}, where x is ") + escaped(keras)
        fix = difference.replacing(place.value, Expression(x, {"x": other}), wording)
        user = next((op for op in difference.ops.values() if place.value in op.inputs), None)
        yield difference.draft(
            "wrong-input", message, fix, keras, torch, step=step, op=user and at_call(user, place.value)
        )


def rearranged(difference: StepDifference) -> Iterator[Draft]:
    if not difference.is_rearranged:
        return
    message = (
        "the values are the same, but in another order: a reshape stands where a transpose is needed, or the axes"
        " differ"
    )
    advice = "permute the axes into Keras's order, with channels last, before the reshape or view"
    arrays = map(np.atleast_1d, (difference.expected, difference.result))
    if not difference.equal(*(np.sort(array.reshape(len(array), -1)) for array in arrays)):
        message += ". It mixes the rows of the batch"
        advice = "transpose the batch axis to the front before the reshape or view"
    op = next((op for _, op in difference.ops_named("view", "reshape", "perm", "transp")), None)
    yield difference.draft("value-order", message, advice, op=op)


def _unused(difference: StepDifference) -> Iterator[tuple[_Place, int, int, str]]:
    """The tensors that Keras uses here and PyTorch does not, though it has them elsewhere.

    Each comes as a place where it could go, the tensor, a value that holds it, and the code that gives that value
    the shape of the place.
    """
    anchors, values = difference.plan.anchors, difference.graph.values
    used = {anchors[start].tensor for start in difference.starts}
    wanted = [*(t for index in difference.region for t in difference.plan.steps[index].inputs), difference.tensor]
    for tensor in (tensor for tensor in dict.fromkeys(wanted) if tensor not in used):
        holders = sorted(v for v, anchor in anchors.items() if anchor.tensor == tensor and v != difference.value)
        options = [
            (place, tensor, other, "x" if list(axes) == sorted(axes) else f"x.permute{axes}")
            for place, other in itertools.product(_places(difference), holders)
            for axes in permutations(values[other].shape, values[place.value].shape, exact=True)
            if tuple(values[other].shape[axis] for axis in axes) == values[place.value].shape
        ]
        yield from sorted(options, key=lambda option: option[3] != "x")[:_MOST_PLACES]


def _places(difference: StepDifference) -> list[_Place]:
    """The starts, and the values that are only a start in another shape, which may be all that the user's code sees."""
    tensors = {start: difference.plan.anchors[start].tensor for start in difference.starts}
    for op in difference.ops.values():
        if op.kind in TRANSPOSES | RESHAPES and op.inputs[0] in tensors:
            tensors[op.outputs[0]] = tensors[op.inputs[0]]
    return [_Place(value, tensor) for value, tensor in tensors.items()]
