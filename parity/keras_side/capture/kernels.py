"""Record a TensorFlow kernel as a node. Kernels show the raw operations that no known function stands for."""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from parity.keras_side.capture.builder import Builder, EagerTensor
from parity.keras_side.layers import backing
from parity.program.vocabulary import translate

_DISTRIBUTIONS = {"Normal": "normal", "Uniform": "uniform"}
_MOST_INLINE = 16  # integers in a constant that is written out in the node, as a shape or a list of axes is
_PER_PROCESS = ("token", "shared_name", "config_proto")  # attributes that would make two recordings differ


def is_random(kernel: str) -> bool:
    return "Random" in kernel


def record_kernel(builder: Builder, kernel: str, inputs: Any, attributes: Any, outputs: Any) -> None:
    if kernel == "ReadVariableOp" and id(inputs[0]) not in builder.positions:
        return  # it is no weight of the model, so what was read counts as a constant
    operands = [_operand(builder, tensor) for tensor in inputs]
    results = [builder.result(tensor) for tensor in outputs or () if isinstance(tensor, EagerTensor)]
    definition = op_def_registry.get(kernel)
    if is_random(kernel) and results:
        distribution = next((name for word, name in _DISTRIBUTIONS.items() if word in kernel), "other")
        builder.add("draw", tuple(operands), {"distribution": distribution}, results)
    elif definition is None:  # a compiled function, whose name has a serial number
        builder.add("kernel.function", tuple(operands), {}, results)
    else:
        given = dict(zip(attributes[::2], attributes[1::2])) if attributes else {}
        args, kwargs = _grouped(definition, operands, given), builder.argument(_settings(definition, given))
        builder.add(*translate(f"kernel.{kernel.lower()}", args, kwargs), results)


def _grouped(definition: Any, operands: list[Any], attributes: dict[str, Any]) -> tuple[Any, ...]:
    """The operands by parameter. They arrive in one flat list, though a parameter may take several."""
    rest = iter(operands)
    args: list[Any] = []
    for parameter in definition.input_arg:
        if parameter.number_attr or parameter.type_list_attr:
            count = attributes.get(parameter.number_attr) or len(attributes.get(parameter.type_list_attr) or ())
            args.append(list(islice(rest, count)))
        else:
            args.append(next(rest, None))
    return tuple(args)


def _settings(definition: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that do not follow from the operands, with their defaults."""
    implied = {
        name for each in definition.input_arg for name in (each.type_attr, each.number_attr, each.type_list_attr)
    }
    settings = {}
    for attribute in definition.attr:
        if attribute.name not in implied and attribute.name not in _PER_PROCESS:
            value = attributes.get(attribute.name)
            value = _default(attribute.default_value) if value is None else value
            settings[attribute.name] = tf.as_dtype(value) if attribute.type == "type" and value else value
    return settings


def _default(message: Any) -> Any:
    """The one field that is set in an attribute's default value."""
    if message.HasField("list"):
        return [item for _, items in message.list.ListFields() for item in items]
    return next((value for _, value in message.ListFields()), None)


def _operand(builder: Builder, tensor: Any) -> Any:
    if isinstance(tensor, EagerTensor) and builder.known(tensor) is None:
        with builder.paused():
            position = _read_unseen(builder, tensor) if tensor.dtype.is_floating else None
            if position is not None:
                return builder.weight(position)
            is_short = tensor.dtype.is_integer and tensor.shape.num_elements() <= _MOST_INLINE
            if is_short or (tensor.shape.rank == 0 and tensor.dtype in (tf.float32, tf.float64)):
                return np.asarray(tensor).tolist()
    return builder.argument(tensor)


def _read_unseen(builder: Builder, tensor: Any) -> int | None:
    """TensorFlow may read a variable for a kernel without telling. Such a read shares the variable's memory."""
    for position in builder.index.by_shape.get(tuple(tensor.shape), ()):
        if np.may_share_memory(backing(builder.index.variables[position]).value()._numpy(), tensor._numpy()):
            return position
    return None
