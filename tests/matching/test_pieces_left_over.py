"""A fused or stacked tensor with a piece that Keras lacks, or with a piece that is a constant."""

import torch
import torch.nn.functional as F
from keras import layers as L
from keras import ops
from torch import nn

import parity
from tests.engine.building import Net, assert_right, data, found, graph


def test_a_chunk_that_keras_lacks_is_not_set_to_zero():
    def forward(m, x):
        gate, value, *rest = m.fused(x).split(3, -1)
        return gate.tanh() * value + sum(rest)

    model = graph(lambda x: L.Dense(3, "tanh")(x) * L.Dense(3)(x), (4,))
    assert parity.check(model, Net(forward, fused=nn.Linear(4, 6))).ok
    assert "extra-layer" in dict(found(parity.check(model, Net(forward, fused=nn.Linear(4, 9)))))


def test_a_stacked_layer_that_keras_lacks():
    def crossed(x):
        first = x * L.Dense(4)(x) + x
        return x * L.Dense(4)(first) + first

    def forward(m, x):
        result = x
        for kernel, bias in zip(m.kernels, m.biases, strict=True):
            result = x * (result @ kernel + bias) + result
        return result

    for count in (2, 3):
        port = Net(forward, kernels=torch.randn(count, 4, 4), biases=torch.randn(count, 4))
        assert parity.check(graph(crossed, (4,)), port).ok == (count == 2)


def test_a_fused_bias_with_zeros_for_the_key():
    def attend(x):
        query, key, value = L.Dense(4)(x), L.Dense(4, use_bias=False)(x), L.Dense(4)(x)
        return ops.softmax(query @ ops.swapaxes(key, 1, 2)) @ value

    def forward(m, x):
        query, key, value = F.linear(x, m.w, torch.cat([m.q, torch.zeros(4), m.v])).chunk(3, -1)
        return (query @ key.mT).softmax(-1) @ value

    port = Net(forward, w=torch.randn(12, 5) / 3, q=torch.zeros(4), v=torch.zeros(4))
    assert_right(graph(attend, (3, 5)), port, data(4, 3, 5))
