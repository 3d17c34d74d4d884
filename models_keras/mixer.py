"""MLP-Mixer (Tolstikhin et al., 2021): dense layers that mix across patches and across channels in turn."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 3_052  # at the default sizes


def mlp(x, hidden, name):
    width = x.shape[-1]
    x = layers.Dense(hidden, activation="gelu", name=f"{name}_widen")(x)
    return layers.Dense(width, name=f"{name}_narrow")(x)


def block(x, token_hidden, channel_hidden, name):
    y = layers.LayerNormalization(epsilon=1e-6, name=f"{name}_token_norm")(x)
    y = mlp(layers.Permute((2, 1))(y), token_hidden, f"{name}_tokens")
    x = x + layers.Permute((2, 1))(y)
    y = layers.LayerNormalization(epsilon=1e-6, name=f"{name}_channel_norm")(x)
    return x + mlp(y, channel_hidden, f"{name}_channels")


def build(image=12, patch=4, blocks=2, width=16, token_hidden=8, channel_hidden=24, classes=10):
    """With `classes=0` there is no head, and the model returns the pooled features."""
    images = keras.Input((image, image, 3))
    x = layers.Conv2D(width, patch, strides=patch, name="patches")(images)
    x = layers.Reshape((-1, width))(x)
    for index in range(blocks):
        x = block(x, token_hidden, channel_hidden, f"block{index}")
    x = layers.LayerNormalization(epsilon=1e-6, name="norm")(x)
    x = layers.GlobalAveragePooling1D(name="pool")(x)
    if classes:
        x = layers.Dense(classes, name="head")(x)
    model = keras.Model(images, x, name="mixer")
    model.compile(keras.optimizers.SGD(momentum=0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def inputs():
    return np.random.default_rng(0).random((4, 12, 12, 3), dtype="float32")


def targets():
    return np.random.default_rng(1).integers(10, size=4)
