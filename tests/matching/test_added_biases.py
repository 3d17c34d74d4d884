"""A bias that is a bare parameter, and is added only after the layer's result was cut, joined or summed."""

import pytest
import torch
from keras import layers as L
from keras import ops
from torch import nn

import parity
from tests.engine.building import Net, assert_right, data, graph


def gated(x):
    return L.Dense(3, "tanh")(x) * L.Dense(3)(x)


def gated_in_one(x):
    gate, value = ops.split(L.Dense(6)(x), 2, -1)
    return ops.tanh(gate) * value


def on_both(x):
    return L.Dense(3, "tanh")(L.Concatenate()([x, ops.sin(x[:, :2])]))


def summed(x):
    return ops.tanh(L.Dense(3)(x) + L.Dense(3)(ops.sin(x[:, :2])))


def gate(first, second):
    return first.tanh() * second


# Keras's code, PyTorch's, the (inputs, outputs) of its layers `a` and `b`, and the sizes of its biases `p` and `q`.
# `p` is an argument, so that it can be given a fault.
CASES = {
    "fused, then cut": (gated, lambda m, x, p: gate(*(m.a(x) + p).chunk(2, 1)), [(4, 6)], [6]),
    "cut, with a bias for each": (
        gated,
        lambda m, x, p: gate(*(part + bias for part, bias in zip(m.a(x).chunk(2, 1), (p, m.q), strict=True))),
        [(4, 6)],
        [3, 3],
    ),
    "joined, with one bias": (
        gated_in_one,
        lambda m, x, p: gate(*(torch.cat([m.a(x), m.b(x)], 1) + p).chunk(2, 1)),
        [(4, 3), (4, 3)],
        [6],
    ),
    "two layers joined": (
        lambda x: L.Concatenate()([L.Dense(2)(x), L.Dense(3)(x)]),
        lambda m, x, p: torch.cat([m.a(x), m.b(x)], 1) + p,
        [(4, 2), (4, 3)],
        [5],
    ),
    "one layer as a sum": (on_both, lambda m, x, p: (m.a(x) + m.b(x[:, :2].sin()) + p).tanh(), [(4, 3), (2, 3)], [3]),
    "a sum with one bias": (summed, lambda m, x, p: (m.a(x) + m.b(x[:, :2].sin()) + p).tanh(), [(4, 3), (2, 3)], [3]),
    "a sum with both biases": (
        summed,
        lambda m, x, p: (m.a(x) + m.b(x[:, :2].sin()) + p + m.q).tanh(),
        [(4, 3), (2, 3)],
        [3, 3],
    ),
    "after a shortcut": (lambda x: x + L.Dense(4)(x), lambda m, x, p: x + m.a(x) + p, [(4, 4)], [4]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_right_port_matches_and_a_wrong_one_does_not(name):
    keras_side, forward, layers, biases = CASES[name]

    def port(factor):
        parts = {key: nn.Linear(*sizes, bias=False) for key, sizes in zip("ab", layers, strict=False)}
        parts |= {key: torch.randn(size) for key, size in zip("pq", biases, strict=False)}
        return Net(lambda m, x: forward(m, x, m.p if factor == 1 else factor * m.p), **parts)

    model = graph(keras_side, (4,))
    assert_right(model, port(1), data(6, 4))
    assert not parity.check(model, port(1.05)).ok


def test_a_bias_is_not_taken_from_a_sum_that_only_one_use_of_the_layer_goes_into():
    def keras_side(x):
        y = L.Dense(4)(x)
        return (x + y) * ops.tanh(y)

    def forward(m, x):
        y = m.a(x)
        return (x + y + m.p) * y.tanh()

    report = parity.check(graph(keras_side, (4,)), Net(forward, a=nn.Linear(4, 4, bias=False), p=torch.zeros(4)))
    assert "missing-bias" in [finding.rule for finding in report.findings]
