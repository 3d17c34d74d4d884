"""The geometry of a sliding window, which the rules for convolutions and pooling share."""

import math
from typing import Any

import numpy as np

from parity.recording.data import Step
from parity.rules.fault import Cause, Fault
from parity.torch_side import geometry
from parity.torch_side.graph import Op

Pads = list[tuple[int, int]]


def per_axis(value: Any, rank: int) -> tuple[int, ...]:
    return tuple(int(n) for n in np.broadcast_to(value, rank))


def spatial_sizes(fault: Fault, step: Step) -> tuple[int, ...]:
    shape = fault.tensors[step.inputs[0]].shape
    return shape[2:] if step.settings.get("data_format") == "channels_first" else shape[1:-1]


def keras_pads(step: Step, sizes: tuple[int, ...], reach: list[int], strides: tuple[int, ...]) -> Pads:
    if step.settings["padding"] == "causal":
        return [(reach[0] - 1, 0)]
    totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, k, s in zip(sizes, reach, strides, strict=True)]
    return [(total // 2, total - total // 2) if step.settings["padding"] == "same" else (0, 0) for total in totals]


def pads_before(fault: Fault, step: Step, op: Op, rank: int) -> tuple[Pads, Pads, str]:
    """What a padding layer just before the step adds on each side, and with what PyTorch fills it."""
    ours, theirs, mode = np.zeros((rank, 2), int), np.zeros((rank, 2), int), "constant"
    for _, earlier in fault.steps("ZeroPadding"):
        ours += np.reshape(earlier.settings["padding"], (rank, 2)) if earlier.outputs == step.inputs else 0
    before = fault.graph.producer(op.inputs[0])
    before = fault.graph.producer(before.inputs[0]) if before and before.name == "port" else before
    if before and any(before is pad for _, pad in fault.ops("pad")):
        amounts = before.args[1] if len(before.args) > 1 else before.kwargs["pad"]
        theirs += np.reshape([*amounts, *[0] * 2 * rank][: 2 * rank], (rank, 2))[::-1]
        mode = before.args[2] if len(before.args) > 2 else before.kwargs.get("mode", mode)
        fill = before.args[3] if len(before.args) > 3 else before.kwargs.get("value")
        mode = f"constant {fill}" if fill else mode
    return [tuple(pair) for pair in ours.tolist()], [tuple(pair) for pair in theirs.tolist()], mode


def plus(first: Pads, second: Pads) -> Pads:
    return [(a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True)]


def other_setting(fault: Fault, index: int, op: Op, rule: str, name: str, ours: object, theirs: object) -> Cause:
    message = f"Keras has a {name.replace('_', ' ')} of {ours}, and PyTorch has {theirs}"
    return fault.cause(rule, message, f"use {name}={ours}", step=index, op=op, keras_value=ours, torch_value=theirs)


def other_padding(fault: Fault, index: int, op: Op, ours: Pads, theirs: Pads, fill: str = "") -> Cause:
    mode = fault.plan.steps[index].settings["padding"]
    message = f'Keras pads {ours} (padding="{mode}"; before and after each axis), and PyTorch pads {theirs}'
    if all(before == after for before, after in ours):
        fix = f"use padding={tuple(before for before, _ in ours)}"
    else:
        message += "; Keras's padding is asymmetric"
        fix = f"use padding=0 after F.pad(x, {tuple(n for pair in ours[::-1] for n in pair)}{fill})"
    return fault.cause("padding", message, fix, step=index, op=op, keras_value=ours, torch_value=theirs)


def works_alone(fault: Fault, step: Step, op: Op, pads: Pads, **changes: Any) -> bool:
    """Run the changed operation alone, on the Keras step's input."""
    given, expected = fault.tensors[step.inputs[0]], fault.tensors[step.outputs[0]]
    if step.settings.get("data_format") != "channels_first":
        given, expected = np.moveaxis(given, -1, 1), np.moveaxis(expected, -1, 1)
    names = [name for name in ("weight", "bias") if op.operand(name) is not None]
    operands = dict(zip(names, fault.compute([op.kwargs[name].value for name in names]), strict=True))
    if "bias" in step.weights and "bias" not in operands:  # it is folded into a later mean
        operands["bias"] = fault.keras_weight(step.weights["bias"]).astype(np.float64)
    result = geometry.run(op, given, pads, operands, changes)
    return result is not None and fault.equal(np.moveaxis(expected, 1, -1), np.moveaxis(result, 1, -1))
