"""A radial-basis network: each hidden unit answers to the distance from its centre."""

import keras
import numpy as np
from keras import layers, ops

PARAMETERS = 51


class RadialBasis(layers.Layer):
    def __init__(self, units, gamma, **kwargs):
        super().__init__(**kwargs)
        self.units = units
        self.gamma = gamma

    def build(self, input_shape):
        spread = keras.initializers.RandomNormal(stddev=1.0)
        self.centres = self.add_weight(shape=(self.units, input_shape[-1]), initializer=spread, name="centres")

    def call(self, x):
        offsets = ops.expand_dims(x, 1) - self.centres
        return ops.exp(-self.gamma * ops.sum(ops.square(offsets), axis=-1))


def build():
    model = keras.Sequential(
        [keras.Input((4,)), RadialBasis(10, gamma=0.25, name="basis"), layers.Dense(1, name="value")],
        name="rbf",
    )
    model.compile("adam", "mean_squared_error")
    return model


def inputs():
    return np.random.default_rng(0).standard_normal((8, 4), dtype="float32")


def targets():
    return np.sin(inputs().sum(axis=1, keepdims=True))
