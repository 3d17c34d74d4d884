"""Versions of two stock layers' `call` that compute what Keras does, in a way that PyTorch can be held to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from parity.recording import seeded
from parity.recording.data import Array


def seeded_dropout(layer: Any, seed: int, label: str, on_draw: Callable[[Array, Any], None]) -> Any:
    """Dropout with a seeded mask, which PyTorch can be given too. `on_draw` gets the mask and the input."""
    original = layer.call

    def call(inputs: Any, training: Any = False) -> Any:
        if not (training and layer.rate > 0):
            return original(inputs, training=training)
        wanted = layer._get_noise_shape(inputs) if hasattr(layer, "_get_noise_shape") else layer.noise_shape
        wanted = inputs.shape if wanted is None else wanted
        shape = [int(n) if n is not None else inputs.shape[axis] for axis, n in enumerate(wanted)]
        keep: Array = seeded.uniform(shape, seed, label) > 2 * layer.rate - 1
        on_draw(keep, inputs)
        return inputs * tf.cast(keep / (1 - layer.rate), inputs.dtype)

    return call


def pool_with_one_winner(layer: Any) -> Any:
    """TensorFlow's 3D maximum sends its whole gradient to every near tie. Two 2D ones send it to the first."""
    original = layer.call

    def call(inputs: Any) -> Any:
        (batch, depth, *plane), size, strides = inputs.shape, layer.pool_size, layer.strides
        planes = tf.nn.max_pool2d(tf.reshape(inputs, [-1, *plane]), size[1:], strides[1:], layer.padding.upper())
        stacked = tf.reshape(planes, [batch, depth, -1, plane[-1]])
        pooled = tf.nn.max_pool2d(stacked, [size[0], 1], [strides[0], 1], layer.padding.upper())
        result = tf.stop_gradient(original(inputs))
        return result + tf.reshape(pooled - tf.stop_gradient(pooled), result.shape)

    return call
