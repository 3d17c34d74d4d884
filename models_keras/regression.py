"""Two numbers: an output with no activation, over a softplus hidden layer."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 242


def build():
    model = keras.Sequential(
        [
            keras.Input((12,)),
            layers.Dense(16, activation="softplus", name="hidden"),
            layers.Dense(2, name="values"),
        ],
        name="regression",
    )
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9, nesterov=True), "mean_squared_error")
    return model


def inputs():
    return np.random.default_rng(0).standard_normal((8, 12), dtype="float32")


def targets():
    return np.random.default_rng(1).standard_normal((8, 2), dtype="float32")
