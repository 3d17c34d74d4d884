"""Convolutions with another stride, dilation or padding."""

from collections.abc import Iterator
from dataclasses import replace

from parity.rules.fault import Cause, Fault
from parity.rules.windows import (
    keras_pads,
    other_padding,
    other_setting,
    pads_before,
    per_axis,
    plus,
    spatial_sizes,
    works_alone,
)
from parity.torch_side.graph import Op


def convolution(fault: Fault) -> Iterator[Cause]:
    for index, step in fault.steps("Conv"):
        if not (paired := fault.paired_op(index)) or "stride" not in paired[1].kwargs:
            continue
        op, sizes = paired[1], spatial_sizes(fault, step)
        rank = len(sizes)
        if not op.name.endswith(f"{rank}d"):
            continue
        strides, dilation, window = (
            per_axis(step.settings[key], rank) for key in ("strides", "dilation_rate", "kernel_size")
        )
        reach = [d * (k - 1) + 1 for d, k in zip(dilation, window, strict=True)]
        causes = [
            other_setting(fault, index, op, name, name, ours, per_axis(op.kwargs[name], rank))
            for name, ours in (("stride", strides), ("dilation", dilation))
            if ours != per_axis(op.kwargs[name], rank)
        ]
        if step.kind.endswith("Transpose"):
            yield from causes or _transposed(fault, index, op, reach, strides)
            continue
        pads = keras_pads(step, sizes, reach, strides)
        ours, theirs, mode = pads_before(fault, step, op, rank)
        own = op.kwargs["padding"]
        if isinstance(own, str):
            own_pads = [((k - 1) // 2, k // 2) if own == "same" else (0, 0) for k in reach]
        else:
            own_pads = [(n, n) for n in per_axis(own, rank)]
        if not causes and plus(ours, pads) != plus(theirs, own_pads):
            causes.append(other_padding(fault, index, op, plus(ours, pads), plus(theirs, own_pads)))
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
                else [(a - c, b - d) for (a, b), (c, d) in zip(plus(theirs, own_pads), ours, strict=True)]
            )
            verified = works_alone(fault, step, op, tried, stride=strides, dilation=dilation)
            yield from (replace(cause, verified=verified) for cause in causes)


def _transposed(fault: Fault, index: int, op: Op, reach: list[int], strides: tuple[int, ...]) -> Iterator[Cause]:
    step = fault.plan.steps[index]
    starts = [
        max(k - s, 0) // 2 if step.settings["padding"] == "same" else 0 for k, s in zip(reach, strides, strict=True)
    ]
    sizes, theirs = (
        spatial_sizes(fault, replace(step, inputs=step.outputs)),
        list(per_axis(op.kwargs["padding"], len(reach))),
    )
    if starts != theirs or sizes != fault.graph.values[op.outputs[0]].shape[2:]:
        crop = ", ".join(f"{start}:{start + size}" for start, size in zip(starts, sizes, strict=True))
        message = (
            f"Keras crops {starts} from the front of a transposed convolution's result, and PyTorch's padding crops"
            f" {theirs}"
        )
        verified = works_alone(
            fault, step, op, [(0, 0)] * len(reach), output_padding=0, crop=list(zip(starts, sizes, strict=True))
        )
        fix = f"use padding=0 and output_padding=0, then keep y[..., {crop}]"
        yield fault.cause(
            "padding", message, fix, step=index, op=op, verified=verified, keras_value=starts, torch_value=theirs
        )
