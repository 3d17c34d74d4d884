"""The training check: losses, optimizers, penalties, dropout and running statistics."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from keras import losses, optimizers
from torch import nn

import parity
from parity import optim
from tests.engine.building import Net, chain, data, found, graph, noted, padded_ids

pytestmark = pytest.mark.filterwarnings("ignore")
LABELS = np.arange(16) % 3
ONE_HOT = np.eye(3, dtype="float32")[LABELS]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


def train(
    model, port, inputs, targets, loss="mse", torch_loss=F.mse_loss, optimizer="sgd", torch_optimizer=sgd, **rest
):
    model.compile(optimizer, loss)
    return parity.check(
        model, port, inputs, targets=targets, torch_loss=torch_loss, torch_optimizer=torch_optimizer, **rest
    )


def small(head=None, torch_head=None, **options):
    keras.utils.set_random_seed(0)
    model = chain((4,), L.Dense(5, "tanh", name="a", **options), L.Dense(3, head))
    return model, nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3), torch_head or nn.Identity()), data(16, 4)


def rules(report):
    return [finding.rule for finding in report.findings]


@pytest.mark.parametrize(
    ("loss", "head", "targets", "right", "wrong", "rule"),
    [
        (
            losses.MeanSquaredError(reduction="sum"),
            None,
            ONE_HOT,
            lambda y, t: F.mse_loss(y, t) * 16,
            nn.MSELoss(reduction="sum"),
            "loss-reduction",
        ),
        (losses.Huber(0.5), None, ONE_HOT, nn.HuberLoss(delta=0.5), nn.SmoothL1Loss(beta=0.5), "loss-setting"),
        ("mae", None, ONE_HOT, F.l1_loss, F.mse_loss, "loss-function"),
        (
            losses.CategoricalCrossentropy(True, 0.1),
            None,
            ONE_HOT,
            nn.CrossEntropyLoss(label_smoothing=0.1),
            F.cross_entropy,
            "loss-setting",
        ),
        (
            losses.SparseCategoricalCrossentropy(True, ignore_class=0),
            None,
            LABELS,
            nn.CrossEntropyLoss(ignore_index=0),
            F.cross_entropy,
            "loss-setting",
        ),
        (
            losses.SparseCategoricalCrossentropy(True),
            None,
            LABELS,
            F.cross_entropy,
            nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])),
            "loss-weights",
        ),
        (
            "kl_divergence",
            "softmax",
            ONE_HOT,
            lambda y, t: F.kl_div(y.log(), t, reduction="batchmean"),
            lambda y, t: F.kl_div(y.log(), t),
            "loss-reduction",
        ),
        (
            "binary_crossentropy",
            "sigmoid",
            ONE_HOT.astype(int),
            F.binary_cross_entropy,
            F.binary_cross_entropy_with_logits,
            "loss-logits",
        ),
        (
            "cosine_similarity",
            None,
            ONE_HOT,
            lambda y, t: -F.cosine_similarity(y, t).mean(),
            lambda y, t: F.cosine_similarity(y, t).mean(),
            "loss-function",
        ),
    ],
)
def test_losses(loss, head, targets, right, wrong, rule):
    pair = small(head, {"softmax": nn.Softmax(1), "sigmoid": nn.Sigmoid()}.get(head))
    report = train(*pair, targets, loss, right)
    assert report.ok, str(report)
    report = train(*pair, targets, loss, wrong)
    assert found(report) == [(rule, None)], str(report)


def clipping(parameters, *, together):
    optimizer = sgd(parameters := list(parameters))
    groups = [parameters] if together else parameters
    optimizer.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(group, 5.0) for group in groups] and None)
    return optimizer


def decaying(parameters, **settings):
    return torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD(parameters, 0.1, **settings), 0.5)


HALVING = optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)


@pytest.mark.parametrize(
    ("optimizer", "right", "wrong", "rule"),
    [
        (optimizers.SGD(), sgd, torch.optim.SGD, "learning-rate"),
        (
            optimizers.SGD(0.01, 0.9, True),
            lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True),
            lambda p: torch.optim.SGD(p, 0.01, 0.9),
            "optimizer-setting",
        ),
        (
            optimizers.SGD(clipnorm=5.0),
            lambda p: clipping(p, together=False),
            lambda p: clipping(p, together=True),
            "gradient-clipping",
        ),
        (optimizers.SGD(global_clipnorm=5.0), lambda p: clipping(p, together=True), sgd, "gradient-clipping"),
        (optimizers.SGD(), sgd, lambda p: clipping(p, together=True), "gradient-clipping"),
        (optimizers.SGD(HALVING), decaying, lambda p: torch.optim.SGD(p, 0.1), "learning-rate-schedule"),
        (
            optimizers.SGD(HALVING, 0.9),
            lambda p: optim.SGD(p, lambda n: 0.1 / 2**n, 0.9),
            lambda p: decaying(p, momentum=0.9),
            "momentum-schedule",
        ),
        (
            optimizers.SGD(optimizers.schedules.PiecewiseConstantDecay([500], [0.01, 0.001])),
            lambda p: torch.optim.lr_scheduler.MultiStepLR(sgd(p), [501]),
            sgd,
            "learning-rate-schedule",
        ),
        (
            optimizers.AdamW(0.01, 0.1),
            lambda p: optim.AdamW(p, 0.01, 0.1),
            lambda p: torch.optim.Adam(p, 0.01, eps=1e-7, weight_decay=0.1),
            "weight-decay",
        ),
        (optimizers.Adam(), optim.Adam, torch.optim.RMSprop, "optimizer-type"),
        (optimizers.RMSprop(), optim.RMSprop, lambda p: torch.optim.RMSprop(p, 0.001, eps=1e-7), "optimizer-setting"),
        (
            optimizers.Adagrad(),
            lambda p: torch.optim.Adagrad(p, 1e-3, initial_accumulator_value=0.1 + 1e-7, eps=0),
            lambda p: torch.optim.Adagrad(p, 1e-3),
            "optimizer-setting",
        ),
        (
            optimizers.Adadelta(1.0),
            lambda p: torch.optim.Adadelta(p, 1.0, 0.95, 1e-7),
            lambda p: torch.optim.Adadelta(p, 1.0, 0.95),
            "optimizer-epsilon",
        ),
        (
            optimizers.Nadam(),
            lambda p: torch.optim.NAdam(p, 1e-3, eps=1e-7, momentum_decay=1.0),
            lambda p: torch.optim.NAdam(p, 1e-3, eps=1e-7),
            "optimizer-setting",
        ),
        (optimizers.Adamax(), optim.Adamax, lambda p: torch.optim.Adamax(p, eps=1e-7), "learning-rate"),
    ],
)
def test_optimizers(optimizer, right, wrong, rule):
    report = train(*small(), ONE_HOT, optimizer=optimizer, torch_optimizer=right)
    assert report.ok, str(report)
    report = train(*small(), ONE_HOT, optimizer=optimizer, torch_optimizer=wrong)
    assert rules(report) == [rule], str(report)


def test_a_penalty_may_sit_in_the_loss_or_in_the_optimizer():
    model, port, inputs = small(kernel_regularizer=keras.regularizers.L2(0.01))
    before = port[0].weight.clone()

    def with_penalty(output, target):
        return F.mse_loss(output, target) + 0.01 * port[0].weight.square().sum()

    def decay(factor):
        rest = [p for p in port.parameters() if p is not port[0].weight]
        return lambda _: sgd([{"params": [port[0].weight], "weight_decay": factor}, {"params": rest}])

    in_loss = train(model, port, inputs, ONE_HOT, torch_loss=with_penalty)
    in_optimizer = train(model, port, inputs, ONE_HOT, torch_optimizer=decay(0.02))
    assert in_loss.ok and "penalty-placement" not in noted(in_loss)
    assert in_optimizer.ok and "penalty-placement" in noted(in_optimizer)
    assert rules(train(model, port, inputs, ONE_HOT, torch_optimizer=decay(0.01))) == ["weight-decay"]
    assert torch.equal(port[0].weight, before)


def test_an_activity_penalty_can_be_kept_from_the_forward_pass():
    def forward(m, x):
        m.hidden = m.a(x).tanh()
        return m.b(m.hidden)

    model, _, inputs = small(activity_regularizer=keras.regularizers.L1(0.1))
    port = Net(forward, a=nn.Linear(4, 5), b=nn.Linear(5, 3))
    assert train(
        model, port, inputs, ONE_HOT, torch_loss=lambda y, t: F.mse_loss(y, t) + 0.1 * port.hidden.abs().sum() / 16
    ).ok
    assert rules(train(model, port, inputs, ONE_HOT)) == ["penalty"]
    assert not hasattr(port, "hidden")


def test_logits_are_trained_against_a_softmax_head():
    report = train(*small("softmax"), LABELS, "sparse_categorical_crossentropy", F.cross_entropy, torch_logits=True)
    assert report.ok, str(report)
    assert report.training.torch == pytest.approx(report.training.keras, rel=1e-5)


@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        ([nn.Dropout(0.3), nn.ReLU()], []),
        ([nn.ReLU(), nn.Dropout(0.3)], []),
        ([nn.ReLU(), nn.Dropout(0.7)], [("dropout-rate", "drop")]),
        ([nn.ReLU()], [("dropout-rate", "drop")]),
        ([nn.ReLU(), nn.Dropout1d(0.3)], [("dropout-shape", "drop")]),
    ],
)
def test_dropout_masks_are_shared(middle, expected):
    model = chain(
        (6, 2), L.Conv1D(4, 2), L.BatchNormalization(), L.ReLU(), L.Dropout(0.3, name="drop"), L.Flatten(), L.Dense(3)
    )
    port = nn.Sequential(
        nn.Conv1d(2, 4, 2, bias=False), nn.BatchNorm1d(4, 1e-3, 0.01), *middle, nn.Flatten(), nn.Linear(20, 3)
    )
    report = train(model, port, data(16, 6, 2), ONE_HOT, optimizer="adam", torch_optimizer=optim.Adam)
    assert found(report) == expected, str(report)
    assert expected or "running-variance" in noted(report)


def test_attention_with_dropout_trains_under_adam():
    model = graph(lambda x: L.MultiHeadAttention(2, 4, dropout=0.2)(x, x), (5, 8))
    port = Net(lambda m, x: m.a(x, x, x, need_weights=False)[0], a=nn.MultiheadAttention(8, 2, 0.2, batch_first=True))
    report = train(model, port, data(4, 5, 8), data(4, 5, 8, seed=1), optimizer="adam", torch_optimizer=optim.Adam)
    assert report.ok, str(report)


def test_a_frozen_batch_norm_stays_in_inference_mode():
    model = chain((4,), L.Dense(3), L.BatchNormalization(trainable=False, name="n"))
    port = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, 1e-3, 0.01).requires_grad_(False))
    assert found(train(model, port, data(16, 4), ONE_HOT)) == [("norm-mode", "n")]


def test_the_second_lstm_bias_must_be_frozen_and_repeated_ids_are_corrected_for():
    model = chain((6,), L.Embedding(11, 4), L.LSTM(3), dtype="int32")
    port = Net(lambda m, x: m.r(m.e(x))[1][0][0], e=nn.Embedding(11, 4), r=nn.LSTM(4, 3, batch_first=True))
    both = model, port, padded_ids(), data(4, 3)
    assert [(f.rule, f.verified) for f in train(*both).findings] == [("double-bias", True)]
    port.r.bias_hh_l0.requires_grad_(False)
    assert train(*both).ok
    report = train(*both, optimizer="adam", torch_optimizer=optim.Adam)
    assert report.ok and "repeated-ids" in noted(report)
    assert rules(train(*both, optimizer="adam", torch_optimizer=lambda p: optim.Adam(p, beta_2=0.9))) == [
        "optimizer-setting"
    ]


def test_two_outputs_with_loss_weights():
    model = graph(lambda x: [L.Dense(3)(x), L.Dense(1)(x)], (4,))
    model.compile("sgd", ["mse", "mae"], loss_weights=[1.0, 0.5])
    port = Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(4, 3), b=nn.Linear(4, 1))

    def check(weight):
        def loss(outputs, targets):
            return F.mse_loss(outputs[0], targets[0]) + weight * F.l1_loss(outputs[1], targets[1])

        return parity.check(
            model, port, data(16, 4), targets=[ONE_HOT, data(16, 1)], torch_loss=loss, torch_optimizer=sgd
        )

    assert check(0.5).ok
    assert rules(check(1.0)) == ["output-weight"]
