"""Yes or no: one sigmoid output, over a tanh hidden layer."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 225


def build():
    model = keras.Sequential(
        [
            keras.Input((12,)),
            layers.Dense(16, activation="tanh", name="hidden"),
            layers.Dense(1, activation="sigmoid", name="probability"),
        ],
        name="binary",
    )
    model.compile("rmsprop", "binary_crossentropy")
    return model


def inputs():
    return np.random.default_rng(0).standard_normal((8, 12), dtype="float32")


def targets():
    return np.random.default_rng(1).integers(2, size=(8, 1)).astype("float32")
