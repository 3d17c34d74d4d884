"""A rating from a user's embedding and an item's, joined and passed through an MLP."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 689


def build():
    user = keras.Input((), dtype="int32", name="user")
    item = keras.Input((), dtype="int32", name="item")
    taste = layers.Embedding(20, 8, name="users")(user)
    traits = layers.Embedding(30, 8, name="items")(item)
    x = layers.Concatenate(name="join")([taste, traits])
    x = layers.Dense(16, activation="relu", name="hidden")(x)
    model = keras.Model([user, item], layers.Dense(1, name="rating")(x), name="recommender")
    # Plain SGD: where a batch repeats an id, Keras's adaptive optimizers square its gradients one by one,
    # and PyTorch's square their sum.
    model.compile(keras.optimizers.SGD(0.05), "mean_squared_error")
    return model


def inputs():
    rng = np.random.default_rng(0)
    return [rng.integers(20, size=16, dtype="int32"), rng.integers(30, size=16, dtype="int32")]


def targets():
    return np.random.default_rng(1).integers(1, 6, size=(16, 1)).astype("float32")
