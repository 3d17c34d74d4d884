"""Resizing with another interpolation."""

from collections.abc import Iterator

from parity.layers.resizing import Resizing
from parity.program.edits import SetArguments
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft


def mode(difference: StepDifference) -> Iterator[Draft]:
    for (index, step), (position, op) in zip(difference.steps(Resizing), difference.ops_of(Resizing), strict=False):
        keras = f"mode={step.mode!r}, align_corners=None"
        torch = f"mode={op.kwargs['mode']!r}, align_corners={op.kwargs['align_corners'] or None}"
        message = f"Keras resizes with {keras}, and PyTorch with {torch}"
        fix: object = SetArguments(position, {"mode": step.mode, "align_corners": None})
        if step.mode == "bicubic":
            message, fix = f"{message}; their bicubic interpolations differ", "use bilinear on both sides"
        if keras != torch or step.mode == "bicubic":
            yield from difference.trying(
                difference.draft("interpolation", message, fix, keras, torch, step=index, op=op)
            )
