"""Take the user's inputs as Keras does, or make some from the model's input shapes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from parity.errors import CannotCheck, some, summary
from parity.keras_side.filling import texts
from parity.keras_side.layers import weights_of
from parity.keras_side.uses import Use
from parity.recording import seeded
from parity.recording.data import Array, as_text, is_text

_ROWS = (2, 16)  # the fewest and the most; large rows are evidence enough, and make a large recording
_VALUES = 13_000
_SIZE = (int, type(None))
_FREE_SIZE = {3: 12}  # for an axis of any length, by rank; images get 32


@dataclass(frozen=True)
class Inputs:
    arrays: list[Array]
    names: list[str]
    form: str  # "one", "list" or "dict"
    has_batch_axis: bool = True  # as far as is known

    @property
    def rows(self) -> int:
        return len(self.arrays[0]) if self.arrays[0].ndim else 1

    @property
    def shown_names(self) -> list[str]:
        """Keras's automatic names count every model in the process, and tell the user nothing."""
        return self.names if self.form == "dict" else [f"input {index}" for index in range(len(self.names))]

    @property
    def divisible(self) -> bool:
        return self.has_batch_axis and all(array.ndim and len(array) == self.rows for array in self.arrays)

    def part(self, start: int, count: int) -> Inputs:
        return replace(self, arrays=[a[start : start + count] for a in self.arrays]) if self.divisible else self

    def packed(self, tensors: list[Any]) -> Any:
        if self.form == "dict":
            return dict(zip(self.names, tensors))
        return tensors if self.form == "list" else tensors[0]


def _named_inputs(model: Any) -> dict[str, Any]:
    structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    return dict(structure) if isinstance(structure, dict) else {}


def declared(model: Any) -> dict[str, Any]:
    """The symbolic inputs of a functional or Sequential model, by name."""
    if named := _named_inputs(model):
        return named
    return {tensor.name.split(":")[0]: tensor for tensor in getattr(model, "inputs", None) or []}


def declared_outputs(model: Any) -> tuple[dict[str, Any], bool]:
    """The symbolic outputs by name, and whether the model returns them as a dict."""
    structure = getattr(model, "_outputs_struct", getattr(model, "_nested_outputs", None))
    if isinstance(structure, dict):
        return dict(structure), True
    outputs = getattr(model, "outputs", None) or []
    return dict(zip(getattr(model, "output_names", None) or ["the target"], outputs)), False


def dtype_of(spec: Any) -> str:
    return tf.as_dtype(spec.dtype).name


def given_names(model: Any) -> list[str]:
    """The names of several inputs, if the user chose them all. Keras's own count every model in the process."""
    names = list(declared(model))
    return (
        []
        if len(names) < 2 or any(re.fullmatch(r"(input_layer|keras_tensor|input)(_\d+)?", n) for n in names)
        else names
    )


def as_arrays(given: Any, what: str) -> Inputs:
    kinds = "numbers or of strings" if what == "inputs" else "numbers"

    def array(value: Any) -> Array:
        try:
            result = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        except (ValueError, TypeError) as error:
            raise CannotCheck(f"the {what} are not arrays: {summary(error)}") from error
        is_strings = result.dtype.kind in "US" or (
            is_text(result) and all(isinstance(s, (str, bytes)) for s in result.flat)
        )
        if is_strings and what == "inputs":
            result = as_text(result)
        elif result.dtype.kind not in "biuf" and "float" not in result.dtype.name:
            raise CannotCheck(f"the {what} must be arrays of {kinds}, but one holds {result.dtype}")
        if not result.size:
            raise CannotCheck(f"the {what} are empty: one has the shape {result.shape}")
        return result.astype(result.dtype.newbyteorder("="), copy=False)

    if isinstance(given, Mapping) and given:
        return Inputs([array(value) for value in given.values()], [str(name) for name in given], "dict")
    if isinstance(given, (list, tuple)) and given and all(hasattr(item, "shape") for item in given):
        return Inputs([array(value) for value in given], [f"input {i}" for i in range(len(given))], "list")
    return Inputs([array(given)], ["input"], "one")


def take(model: Any, given: Any) -> Inputs:
    inputs, expected = as_arrays(given, "inputs"), declared(model)
    if not expected:
        dtype = "float64" if model.compute_dtype == "float64" else "float32"
        return replace(
            inputs,
            arrays=[a if a.dtype.kind in "biuO" and a.dtype != np.uint8 else a.astype(dtype) for a in inputs.arrays],
        )
    if len(inputs.arrays) != len(expected):
        advice = f" ({some(inputs.names)}). Name one array of a file as in data.npz:{inputs.names[0]}"
        raise CannotCheck(
            f"the Keras model takes {len(expected)} inputs ({', '.join(expected)}), not {len(inputs.arrays)}"
            + (advice if inputs.form == "dict" and len(expected) == 1 else "")
        )
    arrays = inputs.arrays
    if inputs.form == "dict" and len(expected) > 1:
        if set(inputs.names) != set(expected):
            raise CannotCheck(f"the Keras inputs are named {', '.join(expected)}, not {', '.join(inputs.names)}")
        arrays = [arrays[inputs.names.index(name)] for name in expected]
    fitted = [_fit(array, name, spec) for array, (name, spec) in zip(arrays, expected.items())]
    return Inputs(fitted, list(expected), _form(model, len(expected), by_name=inputs.form == "dict"))


