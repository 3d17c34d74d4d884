"""The ways in which a measured floor can mislead. Those where a wrong port raises it are in test_wrong_ports.py."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn

import parity
from parity.measure.floor import Rounding, judge
from tests.engine.building import Net, chain, data, found
from tests.property import trial


@pytest.mark.parametrize(
    ("name", "module"),
    [("elu", nn.ELU()), ("selu", nn.SELU()), ("celu", nn.CELU()), ("softplus", nn.Softplus()), ("mish", nn.Mish())],
)
def test_keras_rounds_curves_worse_near_zero(name, module):
    model = chain((8,), L.Dense(32, name), L.LayerNormalization(epsilon=1e-12), L.Dense(2))
    report = parity.check(
        model, nn.Sequential(nn.Linear(8, 32), module, nn.LayerNorm(32, 1e-12), nn.Linear(32, 2)), data(16, 8) * 1e-4
    )
    assert report.ok, str(report)


def test_keras_rounds_long_sums_worse():
    model = chain((512, 512, 1), L.Conv2D(2, 1), L.GlobalAveragePooling2D())
    report = parity.check(model, Net(lambda m, x: m.c(x).mean((2, 3)), c=nn.Conv2d(1, 2, 1)), data(1, 512, 512, 1) + 3)
    assert report.ok, str(report)


def test_a_bias_gradient_over_many_rows():
    assert parity.check(chain((50_000, 2), L.Dense(3)), nn.Linear(2, 3), data(2, 50_000, 2)).ok


def test_one_large_channel_does_not_hide_the_rest():
    x = torch.tensor(data(64, 8) * np.array([1e4] + [1] * 7, "float32"))
    runs = [F.gelu(x, approximate="tanh").numpy()], F.gelu(x.double(), approximate="tanh").numpy()
    assert not judge(F.gelu(x).numpy(), *runs, Rounding()).agrees
    assert judge(np.asarray(keras.ops.gelu(x.numpy(), approximate=True)), *runs, Rounding(absolute=True)).agrees


def test_a_floor_above_the_cap_is_no_evidence():
    exact = np.ones(64)
    assert not judge(exact + 0.1, [exact + 0.1], exact, Rounding()).conclusive
    assert not judge(exact * np.nan, [exact * np.nan], exact * np.nan, Rounding()).conclusive


def test_one_epsilon_among_many_norms():
    model = chain(
        (16,),
        *(
            layer
            for i in range(24)
            for layer in (L.Dense(16, "gelu"), L.LayerNormalization(epsilon=1e-6, name=f"n{i}"))
        ),
    )
    port = nn.Sequential(
        *(module for _ in range(24) for module in (nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16, 1e-6)))
    )
    assert parity.check(model, port).ok
    port[3 * 17 + 2].eps = 1e-5
    assert found(parity.check(model, port)) == [("norm-epsilon", "n17")]


def test_probes_reach_the_cap_of_a_narrow_layer():
    model = chain((4,), L.Dense(4, "sigmoid"), L.Dense(2), L.ReLU(6.0, name="cap"), L.Dense(2))
    port = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 2))
    assert [found(parity.check(model, port, seed=seed)) for seed in range(10)] == [[("activation-cap", "cap")]] * 10


def test_a_saturated_softmax_does_not_excuse_a_missing_cap():
    model = chain((4,), L.Dense(18, "relu6", name="cap"), L.Dense(2, "softmax"))
    port = nn.Sequential(nn.Linear(4, 18), nn.ReLU(), nn.Linear(18, 2), nn.Softmax(1))
    reports = (parity.check(model, port, data(2, 4), seed=seed) for seed in range(20))
    assert [found(report) for report in reports] == [[("activation-cap", "cap")]] * 20


def test_a_norm_of_nearly_equal_values_magnifies_keras_s_rougher_sums():
    assert list(trial.run("layers", 20276).failures()) == []


@pytest.mark.parametrize("side", [24, 96])
def test_an_average_of_equal_values_drifts_in_keras(side):
    model = chain((side, side, 1), L.Conv2D(64, 1), L.GlobalAveragePooling2D())
    port = Net(lambda m, x: m.c(x).mean((2, 3)), c=nn.Conv2d(1, 64, 1))
    assert parity.check(model, port, np.full((1, side, side, 1), 0.7)).ok
    port = Net(lambda m, x: m.c(x).sum((2, 3)) / (side * side - 10), c=nn.Conv2d(1, 64, 1))
    assert not parity.check(model, port, np.full((1, side, side, 1), 0.7)).ok


def test_a_straight_through_estimator_cancels_on_both_sides():
    quantised = L.Lambda(lambda x: x + keras.ops.stop_gradient(0.1 * keras.ops.sign(x) - x))
    model = chain((6,), L.Dense(4), quantised, L.Dense(6))

    def port(size):
        return Net(
            lambda m, x: m.b((h := m.a(x)) + (size * h.sign() - h).detach()), a=nn.Linear(6, 4), b=nn.Linear(4, 6)
        )

    assert parity.check(model, port(0.1)).ok
    assert not parity.check(model, port(0.1001)).ok
