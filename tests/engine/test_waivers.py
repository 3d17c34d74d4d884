"""A waiver excuses the finding that it names, and everything else is still compared."""

import keras
import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn

import parity
from parity import optim
from parity.checks.engine import compare
from parity.checks.options import Options
from parity.keras_side.live import LiveRecording
from tests.engine.building import Net, chain, data, found, graph

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_waiver_hides_no_wrong_skip():
    def keras_model(x):
        narrow = L.BatchNormalization(name="norm")(L.Dense(3)(x))
        wide = L.Dense(7, "relu")(narrow)
        return L.Dense(5, name="decode")(L.Concatenate()([L.Dense(4, "relu")(wide), wide]))

    def forward(m, x):
        narrow = m.norm(m.narrow(x))
        return m.decode(torch.cat([m.deep(m.wide(narrow).relu()).relu(), narrow], 1))

    layers = {"narrow": (2, 3), "wide": (3, 7), "deep": (7, 4), "decode": (7, 5)}
    port = Net(forward, norm=nn.BatchNorm1d(3), **{name: nn.Linear(*sizes) for name, sizes in layers.items()})

    assert found(parity.check(graph(keras_model, (2,)), port, ignore=["norm-epsilon"])) == [("layer-width", "decode")]


def test_weights_with_no_counterpart_are_never_converted():
    model = chain((4,), L.Dense(3), L.LayerNormalization())
    outcome = compare(LiveRecording(model), nn.Linear(4, 3), Options(ignore=["missing-layer"]))

    assert outcome.report.ok
    with pytest.raises(parity.CannotCheck, match="nothing was copied"):
        outcome.torch_state()


def test_a_layer_that_a_waiver_leaves_uncompared_needs_its_own():
    model = chain((4,), L.Dense(3), L.LayerNormalization(), L.ReLU(name="after"), L.Dense(2))
    port = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))

    with pytest.raises(parity.CannotCheck, match="not-compared:after"):
        parity.check(model, port, ignore=["missing-layer"])
    report = parity.check(model, port, ignore=["missing-layer", "not-compared:after"])
    assert report.ok and [finding.rule for finding in report.waived] == ["missing-layer", "not-compared"]


@pytest.mark.parametrize(
    ("loss", "rate", "rules"),
    [(F.mse_loss, 0.01, []), (F.l1_loss, 0.01, ["loss-function"]), (F.mse_loss, 1, ["learning-rate"])],
)
def test_waived_randomness_leaves_the_loss_and_the_optimizer_compared(loss, rate, rules):
    model = chain((4,), L.GaussianNoise(0.1), L.Dense(2))
    model.compile("sgd", "mse")
    training = {"targets": data(8, 2), "torch_loss": loss, "torch_optimizer": lambda p: optim.SGD(p, rate)}
    report = parity.check(model, nn.Linear(4, 2), data(8, 4), ignore=["randomness"], **training)

    assert [finding.rule for finding in report.findings] == rules
    assert report.training


@pytest.mark.parametrize(
    ("name", "stock"),
    [("Adam", torch.optim.Adam), ("RMSprop", lambda parameters, eps: torch.optim.RMSprop(parameters, 1e-3, 0.9, eps))],
)
@pytest.mark.parametrize(("constraint", "rules"), [(None, []), ("non_neg", ["weight-constraint"])])
def test_a_waived_epsilon_hides_no_constraint(name, stock, constraint, rules):
    keras.utils.set_random_seed(0)
    model = chain((4,), L.Dense(3, "tanh", kernel_constraint=constraint), L.Dense(2))
    model.compile(getattr(keras.optimizers, name)(epsilon=1e-3), "mse")
    port = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    training = {"targets": data(8, 2), "torch_loss": F.mse_loss, "torch_optimizer": lambda p: stock(p, eps=1e-3)}
    report = parity.check(model, port, data(8, 4), ignore=["optimizer-epsilon"], **training)

    assert [finding.rule for finding in report.findings] == rules
    assert [finding.rule for finding in report.waived] == ["optimizer-epsilon"]


def test_a_waived_difference_hides_no_stopped_gradient():
    def port(between):
        return Net(lambda m, x: m.norm(between(m.a(x))), a=nn.Linear(4, 5), norm=nn.LayerNorm(5))

    model = chain((4,), L.Dense(5, name="a"), L.LayerNormalization())
    assert parity.check(model, port(torch.clone), ignore=["norm-epsilon"]).ok
    assert [f.rule for f in parity.check(model, port(torch.detach), ignore=["norm-epsilon"]).findings] == [
        "gradient-stopped"
    ]
