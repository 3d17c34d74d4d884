"""An activation that is missing, extra or different."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.pairing.edits import passing
from parity.pairing.flow import only_moves
from parity.recording.data import Array
from parity.rules.fault import Cause, Fault
from parity.rules.structure import step_before
from parity.torch_side.activations import IDENTITY, Activation, identify
from parity.torch_side.graph import MOVES, Op

_ENOUGH = 32  # values, to tell a function by
_MOST_OPERATIONS = 40
_HEADS = ("softmax", "sigmoid")


def activation(fault: Fault) -> Iterator[Cause]:
    for start in fault.starts[:4]:
        step, ours = _in_keras(fault, start)
        value, theirs = _in_torch(fault, start)
        if ours is None or theirs is None or ours.code == theirs.code:
            continue
        tried = ours(fault.replay.given(start)).reshape(fault.graph.values[value].shape)
        op = fault.graph.producer(value) if theirs is not IDENTITY else None
        verified = fault.mended(instead={value: tried})
        # Without a verified fix, Keras's activation may just be elsewhere in the segment, or hidden in raw code.
        if verified or (ours is not IDENTITY and (theirs is not IDENTITY or not _has_more_code(fault))):
            yield replace(_cause(fault, ours, theirs, step, op), verified=verified)
            return


def _has_more_code(fault: Fault) -> bool:
    return any(op.name not in MOVES and "pool" not in op.name for _, op in fault.ops(""))


def _in_keras(fault: Fault, start: int) -> tuple[int | None, Activation | None]:
    """The function that Keras applies next to this value."""
    anchor = fault.plan.anchors[start]
    tensor, layout = anchor.tensor, anchor.arrangement
    found: tuple[int | None, Activation | None] = None, IDENTITY
    for index in fault.region:
        step = fault.plan.steps[index]
        if (
            step.inputs == [tensor]
            and not step.weights
            and fault.tensors[step.outputs[0]].size == fault.tensors[tensor].size
        ):
            tensor = step.outputs[0]
            if not only_moves(step) and found[0] is None:
                result = layout.to_torch(fault.tensors[tensor].reshape(layout.keras_shape))
                settings = [6.0] if step.settings.get("activation") == "relu6" else []
                settings += [
                    step.settings[key] for key in ("max_value", "alpha", "negative_slope") if step.settings.get(key)
                ]
                named = (
                    "leaky_relu"
                    if step.settings.get("negative_slope")
                    else step.settings.get("activation", step.kind.lower())
                )
                found = index, identify(fault.replay.given(start), result, named=named, settings=settings)
    return found


def _in_torch(fault: Fault, start: int) -> tuple[int, Activation | None]:
    """The last value that is a known function of this one alone."""
    graph, given = fault.graph, fault.replay.given(start)
    own, values = {start}, []
    for _, op in fault.ops(""):
        if "pool" in op.name:
            continue
        if all(v in own or not (graph.values[v].varies or graph.values[v].tensor) for v in op.inputs) and own & set(
            op.inputs
        ):
            own.update(op.outputs)
            if (
                op.name not in MOVES
                and graph.values[op.outputs[0]].size == given.size
                and graph.values[op.outputs[0]].floating
            ):
                values.append(op.outputs[0])
    if not values:
        return start, IDENTITY
    value = values[-1]
    draws = [*(_every_range(given.shape, turn) for turn in range(min(math.ceil(_ENOUGH / given.size), 8))), given]
    samples = [(x, fault.compute([value], {start: x})[0].reshape(given.shape)) for x in draws]
    samples = [(x, y) for x, y in samples if np.isfinite(y).all()] or samples
    return value, identify(*samples[0], fault.numbers, also=samples[1:])


def _every_range(shape: tuple[int, ...], draw: int) -> Array:
    """Values of both signs from 0.1 to 300, which show a cap or a curve that the pass does not."""
    turn = np.arange(math.prod(shape)) + draw * (math.prod(shape) | 1)
    return (np.where(turn % 2, -1, 1) * 300 * 3000.0 ** -(turn * 0.618034 % 1)).reshape(shape)


def _cause(fault: Fault, ours: Activation, theirs: Activation, step: int | None, op: Op | None) -> Cause:
    is_output = fault.value in fault.graph.outputs
    if is_output and ours.family in _HEADS and theirs.family in ("linear", "log_softmax"):
        rule, message = (
            "output-logits",
            f"Keras ends in {ours.family}, and PyTorch returns logits, as its losses expect",
        )
        message += "" if theirs is IDENTITY else ": log-probabilities, from log_softmax"
        fix = f"pass torch_logits=True (--torch-logits) to check it so, or end the PyTorch model with {ours.code}"
    elif theirs is IDENTITY:
        rule, message, fix = (
            "missing-activation",
            f"Keras applies {ours} here, and PyTorch applies nothing",
            f"add {ours.code}",
        )
    elif ours is IDENTITY:
        rule, message = "extra-activation", f"PyTorch applies {theirs} here, and Keras applies nothing"
        fix = f"remove {theirs.code}"
    else:
        setting = (ours.setting or theirs.setting) if ours.family == theirs.family else ""
        rule = (
            f"activation-{setting}" if setting in ("slope", "cap", "axis", "approximation") else "different-activation"
        )
        message, fix = f"Keras applies {ours}, and PyTorch applies {theirs}", f"use {ours.code}"
    return fault.cause(rule, message, fix, step=step, op=op, keras_value=ours, torch_value=theirs)


def extra_operation(fault: Fault) -> Iterator[Cause]:
    """One operation on one value, wherever it is in the code, that Keras does not have there."""
    values = fault.graph.values
    for index, op in itertools.islice(fault.ops(""), _MOST_OPERATIONS):
        varying = [value for value in op.inputs if values[value].varies]
        if op.name in MOVES or len(varying) != 1 or any(values[value].tensor for value in op.inputs):
            continue
        if values[varying[0]].shape == values[op.outputs[0]].shape:
            without = {index: passing(op, varying[0])}
            cause = (
                _superfluous(fault, op, varying[0])
                if fault.mended(without)
                else _misplaced(fault, op, varying[0], without)
            )
            if cause:
                yield replace(cause, verified=True)
                return


def _around(fault: Fault, op: Op, source: int) -> tuple[Array, Array]:
    given = fault.replay.given(source) if source in fault.plan.anchors else fault.compute([source])[0]
    return given, fault.compute(op.outputs[:1])[0]


def _superfluous(fault: Fault, op: Op, source: int) -> Cause:
    (given, result), step = _around(fault, op, source), step_before(fault.plan.pairing, fault.replay.run, op.outputs[0])
    if op.name.lstrip("ir").startswith(("mul", "div", "truediv", "neg")):
        peak = np.abs(given).argmax()
        factor = f"{result.flat[peak] / given.flat[peak]:.6g}"
        message = f"PyTorch multiplies by a constant factor of {factor} here, and Keras does not"
        return fault.cause(
            "constant-factor", message, "remove the factor", step=step, op=op, keras_value=1, torch_value=factor
        )
    if theirs := identify(given, result, fault.numbers):
        return _cause(fault, IDENTITY, theirs, step, op)
    message = f"PyTorch applies {op.name} here, and Keras does not" + ", so the order of an axis is reversed" * (
        op.name == "flip"
    )
    return fault.cause(
        "extra-operation",
        message,
        f"remove the {op.name}",
        step=step,
        op=op,
        keras_value="nothing",
        torch_value=op.name,
    )


def _misplaced(fault: Fault, op: Op, source: int, without: dict[int, Op]) -> Cause | None:
    """An activation that PyTorch applies early and Keras last, as around a residual addition."""
    theirs = identify(*_around(fault, op, source), fault.numbers) if op.outputs[0] != fault.value else None
    if theirs is None or theirs is IDENTITY:
        return None
    rest = fault.segment.patched(without).forward(fault.replay.given, precise=True)[0]
    if theirs.setting == "axis" and rest.shape != fault.graph.values[source].shape:  # that axis is gone by then
        return None
    if not fault.mended(instead={fault.value: theirs(rest)}):
        return None
    message = (
        f"the steps are in another order: PyTorch applies {theirs} before an addition or another step, and Keras"
        " after it"
    )
    return fault.cause(
        "layer-order", message, f"apply {theirs.code} last", op=op, keras_value="after", torch_value="before"
    )
