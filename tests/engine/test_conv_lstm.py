"""`ConvLSTM2D` against the ways in which people write its cell."""

import numpy as np
import pytest
import torch
from keras import layers as L
from torch import nn

import parity
from tests.engine.building import Net, chain, data, found


def port(style, squash=torch.tanh):
    """It takes and returns (batch, time, channel, height, width)."""

    def gates(m, x, h):
        if style == "one convolution":
            i, f, o, g = m.both(torch.cat([x, h], 1)).chunk(4, 1)
            return i, f, g, o
        if style == "two convolutions":
            return (m.on_input(x) + m.on_state(h)).chunk(4, 1)
        return [on_input(x) + on_state(h) for on_input, on_state in zip(m.on_input, m.on_state, strict=True)]

    def forward(m, frames):
        h = c = frames.new_zeros(len(frames), 3, *frames.shape[-2:])
        outputs = []
        for x in frames.unbind(1):
            i, f, g, o = gates(m, x, h)
            c = f.sigmoid() * c + i.sigmoid() * squash(g)
            outputs.append(h := o.sigmoid() * c.tanh())
        return torch.stack(outputs, 1)

    def convolutions(inputs, bias):
        if style == "two convolutions":
            return nn.Conv2d(inputs, 12, 3, padding=1, bias=bias)
        return nn.ModuleList(nn.Conv2d(inputs, 3, 3, padding=1, bias=bias) for _ in range(4))

    if style == "one convolution":
        return Net(forward, both=nn.Conv2d(5, 12, 3, padding=1))
    return Net(forward, on_input=convolutions(2, True), on_state=convolutions(3, False))


@pytest.mark.parametrize("style", ["one convolution", "two convolutions", "two for each gate"])
def test_conv_lstm_is_checked_and_copied(style):
    model = chain((4, 5, 6, 2), L.ConvLSTM2D(3, 3, padding="same", return_sequences=True, name="cell"))
    x, net = data(2, 4, 5, 6, 2), port(style)

    def gap():
        result = net(torch.tensor(x).movedim(-1, 2)).movedim(2, -1).detach().numpy()
        return np.abs(result - model(x).numpy()).max()

    assert parity.check(model, net).ok
    assert [layer for _, layer in found(parity.check(model, port(style, torch.relu)))] == ["cell"]
    parity.copy_weights(net, model)
    assert gap() < 1e-5
    net = port(style)
    parity.copy_weights(model, net)
    assert gap() < 1e-5
