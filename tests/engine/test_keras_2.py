"""A live `tf_keras` model is judged by Keras 2."""

import pytest
import tf_keras
import torch.nn.functional as F
from tf_keras import layers as L
from torch import nn

import parity
from parity import optim
from tests.engine.building import Net, data, found


def test_hard_sigmoid_keeps_its_old_slope():
    layers = L.Bidirectional(L.GRU(3, return_sequences=True)), L.Activation("hard_sigmoid", name="gate")
    port = Net(lambda m, x: F.hardsigmoid(m.r(x)[0]), r=nn.GRU(3, 3, batch_first=True, bidirectional=True))
    assert found(parity.check(tf_keras.Sequential([L.Input((4, 3)), *layers]), port)) == [("activation-slope", "gate")]


def test_training_with_a_regulariser():
    layers = (
        L.Conv2D(3, 3),
        L.BatchNormalization(),
        L.SpatialDropout2D(0.2),
        L.Flatten(),
        L.Dense(3, kernel_regularizer="l2"),
    )
    model = tf_keras.Sequential([L.Input((6, 6, 2)), *layers])
    model.compile("adam", "mse")
    port = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, 1e-3, 0.01), nn.Dropout2d(0.2), nn.Flatten(), nn.Linear(48, 3)
    )

    def check(factor):
        def loss(output, target):
            return F.mse_loss(output, target) + factor * port[4].weight.square().sum()

        return parity.check(
            model, port, data(8, 6, 6, 2), targets=data(8, 3), torch_loss=loss, torch_optimizer=optim.Adam
        )

    assert check(0.01).ok
    assert found(check(0)) == [("penalty", None)]


@pytest.mark.parametrize(
    ("name", "settings"), [("RMSprop", {}), ("Adagrad", {"initial_accumulator_value": 0.0}), ("Nadam", {})]
)
def test_a_legacy_optimizer_has_its_own_formula(name, settings):
    model = tf_keras.Sequential([L.Input((4,)), L.Dense(2)])
    model.compile(getattr(tf_keras.optimizers.legacy, name)(**settings), "mse")
    training = {"targets": data(8, 2), "torch_loss": F.mse_loss, "torch_optimizer": getattr(optim, name)}

    report = parity.check(model, nn.Linear(4, 2), data(8, 4), **training)

    assert report.findings and all(each.verified and "legacy=True" in each.fix for each in report.findings)
