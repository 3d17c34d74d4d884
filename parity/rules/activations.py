"""An activation that is missing, extra, different or in the wrong place."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.layers.activation import Activation
from parity.layers.code import RawCode
from parity.layers.moves import MOVES
from parity.layers.pooling import Pooling
from parity.program.edits import Expression, Fix, InTurn, Redefine, Remove
from parity.program.graph import Op
from parity.recording.data import Array
from parity.rules.difference import MOST_STARTS, StepDifference, tried_in_turn
from parity.rules.draft import Draft
from parity.rules.operations import is_clamp, is_of
from parity.torch_side.activations import IDENTITY, Function, identify

_VALUES_TO_IDENTIFY = 32  # samples that are enough to tell one function from another
_MOST_TURNS = 8  # runs of the code that may be spent on getting so many samples
_MOST_OPERATIONS = 40  # that are looked at for an activation in the wrong place
_SMALLEST, _LARGEST = 0.1, 300.0  # sizes of the samples, which reach past the usual caps
_LOGITS_WORDING = "pass torch_logits=True (--torch-logits) to check it so, or end the PyTorch model with {}"


def activation(difference: StepDifference) -> Iterator[Draft]:
    """Identify the function that each side applies to a start, and try Keras's in the place of PyTorch's."""
    for start in difference.starts[:MOST_STARTS]:
        (step, keras), (value, torch) = _in_keras(difference, start), _in_torch(difference, start)
        if keras is None or torch is None or keras.code == torch.code:
            continue
        op = difference.graph.producer(value)
        if keras is IDENTITY and (torch.family == "clip" or (op and is_clamp(op))):
            continue  # a clamp is no activation, and the search says whether it is extra or has the wrong bounds
        is_logits = _returns_logits(difference, keras, torch)
        wording = _LOGITS_WORDING if is_logits else _wording(keras, torch)
        fix = difference.replacing(value, Expression(keras.code, {"x": start}), wording)
        op = op.as_tap(value) if op and torch is IDENTITY else op  # it belongs where that layer is called
        if torch is IDENTITY and (moved := difference.first_that_mends(_too_late(difference, keras, fix, step))):
            yield from moved
            return
        for draft in difference.trying(_draft(difference, keras, torch, fix, step, op)):
            # If that does not work, Keras's activation may just be elsewhere in the segment, or hidden in raw code.
            if draft.is_tried or (keras is not IDENTITY and (torch is not IDENTITY or not _computes(difference))):
                yield _as_logits(draft, keras, torch) if is_logits else draft
                return


def _too_late(difference: StepDifference, keras: Function, adding: Fix, step: int | None) -> Iterator[Draft]:
    """PyTorch has Keras's activation behind a pooling that should follow it."""
    for index, op, function in _applied_by_torch(difference) if difference.ops_of(Pooling) else ():
        if function.code == keras.code:
            message = f"the steps are in another order: Keras applies {keras} before the pooling, and PyTorch after it"
            fix = InTurn((Remove(index, 0, f"{function.code} after the pooling"), adding))
            yield difference.draft("layer-order", message, fix, "before", "after", step=step, op=op)


def _applied_by_torch(difference: StepDifference) -> Iterator[tuple[int, Op, Function]]:
    """The operations of the segment that are known activations."""
    for index, op in itertools.islice(difference.ops.items(), _MOST_OPERATIONS):
        if op.kind not in MOVES and len(op.inputs) == 1 and difference.graph.values[op.inputs[0]].varies:
            given, result = difference.value_of(op.inputs[0]), difference.value_of(op.outputs[0])
            if (function := identify(given, result, difference.numbers)) and function is not IDENTITY:
                yield index, op, function


def _wording(keras: Function, torch: Function) -> str:
    if keras is IDENTITY:
        return f"remove {torch.code}, and use {{}} as it is"
    return "add {}" if torch is IDENTITY else "use {}"


def _computes(difference: StepDifference) -> bool:
    return any(op.kind not in MOVES and not is_of(op, Pooling) for op in difference.ops.values())


