"""Time `parity.check` in a process that has both frameworks loaded: `python -m benchmarks.warm CASE [SIZE]`.

Prints the seconds, the seconds of a baseline where there is one, and the process's peak bytes.
"""

import resource
import runpy
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch
from torch import nn

import parity
from benchmarks import resnet, sequences
from models_keras import mlp as keras_mlp
from models_torch import mlp as torch_mlp


class Branches(nn.Module):
    """Declared and called in the opposite order to Keras's."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.branches, self.head = nn.ModuleList(nn.Linear(64, 64) for _ in range(count)), nn.Linear(64 * count, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([branch(x).relu() for branch in self.branches][::-1], dim=1))


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def _with_its_port(model: Any, inputs: np.ndarray) -> tuple[Any, nn.Module, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        parity.port(model, f"{folder}/port.py", inputs)
        return model, runpy.run_path(f"{folder}/port.py")["build"](), inputs


def pair(case: str, size: int) -> tuple[Any, nn.Module, np.ndarray]:
    if case == "resnet":
        return (
            keras.applications.ResNet50(weights=None, classifier_activation=None),
            resnet.build(),
            noise(2, 224, 224, 3),
        )
    if case == "transformer":
        return _with_its_port(sequences.transformer(), sequences.tokens(8, size))
    if case == "lstm":
        return _with_its_port(sequences.bidirectional_lstm(), sequences.tokens(16, size))
    if case == "rows":
        return keras_mlp.build(), torch_mlp.build(), noise(size, 784)
    x = keras.Input((64,))
    if case == "branches":
        joined = keras.layers.Concatenate()([keras.layers.Dense(64, "relu")(x) for _ in range(size)])
        return keras.Model(x, keras.layers.Dense(10)(joined)), Branches(size), noise(16, 64)
    sys.setrecursionlimit(10 * size + 1000)  # Keras builds its graph by recursion
    model = keras.Sequential([x, *(keras.layers.Dense(64, "relu") for _ in range(size))])
    return model, nn.Sequential(*(part for _ in range(size) for part in (nn.Linear(64, 64), nn.ReLU()))), noise(16, 64)


def forward_and_backward(model: Any, port: nn.Module, inputs: np.ndarray) -> None:
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(model(inputs))
    tape.gradient(total, model.trainable_weights)
    port.eval()(torch.tensor(np.moveaxis(inputs, -1, 1)).contiguous()).sum().backward()


def seconds(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, "import gc; gc.enable()", number=1, repeat=4)[1:])


if __name__ == "__main__":
    case, size = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 0
    arguments = pair(case, size)
    checking = seconds(lambda: parity.assert_parity(*arguments))
    baseline = seconds(lambda: forward_and_backward(*arguments)) if case in ("resnet", "transformer", "lstm") else 0.0
    print(checking, baseline, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
