"""Ports that select by value, as `nonzero` does, so that their shapes and their loops change with the weights."""

import keras
import pytest
import tensorflow as tf
import torch
from keras import layers as L
from torch import nn

import parity
from tests.engine.building import Net, chain


def positive(x):
    return tf.gather_nd(x, tf.where(x > 0))


def centred(x):
    return x - tf.reduce_mean(positive(x))


def by_count(x):
    rows, columns = (x > 0).nonzero(as_tuple=True)
    return x - x[rows, columns].sum() / len(rows)


# Keras's function, the shape of a row of its result, and PyTorch's function.
CASES = {
    "the places": (lambda x: tf.cast(tf.where(x > 0), "float32"), (2,), lambda x: (x > 0).nonzero().float()),
    "the values": (positive, (), lambda x: x[torch.where(x > 0)]),
    "some rows": (lambda x: tf.gather_nd(x, tf.where(x[:, 0] > 0)), (4,), lambda x: x[torch.where(x[:, 0] > 0)]),
    "a count in Python": (centred, (4,), by_count),
    "a loop over the places": (
        centred,
        (4,),
        lambda x: x - torch.stack([x[i, j] for i, j in (x > 0).nonzero()]).mean(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_right_port_matches_and_a_wrong_one_does_not(name):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    in_keras, shape, in_torch = CASES[name]
    model = chain((4,), L.Dense(4), L.Lambda(in_keras, output_shape=shape))

    right = parity.check(model, Net(lambda m, x: in_torch(m.a(x)), a=nn.Linear(4, 4)))
    assert right.ok, str(right)
    assert not parity.check(model, Net(lambda m, x: 1.05 * in_torch(m.a(x)), a=nn.Linear(4, 4))).ok


def test_a_layer_on_the_rows_that_a_gate_selects():
    class Routed(L.Layer):
        def __init__(self):
            super().__init__()
            self.gate, self.expert = L.Dense(1), L.Dense(4)

        def call(self, x):
            rows = tf.where(self.gate(x)[:, 0] > 0)
            return tf.tensor_scatter_nd_add(x, rows, self.expert(tf.gather_nd(x, rows)))

    def port(sign):
        def forward(m, x):
            (rows,) = torch.where(m.gate(x)[:, 0] > 0)
            return x.index_add(0, rows, sign * m.expert(x[rows]))

        return Net(forward, gate=nn.Linear(4, 1), expert=nn.Linear(4, 4))

    keras.utils.set_random_seed(0)
    model = chain((4,), Routed())
    assert parity.check(model, port(1)).ok
    assert not parity.check(model, port(-1)).ok
