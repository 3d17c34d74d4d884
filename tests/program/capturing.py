"""Short ways to capture a model, and to hold its program to Keras."""

import json

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from parity.keras_side.capture import Capture, tensors_in
from parity.keras_side.layers import Index
from parity.keras_side.libraries import library_of
from parity.recording.programs import decode_program, encode_program
from tests.program.interpreter import Interpreter

LIBRARIES = {"keras": keras, "tf_keras": tf_keras}


def data(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def custom(library, function, **shapes):
    """A custom layer from its code, which is also given a weight of each shape."""

    class Custom(library.layers.Layer):
        def build(self, _):
            self.held = [self.add_weight(name=n, shape=s, initializer="random_normal") for n, s in shapes.items()]

        def call(self, x):
            return function(x, *self.held)

    return Custom(name="custom")


def call(model, tensors, training=False):
    return tensors_in(model(tensors if len(tensors) > 1 else tensors[0], training=training))


def captured(model, *arrays, training=False):
    """A pass of the model. The watched call must give exactly what a plain one does."""
    tensors = [tf.constant(array) for array in arrays]
    plain = call(model, tensors)
    capture = Capture(Index(model), 0)
    with capture.watching(tensors):
        outputs = call(model, tensors, training)
    for before, watched in zip(plain, [] if training else outputs, strict=False):
        np.testing.assert_array_equal(watched, before, strict=True)
    return capture.result("own", "data", outputs)


def as_text(program):
    return json.dumps(encode_program(program, lambda array: [array.dtype.name, array.tolist()]))


def through_json(program):
    def arrays(constants):
        return {value: np.array(items, dtype) for value, (dtype, items) in constants.items()}

    return decode_program(json.loads(as_text(program)), arrays)


def interpreter(model, program):
    return Interpreter(through_json(program), [weight.numpy() for weight in model.weights], library_of(model))


def assert_complete(model, *cases):
    """The program from the first list of inputs gives Keras's outputs for each of the lists."""
    program = captured(model, *cases[0]).program
    for arrays in cases:
        expected = call(model, [tf.constant(array) for array in arrays])
        for actual, wanted in zip(interpreter(model, program).run(arrays), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)
