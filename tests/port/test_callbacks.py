"""A branch, a loop or a gradient that cannot be written is left to the user, and never dropped."""

import keras
import pytest
import tensorflow as tf
from keras import layers as L

import parity
from tests.port.cases import numbers


@tf.custom_gradient
def clips_its_gradient(x):
    return x, lambda gradient: tf.clip_by_value(gradient, -1, 1)


def adds_a_loss_in_one_branch(layer, x):
    def penalised():
        layer.add_loss(tf.reduce_sum(x))
        return x

    return tf.cond(tf.reduce_max(x) > 1e6, penalised, lambda: 2 * x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: clips_its_gradient(x), "a custom gradient that does not only scale each element"),
        (adds_a_loss_in_one_branch, "Python reads a tensor's value"),
        (lambda _, x: tf.map_fn(lambda row: row + tf.random.normal([4]), x), "a loop whose step draws numbers"),
    ],
    ids=["gradient", "branch", "loop"],
)
def test_what_cannot_be_written_is_left_as_a_place(function, message, tmp_path):
    class Code(L.Layer):
        def call(self, x):
            return function(self, x)

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((3,)), L.Dense(4), Code()])

    with pytest.raises(parity.CannotCheck, match=message):
        parity.port(model, tmp_path / "port.py", numbers(3, 3))
    assert "not_ported(" in (tmp_path / "port.py").read_text()
