"""The dense half of a Transformer block: normalise, widen, GELU, narrow, and add the input back."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 2_160


def build():
    tokens = keras.Input((6, 16))
    x = layers.LayerNormalization(epsilon=1e-6, name="norm")(tokens)
    x = layers.Dense(64, activation="gelu", name="widen")(x)
    x = layers.Dense(16, name="narrow")(x)
    model = keras.Model(tokens, layers.Add(name="shortcut")([tokens, x]), name="feed_forward")
    model.compile(keras.optimizers.AdamW(global_clipnorm=1.0), "mean_squared_error")
    return model


def inputs():
    return np.random.default_rng(0).standard_normal((4, 6, 16), dtype="float32")


def targets():
    return np.random.default_rng(1).standard_normal((4, 6, 16), dtype="float32")
