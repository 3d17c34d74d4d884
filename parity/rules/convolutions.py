"""Convolutions with another stride, dilation or padding."""

from collections.abc import Iterator

import numpy as np

from parity.layers.convolution import Convolution, TransposedConvolution
from parity.layers.window import per_axis
from parity.program.edits import Expression, InTurn, Redefine, SetArguments
from parity.program.graph import Op
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.windows import WindowPair


class _PadModuleWithZeros(SetArguments):
    """A convolution module with another `padding_mode` calls `F.pad` itself."""

    def __str__(self) -> str:
        return 'use padding_mode="zeros"'


def convolution(difference: StepDifference) -> Iterator[Draft]:
    for index, step, position, op in difference.paired(Convolution):
        if (window := step.torch_window(op)) is None:
            continue
        pair = WindowPair(difference, index, step, position, op, window)
        drafts = [
            *pair.other_setting("stride", "stride", step.window.stride, window.stride),
            *pair.other_setting("dilation", "dilation", step.window.dilation, window.dilation),
        ]
        if isinstance(step, TransposedConvolution):
            drafts = drafts or _other_crop(pair, step)
        elif not drafts and difference.distance and (crop := _crop_after(pair)):
            yield from difference.first_that_mends(_other_end(pair, crop))
            drafts = _other_fill(pair)
        else:
            drafts = (drafts or pair.other_padding()) + _other_fill(pair)
        output = difference.plan.pairing.bindings[index].output
        yield from pair.trying(drafts, op.outputs[0] if output is None else output)


def _crop_after(pair: WindowPair) -> Op | None:
    """The slice that cuts the result down to Keras's size. Causal ports often pad both ends, and then drop one."""
    difference, values = pair.difference, pair.difference.graph.values
    size, made = difference.tensors[pair.step.outputs[0]].size, pair.op.outputs[0]
    crops = (op for _, op in difference.ops_named("getitem") if values[op.outputs[0]].size == size < values[made].size)
    return next(
        (op for op in crops if pair.position in difference.graph.between(op.inputs, difference.starts)[0]), None
    )


def _other_end(pair: WindowPair, crop: Op) -> Iterator[Draft]:
    """Cut off just what PyTorch pads beyond Keras."""
    extra = np.subtract(pair.torch_pads, pair.keras_pads) // np.array(pair.window.stride)[:, None]
    kept = ", ".join(f"{before or ''}:{-after or ''}" for before, after in extra.tolist())
    message = f"Keras pads {pair.keras_pads}, and PyTorch pads {pair.torch_pads} and then cuts off other positions"
    fix = Redefine(crop.outputs[0], Expression(f"x[:, :, {kept}]", {"x": crop.inputs[0]}))
    yield pair.difference.draft("padding", message, fix, step=pair.index, op=crop)


def _other_fill(pair: WindowPair) -> list[Draft]:
    mode, value = pair.pad_arguments["mode"], pair.pad_arguments["value"]
    if pair.pad is None or (mode == "constant" and not value):
        return []
    mode, is_in_module = f"constant {value}" if value else mode, pair.difference.ops[pair.pad].scope == pair.op.scope
    kind = _PadModuleWithZeros if is_in_module and pair.op.in_module else SetArguments
    fix = kind(pair.pad, {"mode": "constant", "value": 0.0})
    return [pair.draft("padding", f"Keras pads with zeros, and PyTorch with padding_mode={mode!r}", fix, "zeros", mode)]


def _other_crop(pair: WindowPair, step: TransposedConvolution) -> list[Draft]:
    """A transposed convolution's padding cuts its result down."""
    keras, torch = step.crop, list(per_axis(pair.op.kwargs["padding"], len(step.crop)))
    sizes, result = step.spatial(pair.difference.tensors[step.outputs[0]].shape), pair.op.outputs[0]
    if keras == torch and sizes == pair.difference.graph.values[result].shape[2:]:
        return []
    given = step.spatial(pair.difference.tensors[step.inputs[0]].shape)
    ends = [str(start + size) for start, size in zip(keras, sizes, strict=True)]
    if pair.has_free_sizes:
        rests = (int(end) - stride * n for end, stride, n in zip(ends, step.window.stride, given, strict=True))
        ends = [
            f"{s} * x.shape[{axis}] + {rest}"
            for axis, (s, rest) in enumerate(zip(step.window.stride, rests, strict=True), 2)
        ]
    crop = ", ".join(f"{start}:{end.removesuffix(' + 0')}" for start, end in zip(keras, ends, strict=True))
    uncropped = SetArguments(pair.position, {"padding": 0, "output_padding": 0})
    fix = InTurn(
        (uncropped, Redefine(result, Expression(f"y[..., {crop}]", {"y": result, "x": pair.source}), "keep {}"))
    )
    message = (
        f"Keras crops {keras} from the front of a transposed convolution's result, and PyTorch's padding crops {torch}"
    )
    return [pair.draft("padding", message, fix, keras, torch)]
