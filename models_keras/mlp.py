"""A 784-128-64-10 digit classifier that returns raw scores."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 109_386  # 100,480 + 8,256 + 650


def build():
    model = keras.Sequential(
        [
            keras.Input((784,)),
            layers.Dense(128, activation="relu", name="hidden1"),
            layers.Dense(64, activation="relu", name="hidden2"),
            layers.Dense(10, name="scores"),
        ],
        name="mlp",
    )
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def inputs():
    return np.random.default_rng(0).random((8, 784), dtype="float32")


def targets():
    return np.arange(8)