def _in_keras(difference: StepDifference, start: int) -> tuple[int | None, Function | None]:
    """The step that Keras applies next to this value alone, and its function if that is a known one."""
    anchor, tensors = difference.plan.anchors[start], difference.tensors
    tensor, layout = anchor.tensor, anchor.arrangement
    for index in difference.region:
        step = difference.plan.steps[index]
        if step.inputs != [tensor] or step.weights or tensors[step.outputs[0]].size != tensors[tensor].size:
            continue
        tensor = step.outputs[0]
        if not step.only_moves:
            result = layout.to_torch(tensors[tensor].reshape(layout.keras_shape))
            named, constants = (step.activation, step.constants) if isinstance(step, Activation) else ("", [])
            return index, identify(difference.replay.given(start), result, named=named, settings=constants)
    return None, IDENTITY


def _in_torch(difference: StepDifference, start: int) -> tuple[int, Function | None]:
    """The last value that PyTorch computes from this one alone, and its function if that is a known one."""
    values, given = difference.graph.values, difference.replay.given(start)
    derived, last = {start}, start
    for op in difference.ops.values():
        is_alone = all(v in derived or not (values[v].varies or values[v].tensor) for v in op.inputs)
        if is_alone and derived.intersection(op.inputs) and not is_of(op, Pooling):
            derived.update(op.outputs)
            if op.kind not in MOVES and values[op.outputs[0]].size == given.size and values[op.outputs[0]].floating:
                last = op.outputs[0]
    if last == start:
        return start, IDENTITY
    turns = min(math.ceil(_VALUES_TO_IDENTIFY / given.size), _MOST_TURNS)
    inputs = [*(_wide_samples(given.shape, turn) for turn in range(turns)), given]
    samples = [(x, difference.compute([last], {start: x})[0].reshape(given.shape)) for x in inputs]
    samples = [(x, y) for x, y in samples if np.isfinite(y).all()] or samples
    return last, identify(*samples[0], difference.numbers, also=samples[1:])


def _wide_samples(shape: tuple[int, ...], turn: int) -> Array:
    """Values of both signs and of all sizes, which show a cap or a curve that the pass does not."""
    counter = np.arange(math.prod(shape)) + turn * (math.prod(shape) | 1)
    spread = counter * 0.618034 % 1  # multiples of the golden ratio fill an interval evenly
    return (np.where(counter % 2, -1, 1) * _LARGEST * (_LARGEST / _SMALLEST) ** -spread).reshape(shape)


def _draft(
    difference: StepDifference, keras: Function, torch: Function, fix: object, step: int | None, op: Op | None
) -> Draft:
    if torch is IDENTITY:
        rule, message = "missing-activation", f"Keras applies {keras} here, and PyTorch applies nothing"
    elif keras is IDENTITY:
        rule, message = "extra-activation", f"PyTorch applies {torch} here, and Keras applies nothing"
    else:
        setting = (keras.setting or torch.setting) if keras.family == torch.family else ""
        has_rule = setting in ("slope", "cap", "axis", "approximation")
        rule = f"activation-{setting}" if has_rule else "different-activation"
        message = f"Keras applies {keras}, and PyTorch applies {torch}"
    return difference.draft(rule, message, fix, keras, torch, step=step, op=op)


def _returns_logits(difference: StepDifference, keras: Function, torch: Function) -> bool:
    """Whether the port leaves the last softmax or sigmoid to its loss, which it usually means to."""
    is_output = difference.value in difference.graph.outputs
    return is_output and keras.family in ("softmax", "sigmoid") and torch.family in ("linear", "log_softmax")


def _as_logits(draft: Draft, keras: Function, torch: Function) -> Draft:
    message = f"Keras ends in {keras.family}, and PyTorch returns logits, as its losses expect"
    message += "" if torch is IDENTITY else ": log-probabilities, from log_softmax"
    return replace(draft, rule="output-logits", message=message)


@tried_in_turn
def misplaced(difference: StepDifference) -> Iterator[Draft]:
    """An activation that PyTorch applies early and Keras last, as around a residual addition."""
    if not difference.steps(Activation) and not difference.steps(RawCode):
        return
    for index, op, function in _applied_by_torch(difference):
        if op.outputs[0] == difference.value:
            continue
        removal = Remove(index, 0, function.code)
        last = Redefine(difference.value, Expression(function.code, {"x": difference.value}), "apply {} last")
        message = (
            f"the steps are in another order: PyTorch applies {function} before an addition or another step, and Keras"
            " after it"
        )
        if not difference.is_mended_by([removal]):  # or else the activation is simply extra
            yield difference.draft("layer-order", message, InTurn((removal, last)), "after", "before", op=op)
