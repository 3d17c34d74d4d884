"""XOR with its weights set by hand: relu(x1 + x2) - 2 * relu(x1 + x2 - 1)."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 8


def build():
    model = keras.Sequential(
        [
            keras.Input((2,)),
            layers.Dense(2, activation="relu", name="hidden"),
            layers.Dense(1, use_bias=False, name="answer"),
        ],
        name="xor",
    )
    model.set_weights([np.ones((2, 2)), np.array([0.0, -1.0]), np.array([[1.0], [-2.0]])])
    model.compile(keras.optimizers.SGD(0.01), "mean_squared_error")
    return model


def inputs():
    # On the four corners the loss is zero, so the points near them give training something to do.
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    return np.concatenate([corners, corners + np.random.default_rng(0).normal(0, 0.1, (4, 2))], dtype="float32")


def targets():
    return np.array([[0], [1], [1], [0]] * 2, dtype="float32")
