"""The code between layers: shortcuts, concatenations, constants and reshapes."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.recording.data import Array
from parity.rules.fault import Cause, Fault
from parity.torch_side.graph import Op, Ref

_MERGES = {"a + b": operator.add, "a * b": operator.mul, "a - b": operator.sub, "b - a": lambda a, b: b - a}
_ADDITIONS = ("add", "iadd", "radd")
_MOST_ORDERS = 120


def _name(fault: Fault, tensor: int) -> str:
    step = fault.plan.flow.producer.get(tensor)
    return "the model's input" if step is None else f'the output of "{fault.plan.steps[step].layer}"'


def _unused(fault: Fault) -> Iterator[tuple[int, int, Array]]:
    """Each start, with each tensor of its shape that Keras uses here and PyTorch does not."""
    steps = [fault.plan.steps[index] for index in fault.region]
    used = {fault.plan.anchors[start].tensor for start in fault.starts}
    wanted = [tensor for step in steps for tensor in step.inputs if tensor in fault.plan.anchored] + [
        fault.anchor.tensor
    ]
    for start, tensor in itertools.product(fault.starts[:8], dict.fromkeys(wanted)):
        layout = fault.plan.anchors[start].arrangement
        if tensor not in used and fault.tensors[tensor].shape == layout.keras_shape:
            yield start, tensor, layout.to_torch(fault.tensors[tensor])


def _binary(fault: Fault, *names: str) -> Iterator[tuple[int, Op]]:
    for index, op in fault.ops(*names):
        if len(op.args) == 2 and all(isinstance(arg, Ref) for arg in op.args):
            yield index, op


def shortcut(fault: Fault) -> Iterator[Cause]:
    for start, tensor, values in _unused(fault):
        if tensor != fault.anchor.tensor and fault.mended(instead={start: fault.replay.given(start) + values}):
            step = next((i for i in fault.region if tensor in fault.plan.steps[i].inputs), None)
            message = (
                f"Keras adds {_name(fault, tensor)} here as a shortcut (a residual addition), and PyTorch does not"
            )
            yield fault.cause(
                "missing-shortcut",
                message,
                "add the shortcut: out = out + x",
                step=step,
                verified=True,
                keras_value="out + x",
                torch_value="out",
            )
            return
    for (index, op), kept in itertools.product(_binary(fault, *_ADDITIONS), (0, 1)):
        if fault.mended({index: replace(op, call=lambda *both, kept=kept: both[kept], kwargs={}, mutates=())}):
            message = "PyTorch adds a shortcut (a residual addition) here, and Keras does not"
            yield fault.cause(
                "extra-shortcut",
                message,
                "remove the addition",
                op=op,
                verified=True,
                keras_value="out",
                torch_value="out + x",
            )
            return


def operands(fault: Fault) -> Iterator[Cause]:
    for index, op in fault.ops("cat", "concat", "stack", "hstack"):
        parts = op.args[0] if op.args else ()
        for order in itertools.islice(itertools.permutations(range(len(parts))), 1, _MOST_ORDERS):
            if fault.mended({index: replace(op, args=([parts[i] for i in order], *op.args[1:]))}):
                step = next((i for i, _ in fault.steps("Concatenate")), None)
                fix = f"concatenate PyTorch's parts in the order {list(order)}"
                values = {"keras_value": list(order), "torch_value": sorted(order)}
                yield fault.cause(
                    "concatenation-order",
                    "the same parts are concatenated in another order",
                    fix,
                    step=step,
                    op=op,
                    verified=True,
                    **values,
                )
                return
    for (index, op), (code, merge) in itertools.product(
        _binary(fault, *_ADDITIONS, "mul", "imul", "sub", "isub"), _MERGES.items()
    ):
        if fault.mended({index: replace(op, call=merge, kwargs={}, mutates=())}):
            message = f"PyTorch merges two values with {op.name}(a, b), and Keras computes {code}"
            yield fault.cause(
                "merge-operation",
                message,
                f"compute {code}",
                op=op,
                verified=True,
                keras_value=code,
                torch_value=op.name,
            )
            return


def constant(fault: Fault) -> Iterator[Cause]:
    """A factor on the result or on one of the values that go into it, perhaps with an offset."""
    if fault.replay.is_small:  # there every smooth function is a straight line
        return
    expected, result = fault.expected.astype(np.float64), fault.result.astype(np.float64)
    factor, offset = _line(result, expected)
    offset = offset if abs(offset) > 1e-5 * np.abs(expected).max() else 0.0
    if factor and (offset or abs(factor - 1) > 1e-5) and fault.equal(expected, result * factor + offset):
        yield _scaled(fault, "the result", factor, offset)
        return
    for start in fault.starts[:4]:
        given = fault.replay.given(start)
        rest = fault.anchor.arrangement.to_keras(fault.compute([fault.value], {start: np.zeros_like(given)})[0])
        factor = _line(result - rest, expected - rest)[0]
        if factor and fault.mended(instead={start: given.astype(np.float64) * factor}):
            yield _scaled(fault, _name(fault, fault.plan.anchors[start].tensor), factor, 0.0)
            return


def _line(x: Array, y: Array) -> tuple[float, float]:
    spread = float(((x - x.mean()) ** 2).sum())
    factor = float(((x - x.mean()) * (y - y.mean())).sum()) / spread if 0 < spread < np.inf else 0.0
    return (factor, float(y.mean() - factor * x.mean())) if np.isfinite(factor) else (0.0, 0.0)


def _scaled(fault: Fault, what: str, factor: float, offset: float) -> Cause:
    changes = [f"multiply {what} by {factor:.7g}"] * (abs(factor - 1) > 1e-5) + [f"add {offset:.7g}"] * bool(offset)
    message = (
        f"the two sides scale {what} differently: Keras has PyTorch's times {factor:.6g}"
        + f", plus {offset:.6g}" * bool(offset)
    )
    return fault.cause(
        "constant-factor", message, " and ".join(changes), verified=True, keras_value=f"{factor:.7g}", torch_value="1"
    )


def wrong_input(fault: Fault) -> Iterator[Cause]:
    for start, tensor, values in _unused(fault):
        is_elsewhere = sum(anchor.tensor == tensor for anchor in fault.plan.anchors.values()) > (
            tensor == fault.anchor.tensor
        )
        if is_elsewhere and fault.mended(instead={start: values}):
            ours, theirs = _name(fault, tensor), _name(fault, fault.plan.anchors[start].tensor)
            step = fault.step if tensor != fault.anchor.tensor else next(iter(fault.plan.flow.users[tensor][-1:]), None)
            outputs = fault.value in fault.graph.outputs and tensor == fault.anchor.tensor
            step = fault.step if outputs else step
            message = (
                f"Keras {'returns' if outputs else 'takes'} {ours} here, and PyTorch"
                f" {'returns' if outputs else 'takes'} {theirs}"
            )
            message += "" if outputs else ", so a shortcut or a layer is connected to another place"
            yield fault.cause(
                "wrong-input", message, f"use {ours}", step=step, verified=True, keras_value=ours, torch_value=theirs
            )
            return


def rearranged(fault: Fault) -> Iterator[Cause]:
    if fault.equal(np.sort(fault.expected, axis=None), np.sort(fault.result, axis=None)):
        message = (
            "the values are the same, but in another order: a reshape stands where a transpose is needed, or the axes"
            " differ"
        )
        fix = "permute the axes into Keras's order, with channels last, before the reshape or view"
        yield fault.cause(
            "value-order", message, fix, op=next((op for _, op in fault.ops("view", "reshape", "perm", "transp")), None)
        )
