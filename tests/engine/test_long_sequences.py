"""Over a long sequence, a recurrent layer's loop is compiled while Keras is recorded."""

import keras
import numpy as np
import pytest
from torch import nn

import parity
from parity.keras_side.live import LiveRecording

X = np.random.default_rng(0).normal(size=(3, 70, 4)).astype("float32")


class Port(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


def sequential(*layers):
    return keras.Sequential([keras.Input((None, 4), batch_size=len(X)), *layers])


def test_a_right_port_matches_and_the_layers_are_left_alone():
    model = sequential(keras.layers.Bidirectional(keras.layers.LSTM(5, return_sequences=True)))

    assert parity.check(model, Port(nn.LSTM(4, 5, batch_first=True, bidirectional=True)), X).ok
    assert not any("inner_loop" in vars(layer) for layer in model._flatten_layers())


def test_a_setting_that_changes_between_checks_is_seen():
    layer, port = keras.layers.SimpleRNN(5, return_sequences=True), Port(nn.RNN(4, 5, batch_first=True))
    model = sequential(layer)
    assert parity.check(model, port, X).ok

    layer.cell.activation = keras.activations.softsign

    assert not parity.check(model, port, X).ok


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [keras.layers.Masking(), keras.layers.GRU(5, go_backwards=True, dropout=0.5)],
        lambda: [keras.layers.LSTM(5, stateful=True)],
        lambda: [keras.layers.LSTM(5, activation=lambda x: x if float(x[0, 0]) > 0 else x / 2)],
    ],
    ids=["masked", "stateful", "an activation that cannot be compiled"],
)
def test_the_recorded_outputs_are_those_of_an_eager_call(layers):
    x = X.copy()
    x[1, 40:] = 0

    (run,) = LiveRecording(sequential(*layers()), x).runs()

    np.testing.assert_allclose(run.tensors[run.outputs[0]], run.predicted[0], atol=1e-5)
