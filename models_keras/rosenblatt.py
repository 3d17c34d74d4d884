"""Rosenblatt's network: the hidden layer is random and stays so, and only the response learns."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 705  # 672 frozen + 33


def build():
    model = keras.Sequential(
        [
            keras.Input((20,)),
            layers.Dense(32, activation="relu", trainable=False, name="association"),
            layers.Dense(1, name="response"),
        ],
        name="rosenblatt",
    )
    model.compile(keras.optimizers.SGD(0.1), "hinge")
    return model


def inputs():
    return np.random.default_rng(0).random((8, 20), dtype="float32")


def targets():
    return np.random.default_rng(1).choice([-1, 1], size=(8, 1)).astype("float32")
