"""Ask a Keras model what it wants of a table's columns."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.keras_side.inputs import declared, declared_outputs, dtype_of
from parity.project.table import Table, Wanted


def as_inputs(table: Table, model: Any) -> Any:
    wanted = {name: Wanted(tuple(spec.shape[1:]), dtype_of(spec)) for name, spec in declared(model).items()}
    arrays = table.arrays(wanted or {"the input": Wanted()})
    return arrays if len(arrays) > 1 else next(iter(arrays.values()))


def as_targets(table: Table, model: Any) -> Any:
    """A target has its output's shape, or else it holds the classes that the output has scores for."""
    outputs, by_name = declared_outputs(model)
    arrays = table.arrays(dict.fromkeys(outputs or ["the target"], Wanted()))
    for name, output in outputs.items():
        array, shape = arrays[name], tuple(output.shape[1:])
        if None not in shape and array.shape[1] == np.prod(shape):
            arrays[name] = array.reshape(-1, *shape)
        elif not (array % 1).any():
            arrays[name] = (array[:, 0] if array.shape[1] == 1 else array).astype(np.int64)
    return arrays if by_name else list(arrays.values()) if len(arrays) > 1 else next(iter(arrays.values()))
