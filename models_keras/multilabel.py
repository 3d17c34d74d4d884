"""Any of four labels: a sigmoid for each, over a sigmoid hidden layer."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 276


def build():
    model = keras.Sequential(
        [
            keras.Input((12,)),
            layers.Dense(16, activation="sigmoid", name="hidden"),
            layers.Dense(4, activation="sigmoid", name="probabilities"),
        ],
        name="multilabel",
    )
    model.compile("adamax", "binary_crossentropy")
    return model


def inputs():
    return np.random.default_rng(0).standard_normal((8, 12), dtype="float32")


def targets():
    return np.random.default_rng(1).integers(2, size=(8, 4)).astype("float32")
