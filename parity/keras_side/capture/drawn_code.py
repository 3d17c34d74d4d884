"""Raw code as a drawing records it. Where a check keeps one node for a function, a port may need another form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from parity.keras_side.capture import callbacks
from parity.keras_side.capture.builder import Builder, is_variable, tensors_in
from parity.keras_side.capture.functions import Function
from parity.keras_side.capture.raw_code import RawCode
from parity.keras_side.capture.sizes import untraced

# Given plain numbers, these make a table. It goes into the port as a constant.
_TABLES = set(
    """tf.signal.linear_to_mel_weight_matrix tf.signal.kaiser_window tf.signal.kaiser_bessel_derived_window
    tf.signal.vorbis_window bartlett blackman kaiser logspace geomspace""".split()
)
# Keras makes these of a few other operations, which are recorded in their place.
_FORMULAS = set(
    """rearrange multi_hot psnr select ptp fliplr flipud hsplit vsplit dsplit dstack column_stack view_as_real
    view_as_complex image.crop_images image.pad_images image.gaussian_blur image.map_coordinates""".split()
)
_WINDOWS = ("hann_window", "hamming_window")


class DrawnCode(RawCode):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._empty: dict[int, Any] = {}  # by id, the handles of new variables that have no value yet

    def on_kernel(
        self, kernel: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        """`K.zeros` and `K.eye` make a variable in each call. What is read from it counts as a constant."""
        name = kernel.decode() if isinstance(kernel, bytes) else kernel
        is_first_value = name == "AssignVariableOp" and self._empty.pop(id(inputs[0]), None) is not None
        if name == "VarHandleOp":
            self._empty[id(outputs[0])] = outputs[0]
        elif name != "DestroyResourceOp" and not is_first_value:
            super().on_kernel(kernel, inputs, attrs, outputs, op_name, graph)

    def on_function(self, function: Function, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        builder, name = self.builder, function.name
        if name in _FORMULAS:
            start, result = len(builder.body), call(*args, **kwargs)
            # They compare sizes only to check their arguments, or to skip a step that would change nothing.
            builder.body[start:] = [node for node in builder.body[start:] if node.kwargs.get("by") != "comparison"]
            return result
        if name in _TABLES and not any(map(builder.varies, tensors_in((args, kwargs)))):
            with builder.paused():
                return call(*untraced(args), **untraced(kwargs))
        if name in callbacks.RECORDERS and all(map(_is_dense, tf.nest.flatten((args, kwargs)))):
            required, optional = function.arguments(args, kwargs)
            return callbacks.RECORDERS[name](builder, lambda: call(*args, **kwargs), *required, **optional)
        if name in ("tf.signal.stft", "tf.signal.inverse_stft"):
            return self._with_window(function, call, args, kwargs)
        return super().on_function(function, call, args, kwargs)

    def on_custom_gradient(self, call: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        return callbacks.custom_gradient(self.builder, call, function, args, kwargs)

    def _with_window(self, function: Function, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The function that makes the window is called first, so that the node has the window as an operand."""
        (x, length, step), rest = function.arguments(args, kwargs)
        make = rest.pop("window_fn")
        make = getattr(tf.signal, make.__name__) if _is_stock_window(make) else make  # the default is not watched
        window = None if make is None else make(length, dtype=tf.convert_to_tensor(x).dtype.real_dtype)

        def windowed(x: Any, length: Any, step: Any, window: Any, **rest: Any) -> Any:
            return call(x, length, step, window_fn=None if window is None else lambda *_, **__: window, **rest)

        return super().on_function(Function(function.name, windowed), windowed, (x, length, step, window), rest)


def _is_stock_window(function: Any) -> bool:
    return getattr(function, "__name__", "") in _WINDOWS and function.__module__.startswith("tensorflow.")


def _is_dense(item: Any) -> bool:
    return is_variable(item) or not isinstance(item, tf.__internal__.CompositeTensor)
