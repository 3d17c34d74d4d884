"""Versions of stock layers' methods that compute what Keras does, in a way that can be compared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from parity.keras_side.capture.patches import replaced
from parity.keras_side.layers import describe
from parity.recording import seeded
from parity.recording.data import Array

_CHANNELS_IN_A_BLOCK = 16  # of oneDNN's kernels


def seeded_dropout(layer: Any, dropout: Any, seed: int, label: str, on_draw: Callable[[Array, Any], None]) -> Any:
    """Dropout with a seeded mask, which PyTorch can be given too. `on_draw` gets the mask and the input.

    `layer` is the dropout itself, or a `TimeDistributed` around it, which draws anew at each time step.
    """
    original = layer.call

    def call(inputs: Any, training: Any = False, **others: Any) -> Any:
        if not (training and dropout.rate > 0):
            return original(inputs, training=training, **others)
        step = inputs if layer is dropout else inputs[:, 0]
        wanted = dropout._get_noise_shape(step) if hasattr(dropout, "_get_noise_shape") else dropout.noise_shape
        wanted = step.shape if wanted is None else wanted
        shape = [int(n) if n is not None else step.shape[axis] for axis, n in enumerate(wanted)]
        shape[1:1] = [] if layer is dropout else [inputs.shape[1]]
        keep: Array = seeded.uniform(shape, seed, label) > 2 * dropout.rate - 1
        on_draw(keep, inputs)
        return inputs * tf.cast(keep / (1 - dropout.rate), inputs.dtype)

    return call


@contextmanager
def pointwise_without_strides(layers: Iterable[Any]) -> Iterator[None]:
    """oneDNN corrupts the heap in the gradient of a strided 1x1 convolution of few channels. Slicing first is equal."""

    def sliced_first(layer: Any) -> Any:
        original, steps = layer.convolution_op, tuple(slice(None, None, stride) for stride in layer.strides)
        key = (Ellipsis, *steps) if layer.data_format == "channels_first" else (Ellipsis, *steps, slice(None))

        def convolution_op(inputs: Any, kernel: Any) -> Any:
            with replaced(layer, "strides", (1,) * len(steps)):
                return original(inputs[key], kernel)

        return convolution_op

    with ExitStack() as stack:
        for layer in (
            layer for layer in layers if hasattr(layer, "convolution_op") and layer.built and describe(layer)
        ):
            if set(layer.kernel_size) == {1} != set(layer.strides) and layer.kernel.shape[-2] % _CHANNELS_IN_A_BLOCK:
                stack.enter_context(replaced(layer, "convolution_op", sliced_first(layer)))
        yield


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
