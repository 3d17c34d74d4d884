"""Sample a model's outputs in training mode, for random layers whose draws PyTorch cannot be given."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from parity.keras_side import own_step
from parity.keras_side.capture import tensors_in
from parity.keras_side.layers import to_numpy
from parity.recording import seeded
from parity.recording.data import Array, Pass

_DRAWS, _FEWEST_DRAWS = 256, 64
_VALUES = 500_000_000  # activations in all the draws
_VALUES_FOR_DROPOUT = 20_000_000  # a port seldom writes plain dropout by hand, so only a small model is sampled for it


def record(model: Any, inputs: Any, run: Pass) -> list[Array]:
    """For each output, a row of samples for each call. Empty if no call of the model gives random outputs."""
    size = sum(tensor.size for tensor in run.tensors)
    is_random = any(part.kind == "Noise" or part.settings.get("random") for part in run.parts)
    has_dropout = any("keep" in part.settings for part in run.parts)
    if own_step.only_trains(model) or not (is_random or (has_dropout and size * _DRAWS <= _VALUES_FOR_DROPOUT)):
        return []

    def call() -> list[Any]:
        return tensors_in(model(inputs, training=True))

    count = min(max(_VALUES // size, _FEWEST_DRAWS), _DRAWS)
    for draw in (tf.function(call, autograph=False), call):  # a graph is many times quicker, where the code allows one
        try:
            rows = [[seeded.few(to_numpy(output)) for output in draw()] for _ in range(count)]
        except Exception:
            continue
        return [np.array(each, np.float32) for each in zip(*rows)] if len(rows[0]) == len(run.outputs) else []
    return []
