"""Resizing with another interpolation, or another idea of where a pixel is."""

from collections.abc import Iterator
from itertools import chain

from parity.layers.resizing import Resizing
from parity.program.edits import Expression, Redefine, SetArguments
from parity.program.graph import Op
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft

# TensorFlow 1 starts its grid at the first pixel's corner. That is an aligned grid with one more row and column.
_LEGACY = (
    'F.interpolate(F.pad(x, (0, 1, 0, 1), mode="replicate"), ({}, {}), mode="bilinear", align_corners=True)'
    "[..., :-1, :-1]"
)


def conventions(difference: StepDifference) -> Iterator[Draft]:
    """Try each of PyTorch's conventions, whether Keras resizes with a layer or with a function."""
    layers = difference.steps(Resizing)
    step = next((index for index, _ in (*layers, *difference.nodes_named("resize"))), None)
    for position, op in difference.ops_of(Resizing):
        torch = _settings(op.kwargs["mode"], op.kwargs["align_corners"], op.kwargs["antialias"])
        guesses = chain(_other_settings(difference, step, position, torch), _legacy(difference, step, op))
        if found := difference.first_that_mends(guesses):
            yield from found
            return
        if any(layer.mode == "bicubic" for _, layer in layers):
            message = "the bicubic interpolations differ, and at this size no setting makes them equal"
            advice = "use bilinear on both sides"
            yield difference.draft("interpolation", message, advice, "bicubic", _words(torch), step=step, op=op)


def _other_settings(
    difference: StepDifference, step: int | None, position: int, torch: dict[str, object]
) -> Iterator[Draft]:
    op = difference.ops[position]
    for keras in _every_setting(len(difference.graph.values[op.outputs[0]].shape)):
        if changed := {name: value for name, value in keras.items() if value != torch[name]}:
            message = f"Keras resizes as PyTorch does with {_words(keras)}, and the port has {_words(torch)}"
            fix = SetArguments(position, changed)
            yield difference.draft("interpolation", message, fix, _words(keras), _words(torch), step=step, op=op)


def _settings(mode: str, align_corners: bool | None = None, antialias: bool = False) -> dict[str, object]:
    return {"mode": mode, "align_corners": align_corners or None, "antialias": antialias}


def _every_setting(rank: int) -> Iterator[dict[str, object]]:
    for mode in Resizing.torch_modes(rank):
        yield _settings(mode)
        if mode.endswith(("linear", "cubic")):
            yield from (_settings(mode, align_corners=True), _settings(mode, antialias=True))


def _words(settings: dict[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items() if value)


def _legacy(difference: StepDifference, step: int | None, op: Op) -> Iterator[Draft]:
    given, made = (difference.graph.values[value].shape[2:] for value in (op.inputs[0], op.outputs[0]))
    message = (
        "Keras uses the bilinear resize of TensorFlow 1, which has no half-pixel offset, and no setting of interpolate"
        " does the same"
    )
    scaled = [
        f"{after // before} * x.shape[{axis}] + 1"
        for axis, (before, after) in enumerate(zip(given, made, strict=True), 2)
    ]
    fixed = [after + 1 for after in made]
    for sizes in ((fixed, scaled) if op.kwargs["size"] else (scaled,)) if len(made) == 2 else ():
        fix = Redefine(op.outputs[0], Expression(_LEGACY.format(*sizes), {"x": op.inputs[0]}))
        yield difference.draft("interpolation", message, fix, "no offset", "half-pixel offset", step=step, op=op)