def _form(model: Any, count: int, *, by_name: bool) -> str:
    if _named_inputs(model):
        return "dict"
    return "one" if count == 1 else "dict" if by_name else "list"


def _fit(array: Array, name: str, spec: Any) -> Array:
    shape = tuple(spec.shape)
    squeezed = shape[:-1] if shape[-1:] == (1,) and array.ndim == len(shape) - 1 else shape  # Keras adds that axis
    if array.ndim != len(squeezed) or any(n not in (None, m) for n, m in zip(squeezed[1:], array.shape[1:])):
        raise CannotCheck(f"the Keras input {name!r} has the shape {shape}, but the array given has {array.shape}")
    dtype = tf.as_dtype(spec.dtype)
    if (dtype == tf.string) != is_text(array):
        raise CannotCheck(f"the Keras input {name!r} has the type {dtype.name}, but the array given has {array.dtype}")
    if not dtype.is_floating:
        return array.astype(dtype.as_numpy_dtype, copy=False)
    return array.astype(np.float64 if dtype == tf.float64 else np.float32, copy=False)


def make_up(model: Any, seed: int, survey: Callable[[Inputs], list[Use]]) -> Inputs:
    """Seeded inputs. A trial call on zeros shows which of them are ids, and how large they may be."""
    specs = {name: (tuple(spec.shape), tf.as_dtype(spec.dtype)) for name, spec in declared(model).items()}
    built_for = getattr(model, "_build_shapes_dict", None) or {}
    if not specs and model.built and all(isinstance(n, _SIZE) for shape in built_for.values() for n in shape):
        specs = {name: ((None, *shape[1:]), tf.float32) for name, shape in list(built_for.items())[:1]}
    if not specs:
        state = "does not declare its input shapes" if model.built else "is not built"
        raise CannotCheck(f"the Keras model {state}: give inputs, or start it with keras.Input")
    shapes = [[n or _FREE_SIZE.get(len(shape), 32) for n in shape[1:]] for shape, _ in specs.values()]
    rows = next(iter(specs.values()))[0][0] or int(np.clip(_VALUES // max(map(math.prod, shapes)), *_ROWS))
    dtypes = [np.float32 if dtype.is_floating else dtype.as_numpy_dtype for _, dtype in specs.values()]
    zeros = [
        np.full((rows, *shape), "1" if np.dtype(dtype).kind == "O" else 0, dtype)
        for shape, dtype in zip(shapes, dtypes)
    ]
    inputs = Inputs(zeros, list(specs), _form(model, len(specs), by_name=False))
    may_look_up = any("embed" in weight.name for weight in weights_of(model)) or any(
        a.dtype.kind in "iO" for a in zeros
    )
    is_masked = any(hasattr(layer, "mask_value") for layer in model._flatten_layers())
    uses = survey(inputs) if may_look_up or is_masked else [Use(index) for index in range(len(zeros))]
    arrays = []
    for name, zero, use in zip(specs, zeros, uses):
        fraction = (seeded.uniform(zero.shape, seed, name) + 1) / 2
        if use.separator is not None:
            arrays.append(texts(zero.shape, use, 0, seed))
        elif use.rows or use.vocabulary:
            pool = np.array([value for value in use.vocabulary or range(use.rows) if value != use.filler])
            ids = pool[(fraction * len(pool)).astype(np.int64)]
            ids = ids if use.filler is None else np.where(_padding(zero.shape, seed), ids, use.filler)
            arrays.append(ids.astype(zero.dtype))
        elif is_text(zero):
            arrays.append(as_text((fraction * 100).astype(int)))
        elif zero.dtype == bool or (len(specs) > 1 and "mask" in name):
            arrays.append(_padding(zero.shape, seed).astype(zero.dtype))
        elif zero.dtype.kind == "f":
            values = seeded.noise(zero.shape, seed, name)
            if use.filler is not None and zero.ndim > 2:
                values = np.where(_padding(zero.shape[:-1], seed)[..., None], values, np.float32(use.filler))
            arrays.append(values)
        else:
            arrays.append((fraction * (256 if zero.dtype == np.uint8 else 2)).astype(zero.dtype))
    return replace(inputs, arrays=arrays)


def _padding(shape: tuple[int, ...], seed: int) -> Array:
    """True at real positions. Padding is at the end, and never fills a row."""
    if len(shape) < 2:
        return np.ones(shape, bool)
    lengths = 1 + ((seeded.uniform((*shape[:-1], 1), seed, "lengths") + 1) / 2 * shape[-1]).astype(int)
    lengths.flat[0] = shape[-1]
    return np.arange(shape[-1]) < lengths
