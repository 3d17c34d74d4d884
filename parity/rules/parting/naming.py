"""The rule and the words for the place where the two sides part."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.layers.moves import MOVES
from parity.program.edits import EachTime, Fix, Remove, SetArguments
from parity.program.graph import Op
from parity.program.nodes import leaves
from parity.program.thresholds import COMPARISONS
from parity.recording.data import Array
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.masks import is_mask
from parity.rules.parting.alignment import Alignment
from parity.rules.parting.changes import Change, plain_name, takes_fractions
from parity.rules.parting.listing import side_by_side
from parity.rules.places import step_before
from parity.torch_side.activations import IDENTITY, identify

_LARGEST_EPSILON = 0.2
_ACTIVATIONS = "relu leaky_relu elu celu selu gelu silu mish tanh sigmoid softplus softsign softmax log_softmax".split()

Words = tuple[str, str]  # the rule and the message


def draft(alignment: Alignment, change: Change) -> Draft:
    difference, op, step = alignment.difference, alignment.graph.ops[change.op], alignment.step
    if change.kind == "extra":
        change, (rule, message) = _extra(alignment, change, op)
        if rule != "extra-shortcut" and alignment.graph.values[op.outputs[0]].varies:
            step = step_before(difference.plan.pairing, difference.replay.run, op.outputs[0])
    else:
        rule, message = _WORDS[change.kind](alignment, change, op)
    if change.kind in ("missing", "code") and _reads_mask(alignment, change):
        is_attention = any("softmax" in node.kind for node in alignment.parted_nodes)
        rule, message = "attention-mask" if is_attention else "mask", f"{message}; Keras applies a mask with that"
    if (
        change.kind in ("missing", "operand", "layout") and op.in_module
    ):  # it is the call that is wrong, and not the module
        op = op.as_tap(op.outputs[0])
    message += side_by_side(alignment, None if change.kind == "missing" else change.op)
    return difference.draft(rule, message, change.fix, change.keras, change.torch, step=step, op=op)


def marked(difference: StepDifference, unexplained: Draft) -> Iterator[Draft]:
    """A finding without a fix, moved to where the two sides part."""
    alignment = Alignment(difference)
    first = alignment.first_op
    message = unexplained.message + side_by_side(alignment, first)
    op = unexplained.op if first is None else alignment.graph.ops[first]
    yield replace(unexplained, message=message, step=alignment.step, op=op)


def _first(fix: Fix) -> Fix:
    return fix.fixes[0] if isinstance(fix, EachTime) else fix


def _reads_mask(alignment: Alignment, change: Change) -> bool:
    """Whether new code brings in a mask that PyTorch did not use here."""
    unused = replace(change, fix=_first(change.fix)).reads - alignment.values.keys()
    masks = (alignment.difference.value_of(value) for value in unused)
    return any(map(is_mask, masks))


def _constant(alignment: Alignment, change: Change, op: Op) -> Words:
    name, keras, torch, fix = plain_name(op), change.keras, change.torch, _first(change.fix)
    argument = f"{next(iter(fix.arguments))}=" if isinstance(fix, SetArguments) else ""
    contrast = f"PyTorch's {name} has {argument}{torch!r} where Keras's result needs {keras!r}"
    if not takes_fractions(op, torch):
        return "different-argument", contrast
    users = [each for each in alignment.difference.ops.values() if op.outputs[0] in each.inputs]
    is_guard = name in ("add", "clamp") and any(plain_name(user) in ("sqrt", "rsqrt") for user in users)
    if (is_guard or argument == "eps=") and isinstance(keras, float) and 0 <= keras < _LARGEST_EPSILON:
        return "norm-epsilon", f"Keras has epsilon={keras:g}, and PyTorch has eps={torch:g}"
    return "constant-factor" if name in ("mul", "div") else "different-constant", contrast


def _function(alignment: Alignment, change: Change, op: Op) -> Words:
    if len(op.inputs) == 2 and plain_name(op) in ("add", "sub", "mul", "div", "maximum", "minimum"):
        return "merge-operation", f"PyTorch merges two values with {change.torch}, and Keras with {change.keras}"
    is_activation = plain_name(op) in _ACTIVATIONS and getattr(alignment.first_node, "kind", "") in _ACTIVATIONS
    rule = "different-activation" if is_activation else "different-operation"
    return rule, f"Keras computes {change.keras} here, and PyTorch {change.torch}"


def _code(alignment: Alignment, change: Change, op: Op) -> Words:
    return "different-operation", f"Keras computes {change.keras} here, and PyTorch {change.torch}"


def _order(alignment: Alignment, change: Change, op: Op) -> Words:
    if plain_name(op) in ("sub", "div"):
        return "merge-operation", f"the operands of PyTorch's {plain_name(op)} are in another order than Keras's"
    rule = "wrong-input" if len(op.inputs) > 1 else "different-argument"
    return rule, f"two arguments of PyTorch's {op.kind} are in the wrong order"


def _layout(alignment: Alignment, change: Change, op: Op) -> Words:
    return "value-order", f"the values that go into the {op.kind} are right, but Keras has their axes in another order"


def _operand(alignment: Alignment, change: Change, op: Op) -> Words:
    return "wrong-input", f"Keras takes {change.keras} here, and PyTorch takes {change.torch}"


def _missing(alignment: Alignment, change: Change, op: Op) -> Words:
    node, message = alignment.first_node, f"Keras computes {change.keras} here, and PyTorch does not"
    if node is None:  # it only changes the order of the values
        return "missing-operation", message
    if node.kind in _ACTIVATIONS:
        return "missing-activation", message
    is_factor = node.kind in ("multiply", "divide") and len(node.inputs) == 1
    return "constant-factor" if is_factor else "missing-operation", message


_WORDS = {
    "constant": _constant,
    "function": _function,
    "code": _code,
    "layout": _layout,
    "order": _order,
    "operand": _operand,
    "missing": _missing,
}


def _extra(alignment: Alignment, change: Change, op: Op) -> tuple[Change, Words]:
    """An operation that only PyTorch has is named by what it does to the value that stays."""
    removal = _first(change.fix)
    assert isinstance(removal, Remove)
    difference, kept, name = alignment.difference, op.inputs[removal.kept], plain_name(op)
    dropped = [value for value in op.inputs if value != kept and alignment.graph.values[value].varies]

    def called(text: str, keras: object, torch: object) -> Change:
        fixes = change.fix.fixes if isinstance(change.fix, EachTime) else ()
        renamed = EachTime(tuple(replace(fix, name=text) for fix in fixes if isinstance(fix, Remove)))
        return replace(change, fix=renamed if fixes else replace(removal, name=text), keras=keras, torch=torch)

    if any(
        alignment.graph.ops[n].kind in COMPARISONS for n in alignment.graph.between(dropped, difference.plan.anchors)[0]
    ):
        return called("the masking", "not masked", "masked"), (
            "mask",
            "PyTorch applies a mask here, and no mask reaches this step in Keras",
        )
    if dropped and name == "add":
        message = "PyTorch adds a shortcut (a residual addition) here, and Keras does not"
        return called("the addition", "out", "out + x"), ("extra-shortcut", message)
    if weight := alignment.graph.values[kept].tensor:
        return change, (
            "extra-operation",
            f"PyTorch applies {op.kind} to {weight}, and Keras uses that weight as it is, with either sign",
        )
    if not dropped and op.kind not in MOVES and kept in alignment.values and op.outputs[0] in alignment.values:
        given, result = alignment.values[kept], alignment.values[op.outputs[0]]
        if name in ("mul", "div", "neg") and (factor := _factor(given, result)):
            message = f"PyTorch multiplies by a constant factor of {factor} here, and Keras does not"
            return called("the factor", 1, factor), ("constant-factor", message)
        bounds = list(leaves((op.args, op.kwargs), (int, float))) if name.startswith(("clamp", "clip")) else []
        function = identify(given, result, difference.numbers)
        if function and function is not IDENTITY and not (len(bounds) == 1 and bounds[0]):  # one bound is a cap
            message = f"PyTorch applies {function} here, and Keras applies nothing"
            return called(function.code, "linear", function), ("extra-activation", message)
    message = f"PyTorch applies {op.kind} here, and Keras does not"
    return change, ("extra-operation", message + ", so the order of an axis is reversed" * (op.kind == "flip"))


def _factor(given: Array, result: Array) -> str | None:
    peak = np.abs(given).argmax()
    return f"{result.flat[peak] / given.flat[peak]:.6g}" if given.flat[peak] else None
