"""Pooling and resizing of another kind or geometry."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.rules.fault import Cause, Fault
from parity.rules.windows import (
    Pads,
    keras_pads,
    other_padding,
    other_setting,
    pads_before,
    per_axis,
    plus,
    spatial_sizes,
    works_alone,
)
from parity.torch_side import geometry
from parity.torch_side.graph import Op


def pooling(fault: Fault) -> Iterator[Cause]:
    steps = [(index, step) for index, step in fault.steps("Pooling") if "pool_size" in step.settings]
    for (index, step), (_, op) in zip(steps, fault.ops("max_pool", "avg_pool"), strict=False):
        sizes = spatial_sizes(fault, step)
        rank, kind = len(sizes), "max" if step.kind.startswith("Max") else "avg"
        window, strides = per_axis(step.settings["pool_size"], rank), per_axis(step.settings["strides"], rank)
        if "kernel_size" not in op.kwargs or f"{rank}d" not in op.name:
            continue
        their_window = per_axis(op.kwargs["kernel_size"], rank)
        settings = {
            "kernel_size": (window, their_window),
            "stride": (strides, per_axis(op.kwargs.get("stride") or their_window, rank)),
        }
        causes = [
            other_setting(fault, index, op, "stride" if name == "stride" else "pooling-window", name, *both)
            for name, both in settings.items()
            if both[0] != both[1]
        ]
        if not op.name.startswith(kind):
            causes.insert(0, _other_pooling(fault, index, op, kind, op.name[:3], f"F.{kind}_pool{rank}d"))
        pads, (ours, theirs, fill) = (
            keras_pads(step, sizes, list(window), strides),
            pads_before(fault, step, op, rank),
        )
        own = [(n, n) for n in per_axis(op.kwargs.get("padding", 0), rank)]
        if not causes and plus(ours, pads) != plus(theirs, own):
            causes.append(
                other_padding(
                    fault, index, op, plus(ours, pads), plus(theirs, own), ", value=-torch.inf" * (kind == "max")
                )
            )
        elif not causes and (
            (any(map(any, ours)) and any(map(any, own))) or (fill != "constant -inf" and _counts_padding(op, pads, own))
        ):
            causes.append(_edges(fault, index, op, kind, zeros=any(map(any, ours))))
        if causes:
            exact = kind == "max" or all(before == after for before, after in pads)
            verified = exact and works_alone(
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
