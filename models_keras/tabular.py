"""A classifier for tables, with batch norm, dropout, an L2 penalty and He initialisation."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 1_203  # 96 of them are moving statistics


def build():
    kernel = {"kernel_initializer": "he_normal", "kernel_regularizer": keras.regularizers.L2(1e-3)}
    x = columns = keras.Input((14,))
    for block, width in enumerate([32, 16], start=1):
        x = layers.Dense(width, use_bias=False, name=f"hidden{block}", **kernel)(x)
        x = layers.BatchNormalization(name=f"norm{block}")(x)
        x = layers.ReLU(name=f"relu{block}")(x)
        x = layers.Dropout(0.2, name=f"dropout{block}")(x)
    model = keras.Model(columns, layers.Dense(3, name="scores", **kernel)(x), name="tabular")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def inputs():
    return np.random.default_rng(0).standard_normal((16, 14), dtype="float32")


def targets():
    return np.random.default_rng(1).integers(3, size=16)
