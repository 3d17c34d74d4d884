"""The rule and the words for the place where the two sides part."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from parity.layers.moves import MOVES
from parity.program.edits import EachTime, Fix, Remove, SetArguments
from parity.program.graph import Op
from parity.program.thresholds import COMPARISONS
from parity.recording.data import Array
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.masks import is_mask, tests_for_padding
from parity.rules.norms import LARGEST_EPSILON, epsilons_in_words
from parity.rules.operations import TESTS, at_call, is_clamp, plain_name
from parity.rules.parting.alignment import Alignment
from parity.rules.parting.candidates import Candidate, takes_fractions
from parity.rules.parting.listing import side_by_side
from parity.rules.places import step_before
from parity.torch_side.activations import IDENTITY, identify

_ACTIVATIONS = "relu leaky_relu elu celu selu gelu silu mish tanh sigmoid softplus softsign softmax log_softmax".split()

Words = tuple[str, str]  # the rule and the message


def draft(alignment: Alignment, candidate: Candidate) -> Draft:
    difference, op, step = alignment.difference, alignment.graph.ops[candidate.op], alignment.step
    if candidate.kind == "extra":
        candidate, (rule, message) = _extra(alignment, candidate, op)
        if rule != "extra-shortcut" and alignment.graph.values[op.outputs[0]].varies:
            step = step_before(difference.plan.pairing, difference.replay.run, op.outputs[0])
    else:
        rule, message = _WORDS[candidate.kind](alignment, candidate, op)
    if candidate.kind in ("missing", "code") and _reads_mask(alignment, candidate):
        is_attention = any("softmax" in node.kind for node in alignment.parted_nodes)
        rule, message = "attention-mask" if is_attention else "mask", f"{message}; Keras applies a mask with that"
    if candidate.kind in ("constant", "function") and tests_for_padding(difference, op):
        rule, message = "mask", f"the masks are made by different tests: {message}"
    if candidate.kind in ("missing", "operand", "layout"):
        op = at_call(op, op.outputs[0])
    message += side_by_side(alignment, None if candidate.kind == "missing" else candidate.op)
    return difference.draft(rule, message, candidate.fix, candidate.keras, candidate.torch, step=step, op=op)


def marked(difference: StepDifference, unexplained: Draft) -> Iterator[Draft]:
    """A finding without a fix, moved to where the two sides part."""
    alignment = Alignment(difference)
    first = alignment.first_op
    message = unexplained.message + side_by_side(alignment, first)
    op = unexplained.op if first is None else alignment.graph.ops[first]
    yield replace(unexplained, message=message, step=alignment.step, op=op)


def _first(fix: Fix) -> Fix:
    return fix.fixes[0] if isinstance(fix, EachTime) else fix


def _reads_mask(alignment: Alignment, candidate: Candidate) -> bool:
    """Whether new code brings in a mask that PyTorch did not use here."""
    unused = replace(candidate, fix=_first(candidate.fix)).reads - alignment.values.keys()
    masks = (alignment.difference.value_of(value) for value in unused)
    return any(map(is_mask, masks))


def _constant(alignment: Alignment, candidate: Candidate, op: Op) -> Words:
    name, keras, torch, fix = plain_name(op), candidate.keras, candidate.torch, _first(candidate.fix)
    argument = f"{next(iter(fix.arguments))}=" if isinstance(fix, SetArguments) else ""
    contrast = f"PyTorch's {name} has {argument}{torch!r} where Keras's result needs {keras!r}"
    if not takes_fractions(op, torch):
        return "different-argument", contrast
    users = [each for each in alignment.difference.ops.values() if op.outputs[0] in each.inputs]
    is_guard = name in ("add", "clamp") and any(plain_name(user) in ("sqrt", "rsqrt") for user in users)
    if (is_guard or argument == "eps=") and isinstance(keras, float) and 0 <= keras < LARGEST_EPSILON:
        return "norm-epsilon", epsilons_in_words(keras, cast(float, torch))
    return "constant-factor" if name in ("mul", "div") else "different-constant", contrast


def _function(alignment: Alignment, candidate: Candidate, op: Op) -> Words:
    if len(op.inputs) == 2 and plain_name(op) in ("add", "sub", "mul", "div", "maximum", "minimum"):
        return "merge-operation", f"PyTorch merges two values with {candidate.torch}, and Keras with {candidate.keras}"
    if op.kind in TESTS and candidate.keras in TESTS:
        keras = TESTS[str(candidate.keras)]
        return "different-operation", f"Keras compares with {keras} here, and PyTorch with {TESTS[op.kind]}"
    is_activation = plain_name(op) in _ACTIVATIONS and getattr(alignment.first_node, "kind", "") in _ACTIVATIONS
    rule, message = _code(alignment, candidate, op)
    return "different-activation" if is_activation else rule, message


def _code(alignment: Alignment, candidate: Candidate, op: Op) -> Words:
    return "different-operation", f"Keras computes {candidate.keras} here, and PyTorch {candidate.torch}"


def _order(alignment: Alignment, candidate: Candidate, op: Op) -> Words:
    if plain_name(op) in ("sub", "div"):
        return "merge-operation", f"the operands of PyTorch's {plain_name(op)} are in another order than Keras's"
    rule = "wrong-input" if len(op.inputs) > 1 else "different-argument"
    return rule, f"two arguments of PyTorch's {op.kind} are in the wrong order"


def _layout(alignment: Alignment, candidate: Candidate, op: Op) -> Words:
    return "value-order", f"the values that go into the {op.kind} are right, but Keras has their axes in another order"


def _operand(alignment: Alignment, candidate: Candidate, op: Op) -> Words:
    return "wrong-input", f"Keras takes {candidate.keras} here, and PyTorch takes {candidate.torch}"


def _missing(alignment: Alignment, candidate: Candidate, op: Op) -> Words:
    node, message = alignment.first_node, f"Keras computes {candidate.keras} here, and PyTorch does not"
    if node is None:  # it only changes the order of the values
        return "missing-operation", message
    if node.kind in _ACTIVATIONS:
        return "missing-activation", message
    is_factor = node.kind in ("multiply", "divide") and len(replace(candidate, fix=_first(candidate.fix)).reads) == 1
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


def _extra(alignment: Alignment, candidate: Candidate, op: Op) -> tuple[Candidate, Words]:
    """An operation that only PyTorch has is named by what it does to the value that stays."""
    removal = _first(candidate.fix)
    assert isinstance(removal, Remove)
    difference, kept, name = alignment.difference, op.inputs[removal.kept], plain_name(op)
    dropped = [value for value in op.inputs if value != kept and alignment.graph.values[value].varies]

    def called(text: str, keras: object, torch: object) -> Candidate:
        fixes = candidate.fix.fixes if isinstance(candidate.fix, EachTime) else ()
        renamed = EachTime(tuple(replace(fix, name=text) for fix in fixes if isinstance(fix, Remove)))
        return replace(candidate, fix=renamed if fixes else replace(removal, name=text), keras=keras, torch=torch)

    behind_dropped = alignment.graph.between(dropped, difference.plan.anchors)[0]
    if any(alignment.graph.ops[index].kind in COMPARISONS for index in behind_dropped):
        message = "PyTorch applies a mask here, and no mask reaches this step in Keras"
        return called("the masking", "not masked", "masked"), ("mask", message)
    if dropped and name == "add":
        message = "PyTorch adds a shortcut (a residual addition) here, and Keras does not"
        return called("the addition", "out", "out + x"), ("extra-shortcut", message)
    if weight := alignment.graph.values[kept].tensor:
        message = f"PyTorch applies {op.kind} to {weight}, and Keras uses that weight as it is, with either sign"
        return candidate, ("extra-operation", message)
    if not dropped and op.kind not in MOVES and kept in alignment.values and op.outputs[0] in alignment.values:
        given, result = alignment.values[kept], alignment.values[op.outputs[0]]
        if name in ("mul", "div", "neg") and (factor := _factor(given, result)):
            message = f"PyTorch multiplies by a constant factor of {factor} here, and Keras does not"
            return called("the factor", 1, factor), ("constant-factor", message)
        function = identify(given, result, difference.numbers)
        if function and function is not IDENTITY and is_clamp(op):
            candidate = replace(candidate, torch=function)  # which says what a Keras port has to add
        elif function and function is not IDENTITY:
            message = f"PyTorch applies {function} here, and Keras applies nothing"
            return called(function.code, "linear", function), ("extra-activation", message)
    message = f"PyTorch applies {op.kind} here, and Keras does not"
    return candidate, ("extra-operation", message + ", so the order of an axis is reversed" * (op.kind == "flip"))


def _factor(given: Array, result: Array) -> str | None:
    peak = np.abs(given).argmax()
    return f"{result.flat[peak] / given.flat[peak]:.6g}" if given.flat[peak] else None
