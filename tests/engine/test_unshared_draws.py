"""Faults in masks that a port draws by hand, which only the statistics of many calls can show."""

import keras
import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn

import parity
from tests.engine.building import Net, chain, data, graph


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)


def trained(model, port, *shape):
    model.compile(keras.optimizers.SGD(0.01), "mse")
    training = {"torch_loss": F.mse_loss, "torch_optimizer": lambda parameters: torch.optim.SGD(parameters, 0.01)}
    return parity.check(model, port, data(*shape, 4), targets=data(*shape, 2), **training)


def dropped(m, x, shape, scale=0.8):
    return x * x.new_empty(shape).bernoulli_(0.8) / scale if m.training else x


@pytest.mark.parametrize(
    ("shape", "scale", "is_right"),
    [((8, 1, 1), 0.8, True), ((8, 1, 1), 1.0, False), ((8, 3, 4), 0.8, False), ((1, 1, 1), 0.8, False)],
)
def test_drop_path_before_a_plain_dropout(shape, scale, is_right):
    def keras_side(x):
        return L.Dense(2)(L.Dropout(0.02)(x + L.Dropout(0.2, (None, 1, 1))(L.Dense(4)(x))))

    def forward(m, x):
        return m.b(F.dropout(x + dropped(m, m.a(x), shape, scale), 0.02, m.training))

    port = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    assert trained(graph(keras_side, (3, 4)), port, 8, 3).ok == is_right


@pytest.mark.parametrize("rate", [0.05, 0.0])
def test_a_plain_dropout_is_not_lost_behind_another_draw(rate):
    model = chain((4,), L.AlphaDropout(0.2), L.Dense(8, "selu"), L.Dropout(0.05), L.Dense(2))
    port = nn.Sequential(nn.AlphaDropout(0.2), nn.Linear(4, 8), nn.SELU(), nn.Dropout(rate), nn.Linear(8, 2))
    assert trained(model, port, 8).ok == bool(rate)


def test_a_tiny_activity_regulariser_that_is_left_out():
    model = chain((4,), L.Dense(5, "relu", activity_regularizer=keras.regularizers.L1(2e-6)), L.Dense(2))
    assert not trained(model, nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2)), 8).ok
