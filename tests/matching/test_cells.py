"""Recurrent layers whose two directions are unlike, or whose kernels fit in more than one way."""

import pytest
import torch
from keras import layers as L
from torch import nn

import parity
from tests.engine.building import Net, assert_right, chain, data, found


def stock(kind, units):
    return Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=kind(4, units, batch_first=True))


def simple_by_hand(units):
    def forward(m, x):
        state = x.new_zeros(len(x), units)
        for step in x.unbind(1):
            state = (m.on_input(step) + m.on_state(state)).tanh()
        return state

    return Net(forward, on_input=nn.Linear(4, units), on_state=nn.Linear(units, units, bias=False))


# The kind and the units of Keras's two directions, and PyTorch's two modules.
CASES = {
    "LSTM and GRU": ((L.LSTM, 3), (L.GRU, 2), lambda: (stock(nn.LSTM, 3), stock(nn.GRU, 2))),
    "stock and by hand": ((L.GRU, 3), (L.SimpleRNN, 2), lambda: (stock(nn.GRU, 3), simple_by_hand(2))),
    "by hand and stock": ((L.SimpleRNN, 3), (L.GRU, 2), lambda: (simple_by_hand(3), stock(nn.GRU, 2))),
    "two sizes by hand": ((L.SimpleRNN, 3), (L.SimpleRNN, 2), lambda: (simple_by_hand(3), simple_by_hand(2))),
}


def bidirectional(forward, backward, **settings):
    first, second = forward[0](forward[1]), backward[0](backward[1], go_backwards=True)
    return chain((3, 4), L.Bidirectional(first, backward_layer=second, name="both", **settings))


@pytest.mark.parametrize("name", CASES)
def test_a_right_port_matches_and_one_that_does_not_turn_round_does_not(name):
    *directions, modules = CASES[name]

    def port(turned):
        ahead, back = modules()
        return Net(lambda m, x: torch.cat([m.ahead(x), m.back(turned(x))], 1), ahead=ahead, back=back)

    model = bidirectional(*directions)
    assert_right(model, port(lambda x: x.flip(1)), data(2, 3, 4))
    assert [layer for _, layer in found(parity.check(model, port(lambda x: x)))] == ["both"]


def test_the_backward_direction_may_come_first_in_a_sum():
    port = Net(lambda m, x: m.back(x.flip(1)) + m.ahead(x), ahead=stock(nn.GRU, 2), back=stock(nn.GRU, 2))
    report = parity.check(bidirectional((L.GRU, 2), (L.GRU, 2), merge_mode="sum"), port)
    assert report.ok, str(report)


def test_a_bidirectional_module_of_one_kind_is_a_mismatch():
    port = Net(lambda m, x: torch.cat(list(m.rnn(x)[1]), 1), rnn=nn.GRU(4, 2, batch_first=True, bidirectional=True))
    report = parity.check(bidirectional((L.GRU, 2), (L.LSTM, 2)), port)
    assert [layer for _, layer in found(report)] == ["both"]


@pytest.mark.parametrize(("turned", "how"), [(torch.t, "transposed"), (torch.clone, "as is")])
def test_square_kernels_of_a_cell_are_tried_both_ways_round(turned, how):
    def forward(m, x):
        state = x.new_zeros(len(x), 4)
        for step in x.unbind(1):
            state = (step @ turned(m.on_input) + state @ turned(m.on_state)).tanh()
        return state

    port = Net(forward, on_input=torch.randn(4, 4), on_state=torch.randn(4, 4))
    report = parity.check(chain((3, 4), L.SimpleRNN(4, use_bias=False)), port)
    assert report.ok, str(report)
    assert [copy.how for layer in report.layers for copy in layer.mapping] == [how, how]
