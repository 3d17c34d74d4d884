"""For a Keras model that is the port: take PyTorch's samples, and try other settings on the live layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from parity.errors import CannotCheck
from parity.keras_side.capture.patches import replaced
from parity.keras_side.inputs import as_arrays, declared
from parity.keras_side.layers import Index
from parity.keras_side.libraries import library_of
from parity.keras_side.live import LiveRecording
from parity.recording.data import Array

_FEW = 4  # channels, as images and most signals have


def recording(model: Any, inputs: Any, *, targets: Any = None, seed: int = 0) -> LiveRecording:
    """Samples that fit Keras as they are stay so. Others are taken to have their channels first."""
    shapes = {name: tuple(spec.shape) for name, spec in declared(model).items()}
    if not shapes and inputs is not None and _has_unbuilt_convolution(model):  # it would take any layout
        data = as_arrays(inputs, "inputs")
        arrays = [np.moveaxis(a, 1, -1) if a.ndim > 2 and a.shape[1] <= _FEW < a.shape[-1] else a for a in data.arrays]
        return LiveRecording(model, data.packed(arrays), targets=targets, seed=seed)
    if not shapes:  # only a call can tell
        try:
            return LiveRecording(model, inputs, targets=targets, seed=seed)
        except CannotCheck as error:
            try:
                return LiveRecording(model, _fitted(inputs, "inputs", {}), targets=targets, seed=seed)
            except CannotCheck:
                raise error from error.__cause__
    results = {str(position): tuple(output.shape) for position, output in enumerate(model.outputs)}
    targets = _fitted(targets, "targets", results)
    return LiveRecording(model, _fitted(inputs, "inputs", shapes), targets=targets, seed=seed)


def _has_unbuilt_convolution(model: Any) -> bool:
    return any(hasattr(layer, "kernel_size") and not layer.built for layer in model._flatten_layers())


def _fitted(given: Any, what: str, shapes: Mapping[str, Sequence[int | None]]) -> Any:
    if given is None:
        return None
    data = as_arrays(given, what)
    in_order = [*shapes.values(), *[None] * len(data.arrays)]
    wanted = (shapes.get(name, shape) for name, shape in zip(data.names, in_order))
    return data.packed([_channels_last(array, shape) for array, shape in zip(data.arrays, wanted)])


def _channels_last(array: Array, shape: Sequence[int | None] | None) -> Array:
    if array.ndim < 3:
        return array
    moved = [np.moveaxis(array, axis, -1) for axis in (1, 2)]  # a video may have them after its time axis
    if shape is None:
        return moved[0] if array.dtype.kind in "fu" else array
    fitting = (
        each
        for each in (array, *moved)
        if each.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape[1:], each.shape[1:]))
    )
    return next(fitting, array)


@contextmanager
def with_settings(model: Any, fixes: Sequence[Mapping[str, Mapping[str, Any]]]) -> Iterator[None]:
    """Give some layers, by their paths, other settings for a while."""
    index = Index(model)
    layers = {index.paths[key]: stock.layer for key, stock in reversed(list(index.stock.items())) if stock}
    with ExitStack() as stack:
        for path, changes in (item for fix in fixes for item in fix.items()):
            for name, value in changes.items():
                if path not in layers or name not in vars(layers[path]):
                    raise CannotCheck(f"{name} is fixed when the layer {path!r} is built")
                held = library_of(model).activations.get(value) if name == "activation" else value
                stack.enter_context(replaced(layers[path], name, held))
        yield
