"""Two convolutions and a dense head. Flatten gives the head its rows in height, width, channel order."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 2_330


def build():
    model = keras.Sequential(
        [
            keras.Input((12, 10, 3)),
            layers.Conv2D(6, 3, padding="same", activation="relu", name="conv1"),
            layers.MaxPooling2D(name="pool"),
            layers.Conv2D(8, 3, activation="relu", name="conv2"),
            layers.Flatten(name="flatten"),
            layers.Dense(16, activation="relu", name="hidden"),
            layers.Dense(10, name="scores"),
        ],
        name="cnn",
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def inputs():
    return np.random.default_rng(0).random((4, 12, 10, 3), dtype="float32")


def targets():
    return np.random.default_rng(1).integers(10, size=4)
