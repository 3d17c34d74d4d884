"""Versions of stock layers' methods that compute what Keras does, in a way that can be compared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from parity.keras_side.capture.patches import replaced
from parity.keras_side.configuration import is_named_activation, stock_type
from parity.keras_side.layers import Index, describe
from parity.recording import seeded
from parity.recording.data import Array

_CHANNELS_IN_A_BLOCK = 16  # of oneDNN's kernels
_LONG_LOOP = 64  # time steps; over the passes of a check, fewer take less time than compiling does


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


@contextmanager
def long_loops_compiled(layer: Any, index: Index) -> Iterator[None]:
    """Run a recurrent layer's loop as a graph, as `predict()` does. Run eagerly, Python takes most of its time."""
    with ExitStack() as stack:
        for each in filter(_has_plain_loop, layer._flatten_layers()):
            stack.enter_context(replaced(each, "inner_loop", _compiled_if_long(each, index.loops)))
        yield


def _has_plain_loop(layer: Any) -> bool:
    """Whether a layer loops through nothing but Keras's own code, in full precision. Keras 2 has no `inner_loop`."""
    return (
        type(layer).__name__ in ("SimpleRNN", "LSTM", "GRU")
        and stock_type(layer) is type(layer)
        and hasattr(layer, "inner_loop")
        and not layer.unroll
        and layer.compute_dtype == "float32"
        and all(is_named_activation(f) for name, f in vars(layer.cell).items() if name.endswith("activation"))
    )


def _compiled_if_long(layer: Any, compiled: dict[object, Any]) -> Any:
    original = layer.inner_loop

    def at_any_size(tensor: Any) -> Any:
        if tensor is None:
            return None
        features = tensor.shape[-1] if tensor.dtype.is_floating else None  # a mask ends with the time axis
        return tf.TensorSpec([*[None] * (len(tensor.shape) - 1), features], tensor.dtype)

    def inner_loop(sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
        if (sequences.shape[1] or 0) < _LONG_LOOP or (training and (layer.dropout or layer.recurrent_dropout)):
            return original(sequences, initial_state, mask, training=training)
        states = tf.nest.map_structure(tf.convert_to_tensor, initial_state)  # a stateful layer's are variables
        operands = sequences, states, mask
        specs = tf.nest.map_structure(at_any_size, operands)
        key = (id(layer), *tf.nest.flatten(specs))
        if key not in compiled:
            compiled[key] = tf.function(original, autograph=False).get_concrete_function(*specs, False)
        return compiled[key](*operands, False)

    return inner_loop
