"""Padding that is not next to its window, with other amounts, in another mode or at another place.

Zeros that are added before `x * 2 - 1` become -1, and those that are added after it stay zero. The amounts are right
then, so to compare them at the convolution alone would call for a second padding.
"""

from collections.abc import Iterator
from itertools import islice, product

from parity.layers.moves import ZeroPadding
from parity.layers.window import Windowed
from parity.program.edits import Expression, Fix, InTurn, Remove, Rewire, SetArguments
from parity.program.graph import Op
from parity.rules.difference import StepDifference, tried_in_turn
from parity.rules.draft import Draft
from parity.rules.operations import is_of
from parity.rules.places import escaped, name_of_value
from parity.rules.windows import for_pad

_MOST_PLACES = 8  # at which one padding is tried
_MIRRORS = {"reflect": "reflect", "symmetric": "replicate"}  # the second two are equal for a border of one


@tried_in_turn
def moved_padding(difference: StepDifference) -> Iterator[Draft]:
    """Take each padding out, and try it on each value near it."""
    for index, removal, code in _paddings(difference):
        op = difference.ops[index]
        for value in islice(_values_near(difference, op), _MOST_PLACES):
            is_later = value > op.inputs[0]
            keras, torch = ("after", "before") if is_later else ("before", "after")
            other = _passed(difference, value, op.inputs[0])
            message = f"the steps are in another order: Keras pads {keras} the {other}, and PyTorch {torch} it"
            name = escaped(name_of_value(difference.plan, difference.graph, value))
            addition = difference.replacing(value, Expression(code, {"x": value}), f"use {{}}, where x is {name}")
            yield difference.draft("layer-order", message, InTurn((removal, addition)), keras, torch, op=op)


@tried_in_turn
def mirrored_padding(difference: StepDifference) -> Iterator[Draft]:
    """Keras's code mirrors the border before a layer, and PyTorch's layer pads by itself, with zeros."""
    for step, node in difference.nodes_named("pad"):
        keras = str(node.kwargs.get("mode")).lower()
        for index, removal, code in _paddings(difference) if keras in _MIRRORS else ():
            op = difference.ops[index]
            if op.kind != "pad":  # the search can give an `F.pad` another mode
                mirrored = Expression(f'{code[:-1]}, mode="{_MIRRORS[keras]}")', {"x": op.inputs[0]})
                fix = InTurn((removal, Rewire(op.inputs[0], (index,), mirrored, "call it on {}")))
                message = f"Keras pads with the mode {keras!r}, and PyTorch with zeros"
                yield difference.draft("padding", message, fix, keras, "zeros", step=step, op=op)


@tried_in_turn
def other_amounts(difference: StepDifference) -> Iterator[Draft]:
    """Give each `F.pad` the amounts of each padding layer."""
    for (step, layer), (index, op) in product(difference.steps(ZeroPadding), difference.ops_named("pad")):
        if op.kind == "pad" and (torch := tuple(op.kwargs["pad"])) != (keras := for_pad(layer.pads)):
            message = f"Keras pads {layer.pads} (before and after each axis), which is {keras} in PyTorch, not {torch}"
            yield difference.draft("padding", message, SetArguments(index, {"pad": keras}), step=step, op=op)


def _paddings(difference: StepDifference) -> Iterator[tuple[int, Fix, str]]:
    """Each operation that pads with a constant, with the fix that stops it and the code that does the same."""
    for index, op in difference.ops.items():
        if op.kind == "pad" and op.kwargs["mode"] == "constant":
            fill = f", value={op.kwargs['value']!r}" if op.kwargs["value"] else ""
            yield index, Remove(index, 0, "the padding"), f"F.pad(x, {tuple(op.kwargs['pad'])}{fill})"
    for _, step in difference.steps(Windowed):
        for index, op in difference.ops_of(type(step)):
            pads = window.torch_pads(op) if (window := step.torch_window(op)) else []
            if any(amounts := for_pad(pads)):
                yield index, SetArguments(index, {"padding": 0}), f"F.pad(x, {amounts})"


def _values_near(difference: StepDifference, op: Op) -> list[int]:
    """The values that could be padded in the place of this operation's input, the nearest first."""
    values, given = difference.graph.values, op.inputs[0]
    made = (each.outputs[0] for each in difference.ops.values() if each.kind != "tap" and not is_of(each, Windowed))
    near = (value for value in (*difference.starts, *made) if value not in (given, op.outputs[0]))
    fitting = (value for value in near if values[value].varies and len(values[value].shape) == len(values[given].shape))
    return sorted((v for v in fitting if _passed(difference, v, given)), key=lambda value: abs(value - given))


def _passed(difference: StepDifference, first: int, second: int) -> str:
    """The names of the operations that make one of two values from the other. It is empty if there are none."""
    earlier, later = sorted((first, second))
    between, starts = difference.graph.between([later], {earlier, *difference.starts})
    kinds = (difference.graph.ops[index].kind for index in sorted(between) if earlier in starts)
    return " and the ".join(dict.fromkeys(kind for kind in kinds if kind not in ("tap", "pad")))
