"""Convolution, pooling and resizing with another geometry."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.recording.data import Step
from parity.rules.fault import Cause, Fault
from parity.torch_side import geometry
from parity.torch_side.graph import Op

Pads = list[tuple[int, int]]


def _each(value: Any, rank: int) -> tuple[int, ...]:
    return tuple(int(n) for n in np.broadcast_to(value, rank))


def _spatial(fault: Fault, step: Step) -> tuple[int, ...]:
    shape = fault.tensors[step.inputs[0]].shape
    return shape[2:] if step.settings.get("data_format") == "channels_first" else shape[1:-1]


def _keras_pads(step: Step, sizes: tuple[int, ...], reach: list[int], strides: tuple[int, ...]) -> Pads:
    if step.settings["padding"] == "causal":
        return [(reach[0] - 1, 0)]
    totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, k, s in zip(sizes, reach, strides, strict=True)]
    return [(total // 2, total - total // 2) if step.settings["padding"] == "same" else (0, 0) for total in totals]


def _pads_before(fault: Fault, step: Step, op: Op, rank: int) -> tuple[Pads, Pads, str]:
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


def _plus(first: Pads, second: Pads) -> Pads:
    return [(a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True)]


def _setting(fault: Fault, index: int, op: Op, rule: str, name: str, ours: object, theirs: object) -> Cause:
    message = f"Keras has a {name.replace('_', ' ')} of {ours}, and PyTorch has {theirs}"
    return fault.cause(rule, message, f"use {name}={ours}", step=index, op=op, keras_value=ours, torch_value=theirs)


def _padding(fault: Fault, index: int, op: Op, ours: Pads, theirs: Pads, fill: str = "") -> Cause:
    mode = fault.plan.steps[index].settings["padding"]
    message = f'Keras pads {ours} (padding="{mode}"; before and after each axis), and PyTorch pads {theirs}'
    if all(before == after for before, after in ours):
        fix = f"use padding={tuple(before for before, _ in ours)}"
    else:
        message += "; Keras's padding is asymmetric"
        fix = f"use padding=0 after F.pad(x, {tuple(n for pair in ours[::-1] for n in pair)}{fill})"
    return fault.cause("padding", message, fix, step=index, op=op, keras_value=ours, torch_value=theirs)


def convolution(fault: Fault) -> Iterator[Cause]:
    for index, step in fault.steps("Conv"):
        if not (paired := fault.paired_op(index)) or "stride" not in paired[1].kwargs:
            continue
        op, sizes = paired[1], _spatial(fault, step)
        rank = len(sizes)
        if not op.name.endswith(f"{rank}d"):
            continue
        strides, dilation, window = (
            _each(step.settings[key], rank) for key in ("strides", "dilation_rate", "kernel_size")
        )
        reach = [d * (k - 1) + 1 for d, k in zip(dilation, window, strict=True)]
        causes = [
            _setting(fault, index, op, name, name, ours, _each(op.kwargs[name], rank))
            for name, ours in (("stride", strides), ("dilation", dilation))
            if ours != _each(op.kwargs[name], rank)
        ]
        if step.kind.endswith("Transpose"):
            yield from causes or _transposed(fault, index, op, reach, strides)
            continue
        pads = _keras_pads(step, sizes, reach, strides)
        ours, theirs, mode = _pads_before(fault, step, op, rank)
        own = op.kwargs["padding"]
        if isinstance(own, str):
            own_pads = [((k - 1) // 2, k // 2) if own == "same" else (0, 0) for k in reach]
        else:
            own_pads = [(n, n) for n in _each(own, rank)]
        if not causes and _plus(ours, pads) != _plus(theirs, own_pads):
            causes.append(_padding(fault, index, op, _plus(ours, pads), _plus(theirs, own_pads)))
        if mode != "constant":
            message = f"Keras pads with zeros, and PyTorch with padding_mode={mode!r}"
            causes.append(
                fault.cause(
                    "padding",
                    message,
                    'use padding_mode="zeros"',
                    step=index,
                    op=op,
                    keras_value="zeros",
                    torch_value=mode,
                )
            )
        if causes:
            # Where the stride differs, only that is changed: the fix must work as it is written.
            tried = (
                pads
                if causes[0].rule == "padding"
                else [(a - c, b - d) for (a, b), (c, d) in zip(_plus(theirs, own_pads), ours, strict=True)]
            )
            verified = _works(fault, step, op, tried, stride=strides, dilation=dilation)
            yield from (replace(cause, verified=verified) for cause in causes)


def _works(fault: Fault, step: Step, op: Op, pads: Pads, **changes: Any) -> bool:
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


def _transposed(fault: Fault, index: int, op: Op, reach: list[int], strides: tuple[int, ...]) -> Iterator[Cause]:
    step = fault.plan.steps[index]
    starts = [
        max(k - s, 0) // 2 if step.settings["padding"] == "same" else 0 for k, s in zip(reach, strides, strict=True)
    ]
    sizes, theirs = _spatial(fault, replace(step, inputs=step.outputs)), list(_each(op.kwargs["padding"], len(reach)))
    if starts != theirs or sizes != fault.graph.values[op.outputs[0]].shape[2:]:
        crop = ", ".join(f"{start}:{start + size}" for start, size in zip(starts, sizes, strict=True))
        message = f"Keras crops {starts} from the front of a transposed convolution's result, and PyTorch's padding crops {theirs}"
        verified = _works(
            fault, step, op, [(0, 0)] * len(reach), output_padding=0, crop=list(zip(starts, sizes, strict=True))
        )
        fix = f"use padding=0 and output_padding=0, then keep y[..., {crop}]"
        yield fault.cause(
            "padding", message, fix, step=index, op=op, verified=verified, keras_value=starts, torch_value=theirs
        )


def pooling(fault: Fault) -> Iterator[Cause]:
    steps = [(index, step) for index, step in fault.steps("Pooling") if "pool_size" in step.settings]
    for (index, step), (_, op) in zip(steps, fault.ops("max_pool", "avg_pool"), strict=False):
        sizes = _spatial(fault, step)
        rank, kind = len(sizes), "max" if step.kind.startswith("Max") else "avg"
        window, strides = _each(step.settings["pool_size"], rank), _each(step.settings["strides"], rank)
        if "kernel_size" not in op.kwargs or f"{rank}d" not in op.name:
            continue
        their_window = _each(op.kwargs["kernel_size"], rank)
        settings = {
            "kernel_size": (window, their_window),
            "stride": (strides, _each(op.kwargs.get("stride") or their_window, rank)),
        }
        causes = [
            _setting(fault, index, op, "stride" if name == "stride" else "pooling-window", name, *both)
            for name, both in settings.items()
            if both[0] != both[1]
        ]
        if not op.name.startswith(kind):
            causes.insert(0, _other_pooling(fault, index, op, kind, op.name[:3], f"F.{kind}_pool{rank}d"))
        pads, (ours, theirs, fill) = (
            _keras_pads(step, sizes, list(window), strides),
            _pads_before(fault, step, op, rank),
        )
        own = [(n, n) for n in _each(op.kwargs.get("padding", 0), rank)]
        if not causes and _plus(ours, pads) != _plus(theirs, own):
            causes.append(
                _padding(
                    fault, index, op, _plus(ours, pads), _plus(theirs, own), ", value=-torch.inf" * (kind == "max")
                )
            )
        elif not causes and (
            (any(map(any, ours)) and any(map(any, own))) or (fill != "constant -inf" and _counts_padding(op, pads, own))
        ):
            causes.append(_edges(fault, index, op, kind, zeros=any(map(any, ours))))
        if causes:
            exact = kind == "max" or all(before == after for before, after in pads)
            verified = exact and _works(
                fault, step, geometry.pooling(op, kind, rank), pads, kernel_size=window, stride=strides
            )
            yield from (replace(cause, verified=verified) for cause in causes)
            return


def _counts_padding(op: Op, pads: Pads, own: Pads) -> bool:
    """A maximum ignores the padding that it adds itself, and an average does only if told to."""
    by_itself = pads == own and not (op.name.startswith("avg") and op.kwargs["count_include_pad"])
    return bool(op.kwargs.get("ceil_mode")) or (bool(np.any(pads)) and not by_itself)


def _edges(fault: Fault, index: int, op: Op, kind: str, *, zeros: bool) -> Cause:
    if op.kwargs.get("ceil_mode"):
        ours, theirs, fix = "drops a window that does not fit", "keeps it", "use ceil_mode=False"
    elif zeros:
        ours, theirs, fix = (
            "pools the zeros of its padding layer",
            "leaves padding out",
            "use F.pad with zeros, then padding=0",
        )
    else:
        ours, theirs = "leaves padding out of a window", "counts it as zeros"
        fix = "use count_include_pad=False" if kind == "avg" else "pad with value=-torch.inf"
    message = f"at the edges Keras {ours}, and PyTorch {theirs}"
    return fault.cause("pooling-padding", message, fix, step=index, op=op, keras_value=ours, torch_value=theirs)


def _other_pooling(fault: Fault, index: int, op: Op | None, ours: str, theirs: str, code: str) -> Cause:
    words = {"avg": "average", "max": "maximum"}
    ours, theirs = words.get(ours, ours), words.get(theirs, theirs)
    message = f"Keras pools by taking the {ours}, and PyTorch takes the {theirs}"
    return fault.cause("pooling-type", message, f"use {code}", step=index, op=op, keras_value=ours, torch_value=theirs)


def global_pooling(fault: Fault) -> Iterator[Cause]:
    for index, step in fault.steps("GlobalAveragePooling", "GlobalMaxPooling"):
        given, expected = fault.tensors[step.inputs[0]].astype(np.float64), fault.tensors[step.outputs[0]]
        given = given.reshape(len(given), -1, given.shape[-1])
        pooled = {
            "avg": given.mean(1),
            "max": given.max(1),
            "sum": given.sum(1),
            "average over the channels": given.mean(2),
            "maximum over the channels": given.max(2),
            "first position": given[:, 0],
            "last position": given[:, -1],
        }
        values = [v for _, op in fault.ops("") for v in op.outputs[:1] if fault.graph.values[v].size == expected.size]
        kind = "max" if "Max" in step.kind else "avg"
        for value, result in zip(values, fault.compute(values), strict=True):
            theirs = next(
                (
                    name
                    for name, a in pooled.items()
                    if a.size == result.size and fault.equal(a, result.reshape(a.shape))
                ),
                None,
            )
            op = fault.graph.producer(value)
            if theirs == kind and step.settings.get("masked"):
                message = "Keras leaves masked positions out of the average, and PyTorch averages over the padding too"
                fix = "use (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)"
                yield fault.cause(
                    "mask", message, fix, step=index, op=op, keras_value="masked", torch_value="not masked"
                )
                return
            is_masked = any(
                fault.graph.values[v].varies and not fault.graph.values[v].floating for v in fault.segment.starts
            )
            if is_masked and not step.settings.get("masked"):
                message = "no mask reaches this layer in Keras, so it pools over the padding too; PyTorch applies one"
                fix = "pool without the mask, or pass mask= to the Keras layer"
                yield fault.cause(
                    "mask", message, fix, step=index, op=op, keras_value="not masked", torch_value="masked"
                )
                return
            if theirs not in (None, kind):
                cause = _other_pooling(
                    fault, index, op, kind, str(theirs), f"x.{'amax' if kind == 'max' else 'mean'} over the positions"
                )
                yield replace(cause, verified=fault.mended(instead={value: np.resize(pooled[kind], result.shape)}))
                return


def resizing(fault: Fault) -> Iterator[Cause]:
    for (index, step), (position, op) in zip(
        fault.steps("UpSampling", "Resizing"), fault.ops("interpolate"), strict=False
    ):
        mode = step.settings.get("interpolation", "nearest")
        ours, theirs = (
            f"mode={m!r}, align_corners={c}"
            for m, c in ((mode, None), (op.kwargs["mode"], op.kwargs["align_corners"] or None))
        )
        if ours != theirs or mode == "bicubic":
            message = (
                f"Keras resizes with {ours}, and PyTorch with {theirs}"
                + "; their bicubic interpolations differ" * (mode == "bicubic")
            )
            verified = fault.mended({position: op.with_arguments(mode=mode, align_corners=None)})
            fix = "use bilinear on both sides" if mode == "bicubic" else f"use {ours}"
            yield fault.cause(
                "interpolation",
                message,
                fix,
                step=index,
                op=op,
                verified=verified,
                keras_value=ours,
                torch_value=theirs,
            )
