"""One of five classes: a softmax output, over a ReLU hidden layer."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 293


def build():
    model = keras.Sequential(
        [
            keras.Input((12,)),
            layers.Dense(16, activation="relu", name="hidden"),
            layers.Dense(5, activation="softmax", name="probabilities"),
        ],
        name="multiclass",
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def inputs():
    return np.random.default_rng(0).standard_normal((8, 12), dtype="float32")


def targets():
    return np.random.default_rng(1).integers(5, size=8)
