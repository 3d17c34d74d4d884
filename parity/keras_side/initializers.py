"""Describe the distribution that each weight is first drawn from, whatever it holds now."""

from __future__ import annotations

import ast
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from parity.keras_side.layers import Index
from parity.keras_side.libraries import library_of
from parity.keras_side.names import initializers_in_source
from parity.keras_side.optimizer import is_stock
from parity.recording.data import TRUNCATED, Initial


def kept_by_layers(index: Index, what: str) -> dict[int, Any]:
    """By weight, what its layer keeps for it under a name such as `kernel_initializer`."""
    found = {}
    for layer in index.layers:
        for name, weight in vars(layer).items():
            stem = re.sub("(?<=.)_kernel$", "", name.lstrip("_"))
            kept = getattr(layer, f"{stem}_{what}", None) if id(weight) in index.position else None
            if kept is not None:
                found[index.position[id(weight)]] = kept
    return found


def of_model(index: Index) -> list[Initial | None]:
    """None for a weight that is not trained, or whose initialiser is not kept or is the user's own code."""
    kept = {**_written_in_source(index), **kept_by_layers(index, "initializer")}
    # In newer releases, an `EinsumDense` counts its fans by its equation.
    equations = {id(e.kernel): e.equation for e in index.layers if hasattr(e, "_update_kernel_initializer")}
    found = [
        _described(kept[n], weight.shape, equations.get(id(index.variables[n])))
        if weight.trainable and n in kept
        else None
        for n, weight in enumerate(index.weights)
    ]
    for layer in index.layers:
        position = index.position.get(id(vars(layer).get("bias")))
        if getattr(layer, "unit_forget_bias", False) and position is not None:
            is_zero = found[position] == Initial("constant", 0.0, 0.0)
            found[position] = Initial("forget gate", 0.25, math.sqrt(3) / 4) if is_zero else None
    return found


def _written_in_source(index: Index) -> dict[int, Any]:
    """Keras forgets the initialiser that `add_weight` was given, so it is read from the source where it is plain."""
    stock, found = library_of(index.model).initializers, {}
    for layer in index.layers:
        for weight, written in initializers_in_source(layer):
            with suppress(Exception):  # it is computed
                if isinstance(written, ast.Call):
                    name = re.sub("_initializer$", "", getattr(written.func, "attr", getattr(written.func, "id", "")))
                    args = [_value(argument, layer) for argument in written.args]
                    made = type(stock.get(name))(
                        *args, **{str(k.arg): _value(k.value, layer) for k in written.keywords}
                    )
                else:
                    made = stock.get("glorot_uniform" if written is None else _value(written, layer))
                found[index.position[id(weight)]] = made
    return found


def _value(written: Any, layer: Any) -> Any:
    is_own = isinstance(written, ast.Attribute) and getattr(written.value, "id", None) == "self"
    return vars(layer)[written.attr] if is_own else ast.literal_eval(written)


def _described(initializer: Any, shape: list[int], equation: str | None) -> Initial | None:
    if not is_stock(type(initializer)):
        return None
    names, settings = {cls.__name__ for cls in type(initializer).__mro__}, vars(initializer)
    if names & {"Zeros", "Ones", "Constant"}:
        value = settings.get("value", float("Ones" in names))
        return Initial("constant", float(value), 0.0) if np.ndim(value) == 0 else None
    if "RandomUniform" in names:
        low, high = float(settings["minval"]), float(settings["maxval"])
        return Initial("uniform", (low + high) / 2, (high - low) / math.sqrt(12))
    if "RandomNormal" in names:
        return Initial("normal", float(settings["mean"]), float(settings["stddev"]))
    if "TruncatedNormal" in names:
        return Initial("truncated", float(settings["mean"]), float(settings["stddev"]) * TRUNCATED)
    if "Orthogonal" in names:
        gain = float(settings["gain"])
        return Initial("orthogonal", 0.0, gain / math.sqrt(max(math.prod(shape[:-1]), shape[-1])), gain)
    if "VarianceScaling" not in names:
        return None
    inputs, outputs = settings.get("input_axes"), settings.get("output_axes")
    if equation and None in (inputs, outputs):
        kernel, _, result = equation.partition(",")[2].partition("->")
        inputs, outputs = (
            [n for n, axis in enumerate(kernel) if (axis in result) == is_out] for is_out in (False, True)
        )
    fan_in, fan_out = _fans(shape, inputs, outputs)
    fan = {"fan_in": fan_in, "fan_out": fan_out}.get(settings["mode"], (fan_in + fan_out) / 2)
    kinds: dict[str, Any] = {"uniform": "uniform", "untruncated_normal": "normal"}
    return Initial(kinds.get(settings["distribution"], "truncated"), 0.0, math.sqrt(settings["scale"] / max(fan, 1)))


def _fans(shape: list[int], inputs: Any, outputs: Any) -> tuple[int, int]:
    if inputs is not None and outputs is not None:
        return math.prod(shape[axis] for axis in inputs), math.prod(shape[axis] for axis in outputs)
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
