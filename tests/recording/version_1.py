"""The committed recording in format 1, and its PyTorch twin.

Users keep such files after their Keras code is gone, so every release must still read this one.
`python -m tests.recording.version_1` wrote it. A new format gets a new file beside it.
"""

from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("version_1.parity")


def keras_model():
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((5,), name="features"),
            keras.layers.Dense(4, activation="tanh", name="hidden"),
            keras.layers.BatchNormalization(name="norm"),
            keras.layers.Dense(2, name="scores"),
        ],
        name="version_1",
    )
    model.compile(optimizer=keras.optimizers.SGD(0.1), loss="mse")
    return model


def torch_model(eps=1e-3):
    from torch import nn

    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.BatchNorm1d(4, eps=eps, momentum=0.01), nn.Linear(4, 2))


def data():
    rng = np.random.default_rng(0)
    return rng.normal(size=(8, 5)).astype("float32"), rng.normal(size=(8, 2)).astype("float32")


if __name__ == "__main__":
    import parity

    inputs, targets = data()
    parity.record(keras_model(), PATH, inputs, targets=targets)
