"""A Transformer encoder block: self-attention, then a feed-forward network, each added back and normalised."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 2_224


def build():
    tokens = keras.Input((6, 16))
    attended = layers.MultiHeadAttention(num_heads=2, key_dim=8, name="attention")(tokens, tokens)
    x = layers.LayerNormalization(epsilon=1e-6, name="norm1")(tokens + attended)
    y = layers.Dense(32, activation="relu", name="widen")(x)
    y = layers.Dense(16, name="narrow")(y)
    model = keras.Model(tokens, layers.LayerNormalization(epsilon=1e-6, name="norm2")(x + y), name="encoder")
    model.compile(keras.optimizers.Adam(beta_2=0.98), "mean_squared_error")
    return model


def inputs():
    return np.random.default_rng(0).standard_normal((4, 6, 16), dtype="float32")


def targets():
    return np.random.default_rng(1).standard_normal((4, 6, 16), dtype="float32")
