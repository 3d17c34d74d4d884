"""Recognise a mask, a test for padding that is not Keras's, and ids that only PyTorch treats as padding."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.layers.attention import heads_of
from parity.layers.embedding import Embedding
from parity.layers.moves import MOVES
from parity.program.edits import Fix, InTurn, ReplaceFunction, SetConstant
from parity.program.graph import Graph, Op
from parity.program.nodes import leaves
from parity.program.thresholds import COMPARISONS
from parity.recording.data import Array
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.operations import TESTS
from parity.torch_side import stock

_KEEP_IDS = MOVES | {"long", "int"}
_HIDING = -1e3  # a softmax gives nothing to a score that is this far down


@dataclass(frozen=True)
class _OtherTest(InTurn):
    code: str

    def __str__(self) -> str:
        return f"use {self.code}"


def is_mask(array: Array) -> bool:
    """Whether an array holds only yes and no: as truth values, as ones and zeros, or as what is added to scores."""
    return array.dtype.kind in "biuf" and bool(np.isin(array, (0, 1)).all() or ((array == 0) | (array < _HIDING)).all())


def tests_for_padding(difference: StepDifference, op: Op) -> bool:
    """Whether an operation holds ids against a number, or any data where Keras has a mask."""
    if op.kind not in TESTS or len(op.inputs) != 1 or not (given := difference.graph.values[op.inputs[0]]).varies:
        return False
    return not given.floating or _has_mask(difference)


def other_test(difference: StepDifference) -> list[Draft]:
    """Keras's `mask_zero` hides the id 0, and none of the port's tests of the ids sets just that one apart."""
    plan = difference.plan
    tables = (step for step in plan.steps if isinstance(step, Embedding) and step.masks_zero)
    masked = {step.inputs[0] for step in tables}
    ids = {value for value, anchor in plan.anchors.items() if anchor.tensor in masked}
    tests = {
        index: op
        for index, op in difference.ops.items()
        if op.kind in TESTS and len(op.args) == 2 and type(op.args[1]) is int and op.inputs[0] in ids
    }
    if not _has_mask(difference) or any(map(_finds_zero, tests.values())):
        return []
    drafts = [_with_zero(difference, index, op) for index, op in tests.items()]
    return difference.first_that_mends(drafts) or drafts[:1]


def _has_mask(difference: StepDifference) -> bool:
    """Whether a mask may reach one of Keras's steps here. Attention does not show whether one does."""
    steps = (difference.plan.steps[index] for index in difference.region)
    return any(step.is_masked or heads_of(step) for step in steps)


def _finds_zero(test: Op) -> bool:
    """Whether a test gives one answer for the id 0, and the other for all the rest."""
    number = test.args[1]
    zero, *others = (getattr(operator, test.kind)(n, number) for n in (0, 1, max(number, 1), abs(number) + 2))
    return zero not in others


def _with_zero(difference: StepDifference, index: int, op: Op) -> Draft:
    """A test that holds for the small ids marks the padding, and any other marks the ids to keep."""
    number, name = op.args[1], "eq" if op.kind in ("eq", "lt", "le") else "ne"
    changes: list[Fix] = [SetConstant(index, (1,), number, 0)] if number else []
    if name != op.kind:
        changes.append(ReplaceFunction(index, op.kind, name, stock.function(name, op)))
    keras, torch = f"ids {TESTS[name]} 0", f"ids {TESTS[op.kind]} {number}"
    message = f"the masks are made by different tests: Keras's mask_zero means {keras}, and PyTorch has {torch}"
    return difference.draft("mask", message, _OtherTest(tuple(changes), keras), keras, torch, op=op)


def only_in_torch(difference: StepDifference) -> Iterator[Draft]:
    steps = [difference.plan.steps[index] for index in difference.region]
    if any(step.is_masked or not COMPARISONS.isdisjoint(step.description) for step in steps):
        return
    for op in (op for op in difference.ops.values() if op.kind in COMPARISONS and len(op.inputs) == 1):
        if _holds_ids(difference.graph, op.inputs[0]):
            number = next(leaves((op.args, op.kwargs), int), 0)
            message = f"PyTorch makes a mask by comparing the ids with {number}, and no mask reaches this step in Keras"
            advice = "treat that id like any other; or mask it in Keras too, as mask_zero=True does"
            yield difference.draft("mask", message, advice, "not masked", "masked", op=op)
            return


def _holds_ids(graph: Graph, value: int) -> bool:
    """Whether a value has integers that the model was given, and not ones that it computes, as a router does."""
    computing = (op for index in graph.between([value])[0] if (op := graph.ops[index]).kind not in _KEEP_IDS)
    operands = (graph.values[operand] for op in computing for operand in op.inputs)
    given = graph.values[value]
    return given.varies and not given.floating and not any(each.varies and each.floating for each in operands)
