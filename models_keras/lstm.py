"""A sequence classifier that reads an LSTM's last state."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 999


def build():
    model = keras.Sequential(
        [keras.Input((5, 7)), layers.LSTM(12, name="lstm"), layers.Dense(3, name="scores")],
        name="lstm",
    )
    model.compile("rmsprop", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def inputs():
    return np.random.default_rng(0).standard_normal((4, 5, 7), dtype="float32")


def targets():
    return np.random.default_rng(1).integers(3, size=4)
