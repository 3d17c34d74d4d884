"""What a few steps on one batch hide: the loss's whole range, the whole schedule, and idle or tiny settings."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from keras import layers as L
from keras import optimizers
from keras.optimizers import schedules
from torch import nn
from torch.optim import lr_scheduler

import parity
from parity import optim
from tests.engine.building import Net, chain, data, graph, noted, padded_ids
from tests.engine.test_training import LABELS, ONE_HOT, rules, sgd, small, train

pytestmark = pytest.mark.filterwarnings("ignore")


def stepped(optimizer, torch_optimizer, **options):
    return train(*small(**options), ONE_HOT, optimizer=optimizer, torch_optimizer=torch_optimizer)


def tried(report):
    return [(finding.rule, finding.verified) for finding in report.findings]


class Lookahead(torch.optim.SGD):
    def __init__(self, parameters, every):
        super().__init__(parameters, 0.01)
        self.every, self.turn, self.slow = every, 0, {w: w.detach().clone() for w in self.param_groups[0]["params"]}

    def step(self):
        super().step()
        self.turn += 1
        for weight, slow in self.slow.items() if self.turn % self.every == 0 else ():
            weight.data.copy_(slow.lerp_(weight.data, 0.5))


def set_by_a_hook(parameters, rate):
    optimizer, steps = sgd(parameters), iter(range(10**7))
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=rate(next(steps))))
    return optimizer


class Steps(schedules.LearningRateSchedule):
    def __call__(self, step):
        return tf.where(step < 4321, 0.01, 0.002)


def spared(rate, decay):
    optimizer = optimizers.AdamW(rate, decay)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    ("optimizer", "wrong", "rule"),
    [
        (lambda: optimizers.AdamW(2e-5, 0.01), lambda p: optim.AdamW(p, 2e-5, 0.011), "weight-decay"),
        (lambda: optimizers.Adam(2e-5), lambda p: optim.AdamW(p, 2e-5), "weight-decay"),
        (lambda: spared(1e-4, 0.01), lambda p: optim.AdamW(p, 1e-4, 0.01), "weight-decay"),
        (lambda: optimizers.Adam(amsgrad=True), optim.Adam, "optimizer-setting"),
        (
            lambda: optimizers.Adam(beta_2=0.9999),
            lambda p: optim.Adam(p, beta_2=0.9999, amsgrad=True),
            "optimizer-setting",
        ),
        (optimizers.Adam, lambda p: torch.optim.Adam(p, eps=1e-7), "optimizer-epsilon"),
        (optimizers.Adamax, lambda p: torch.optim.Adamax(p, 1e-3), "optimizer-epsilon"),
        (lambda: optimizers.SGD(use_ema=True), sgd, "weight-averaging"),
        (
            lambda: optimizers.SGD(use_ema=True, ema_overwrite_frequency=100),
            lambda p: optim.SGD(p, use_ema=True),
            "weight-averaging",
        ),
        (lambda: optimizers.Adagrad(gradient_accumulation_steps=8), optim.Adagrad, "gradient-accumulation"),
        (lambda: optimizers.SGD(clipnorm=5000.0), sgd, "gradient-clipping"),
        (optimizers.SGD, lambda p: Lookahead(p, 5), "optimizer-update"),
        (optimizers.SGD, lambda p: Lookahead(p, 40), "optimizer-update"),
        (optimizers.SGD, lambda p: set_by_a_hook(p, lambda n: 0.01 if n < 500 else 0.001), "learning-rate-schedule"),
        (optimizers.SGD, lambda p: lr_scheduler.MultiStepLR(sgd(p), [150_000]), "learning-rate-schedule"),
        (
            lambda: optimizers.SGD(schedules.PolynomialDecay(0.001, 100, 0.01)),
            lambda p: optim.SGD(p, lambda n: 0.001 + 0.009 * n / 100 if n < 100 else 0.01 * 0.5 ** (n // 5000)),
            "learning-rate-schedule",
        ),
        (
            lambda: optimizers.SGD(schedules.CosineDecay(0.01, 1000), 0.9),
            lambda p: lr_scheduler.CosineAnnealingLR(torch.optim.SGD(p, 0.01, 0.9), 1000),
            "momentum-schedule",
        ),
    ],
)
def test_a_setting_that_real_steps_hide_is_found_and_its_fix_works(optimizer, wrong, rule):
    report = stepped(optimizer(), wrong)
    assert tried(report) == [(rule, True)], str(report)
    assert report.findings[0].measured


def test_a_schedule_of_the_users_is_followed_to_the_very_step_and_its_fix_is_not_called_tried():
    assert stepped(optimizers.SGD(Steps()), lambda p: lr_scheduler.MultiStepLR(sgd(p), [4321], 0.2)).ok
    late = stepped(optimizers.SGD(Steps()), lambda p: optim.SGD(p, lambda n: 0.01 if n <= 4321 else 0.002))
    assert tried(late) == [("learning-rate-schedule", False)]
    assert "4,321" in late.findings[0].message


def test_a_rate_that_a_hook_sets_is_followed_far():
    keras_rate = schedules.ExponentialDecay(0.01, 30_000, 0.5, staircase=True)
    assert stepped(optimizers.SGD(keras_rate), lambda p: set_by_a_hook(p, lambda n: 0.01 / 2 ** (n // 30_000))).ok
    wrong = stepped(optimizers.SGD(keras_rate), lambda p: set_by_a_hook(p, lambda n: 0.01 / 2 ** (n >= 30_000)))
    assert rules(wrong) == ["learning-rate-schedule"]


def test_a_loss_that_divides_by_the_size_of_this_batch_is_no_mean():
    def divided_by(count):
        return train(
            *small(), ONE_HOT, torch_loss=lambda output, target: (output - target).square().sum() / count(output)
        )

    assert divided_by(torch.numel).ok
    assert tried(divided_by(lambda _: ONE_HOT.size)) == [("loss-reduction", True)]


def test_a_loss_that_takes_a_target_of_zero_for_a_missing_one():
    report = train(
        *small(), data(16, 3), torch_loss=lambda output, target: (output - target)[target != 0].square().mean()
    )

    assert rules(report) == ["loss-function"]


def test_a_warm_up_from_almost_zero_equals_one_from_zero():
    def warming(parameters):
        optimizer = optim.AdamW(parameters, 2e-5, 0.01)
        parts = lr_scheduler.LinearLR(optimizer, 1e-9, 1, 500), lr_scheduler.CosineAnnealingLR(optimizer, 5000)
        return lr_scheduler.SequentialLR(optimizer, list(parts), [500])

    rate = schedules.CosineDecay(0.0, 5000, warmup_target=2e-5, warmup_steps=500)
    report = stepped(optimizers.AdamW(rate, 0.01), warming)
    assert report.ok and "after-the-schedule" in noted(report), str(report)
    assert tried(stepped(optimizers.AdamW(rate, 0.02), warming)) == [("weight-decay", True)]


def test_each_part_of_a_multi_optimizer_has_its_own_schedule():
    def both(milestone):
        def make(parameters):
            weights = list(parameters)
            return [lr_scheduler.MultiStepLR(sgd(weights[:2]), [milestone]), sgd(weights[2:])]

        first = optimizers.SGD(schedules.PiecewiseConstantDecay([500], [0.01, 0.001]))
        return stepped(optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(), {".*a/.*": first})), make)

    assert both(501).ok
    assert rules(both(900)) == ["learning-rate-schedule"]


@pytest.mark.parametrize(
    "make", [lambda: tf_keras.optimizers.AdamW(2e-5, 0.01, use_ema=True), tf_keras.optimizers.legacy.Adam]
)
def test_keras_2_is_probed_too(make):
    dense = tf_keras.layers.Dense(3, kernel_constraint=tf_keras.constraints.MaxNorm(9))
    model, before = tf_keras.Sequential([tf_keras.Input((4,)), dense]), dense.get_weights()
    report = train(model, nn.Linear(4, 3), data(16, 4), ONE_HOT, optimizer=make(), torch_optimizer=optim.Adam)
    assert ("weight-constraint", True) in tried(report), str(report)
    np.testing.assert_equal(dense.get_weights(), before)


@pytest.mark.parametrize(
    "constraint",
    [
        keras.constraints.MaxNorm(30, [0, 1]),
        keras.constraints.MinMaxNorm(0.01, 50, 0.5, 1),
        keras.constraints.UnitNorm(2),
    ],
)
def test_the_fix_for_a_constraint_has_pytorchs_axes(constraint):
    model = chain((6, 2), L.Conv1D(4, 3, kernel_constraint=constraint), L.GlobalAveragePooling1D())
    port = nn.Sequential(nn.Conv1d(2, 4, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    assert tried(train(model, port, data(8, 6, 2), data(8, 4))) == [("weight-constraint", True)]


def test_a_constraint_that_is_off_by_a_little():
    constraint = keras.constraints.MaxNorm(20)

    def port(limit):
        return lambda p: optim.Adam([{"params": [next(p)], "constraint": optim.MaxNorm(limit)}, {"params": list(p)}])

    assert stepped("adam", port(20), kernel_constraint=constraint).ok
    assert rules(stepped("adam", port(20.1), kernel_constraint=constraint)) == ["weight-constraint"]


def test_a_constraint_that_only_runs_in_float32_is_still_probed():
    cap = tf.constant(50.0)
    report = stepped("sgd", sgd, kernel_constraint=lambda weight: tf.minimum(weight, cap))
    assert tried(report) == [("weight-constraint", False)]


def test_a_train_step_that_clips_the_weights_takes_part_in_the_probe():
    class Clipping(keras.Sequential):
        def train_step(self, data):
            logs = super().train_step(data)
            for weight in self.trainable_weights:
                weight.assign(tf.clip_by_value(weight, -5, 5))
            return logs

    both = Clipping([keras.Input((4,)), L.Dense(3)]), nn.Linear(4, 3), data(16, 4), ONE_HOT
    assert train(*both, torch_optimizer=lambda p: optim.SGD(p, constraint=lambda weight: weight.clamp(-5, 5))).ok
    assert not train(*both).ok


@pytest.mark.parametrize(
    ("model", "port", "setting"),
    [
        (
            lambda: graph(lambda x: L.MultiHeadAttention(2, 4)(x, x), (5, 8)),
            lambda: Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2, batch_first=True)),
            "'packed': 3",
        ),
        (
            lambda: chain((5, 8), L.GRU(8, return_sequences=True)),
            lambda: Net(lambda m, x: m.r(x)[0], r=nn.GRU(8, 8, batch_first=True)),
            "'clip_together': True",
        ),
    ],
)
def test_clipnorm_follows_kerass_weights_where_pytorch_packs_or_splits_them(model, port, setting):
    optimizer, inputs = optimizers.SGD(clipnorm=1.0), data(4, 5, 8)
    report = train(
        model(), port(), inputs, inputs, optimizer=optimizer, torch_optimizer=lambda p: optim.SGD(p, clipnorm=1)
    )
    assert tried(report) == [("gradient-clipping", True)]
    assert setting in report.findings[0].fix


def test_a_bias_that_the_port_leaves_out_does_not_spoil_a_global_norm():
    model = chain((4,), L.Dense(3), L.BatchNormalization())
    port = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, 1e-3, 0.01))
    options = {
        "optimizer": optimizers.SGD(global_clipnorm=1.0),
        "torch_optimizer": lambda p: optim.SGD(p, global_clipnorm=1),
    }
    assert train(model, port, data(16, 4), ONE_HOT, **options).ok


def test_an_optimizer_that_holds_lazy_parameters_is_refused():
    port = nn.LazyLinear(3)
    with pytest.raises(parity.CannotCheck, match="call the model once"):
        train(chain((4,), L.Dense(3)), port, data(16, 4), ONE_HOT, torch_optimizer=lambda _: sgd(port.parameters()))


def guarded(output, target):
    return -(target * (output + 1e-7).log() + (1 - target) * (1 - output + 1e-7).log()).mean()


@pytest.mark.parametrize(
    ("loss", "head", "targets", "port"),
    [
        ("binary_crossentropy", "sigmoid", ONE_HOT, guarded),
        (
            "categorical_crossentropy",
            "softmax",
            ONE_HOT,
            lambda y, t: -(t * y.clamp(1e-7, 1 - 1e-7).log()).sum(1).mean(),
        ),
        ("log_cosh", None, data(16, 3), lambda y, t: (y - t).cosh().log().mean()),
        ("poisson", "softplus", LABELS[:, None] * np.ones(3), lambda y, t: (y - t * (y + 1e-7).log()).mean()),
        (lambda t, y: t * y, None, data(16, 3), lambda y, t: (y * t).mean()),
        ("hinge", None, 2 * ONE_HOT - 1, lambda y, t: (1 - y * t).relu().mean()),
        ("mse", "sigmoid", ONE_HOT, lambda y, t: 2 * F.huber_loss(y, t)),  # no residual can pass 1
    ],
)
def test_the_loss_probes_clear_right_ports(loss, head, targets, port):
    heads = {"softmax": nn.Softmax(1), "sigmoid": nn.Sigmoid(), "softplus": nn.Softplus()}
    report = train(*small(head, heads.get(head)), targets, loss, port)
    assert report.ok and "not-compared" not in noted(report), str(report)


@pytest.mark.parametrize("ignored", [-1, 255])
def test_an_ignored_class_that_the_batch_lacks(ignored):
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=ignored)
    assert train(*small("softmax"), LABELS, loss, nn.CrossEntropyLoss(ignore_index=ignored), torch_logits=True).ok
    assert tried(train(*small("softmax"), LABELS, loss, F.cross_entropy, torch_logits=True)) == [("loss-setting", True)]


def test_padding_stays_padding_in_a_probe_of_the_loss():
    model, ids = chain((6,), L.Embedding(11, 4, mask_zero=True), L.Dense(11), dtype="int32"), padded_ids()
    port = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    report = train(model, port, ids, ids, loss, lambda y, t: F.cross_entropy(y.transpose(1, 2), t, ignore_index=0))
    assert report.ok, str(report)


def test_the_loss_of_an_image_is_probed_in_pytorchs_layout():
    both = chain((4, 4, 2), L.Conv2D(4, 1)), nn.Conv2d(2, 4, 1), data(4, 4, 4, 2), data(4, 4, 4, 4) / 10
    assert train(*both, keras.losses.Huber(20.0), nn.HuberLoss(delta=20)).ok
    assert rules(train(*both, keras.losses.Huber(20.0), nn.HuberLoss(delta=21))) == ["loss-setting"]


def test_the_note_on_initial_weights_has_lines_that_work():
    model = chain((6, 40), L.Dense(30, kernel_initializer="he_normal"), L.LSTM(20))
    port = Net(lambda m, x: m.r(m.a(x))[1][0][0], a=nn.Linear(40, 30), r=nn.LSTM(30, 20, batch_first=True))
    port.r.bias_hh_l0.requires_grad_(False)
    before = port.a.weight.clone()

    (note,) = (n for n in train(model, port, data(4, 6, 40), data(4, 20)).notes if n.rule == "initial-weights")
    assert note.verified and torch.equal(port.a.weight, before)
    exec(note.fix, {"model": port, "nn": nn})
    assert port.a.weight.std().item() == pytest.approx(math.sqrt(2 / 40), rel=0.1)
    assert "initial-weights" not in noted(train(model, port, data(4, 6, 40), data(4, 20)))


def test_copied_weights_get_no_note_on_initial_weights():
    model, port, inputs = small()
    model.set_weights([weight + 1 for weight in model.get_weights()])
    parity.copy_weights(model, port)
    assert "initial-weights" not in noted(train(model, port, inputs, ONE_HOT))


def one_layer(keras_loss, torch_loss, targets, *, units=3, activation=None, tail=(), optimizer=None, factory=sgd):
    model = chain((4,), L.Dense(units, activation))
    model.compile(optimizer or optimizers.SGD(0.01), keras_loss)
    port = nn.Sequential(nn.Linear(4, units), *tail)
    return parity.check(model, port, data(8, 4), targets=targets, torch_loss=torch_loss, torch_optimizer=factory)


def test_class_weights_that_pytorch_divides_by_their_sum():
    def weighted(y, scores):
        each = keras.losses.sparse_categorical_crossentropy(y, scores, from_logits=True)
        return each * (0.5 + tf.reshape(tf.cast(y, tf.float32), [-1]))

    assert not one_layer(weighted, nn.CrossEntropyLoss(torch.tensor([0.5, 1.5])), np.arange(8) % 2, units=2).ok


def test_huber_against_squares_behind_a_positive_head():
    def half(output, target):
        return F.mse_loss(output, target) / 2

    assert not one_layer(keras.losses.Huber(20.0), half, np.abs(data(8, 3)) / 4, activation="relu", tail=[nn.ReLU()]).ok


def test_small_and_zero_targets():
    def floored(output, y):
        return 100 * ((y - output).abs() / y.abs().clamp(min=1e-2)).mean()

    def masked(y, output):
        return tf.reduce_mean(tf.square(y - output) * tf.cast(y != 0, tf.float32), -1)

    assert not one_layer("mape", floored, np.abs(data(8, 3)) + 1).ok
    assert not one_layer(masked, F.mse_loss, data(8, 3)).ok


def test_a_marker_among_the_targets_stays_one():
    def known(y, output):
        return tf.reduce_mean(tf.square(tf.boolean_mask(y - output, y != -1)))

    targets = np.where(data(8, 3) > 0, data(8, 3), -1)
    assert one_layer(known, lambda output, y: F.mse_loss(output[y >= 0], y[y >= 0]), targets).ok


def test_only_the_port_overwrites_its_weights_with_their_average():
    def factory(parameters):
        return optim.SGD(parameters, lr=0.01, use_ema=True, ema_overwrite_frequency=100)

    assert not one_layer(
        "mse", F.mse_loss, data(8, 3), optimizer=optimizers.SGD(0.01, use_ema=True), factory=factory
    ).ok


def test_short_restarts_and_a_scheduler_that_follows_a_metric():
    restarts = optimizers.SGD(schedules.CosineDecayRestarts(0.01, 7, t_mul=1.0))
    options = {"optimizer": restarts, "factory": lambda p: lr_scheduler.CosineAnnealingWarmRestarts(sgd(p), 7)}
    assert one_layer("mse", F.mse_loss, data(8, 3), **options).ok
    assert one_layer("mse", F.mse_loss, data(8, 3), factory=lambda p: lr_scheduler.ReduceLROnPlateau(sgd(p))).ok


def test_logits_of_a_sigmoid_that_raw_code_computes():
    model = graph(lambda x: keras.ops.sigmoid(keras.ops.sum(L.Dense(3)(x) * L.Dense(3)(x), 1, True)), (4,))
    model.compile(optimizers.SGD(0.01), "binary_crossentropy")
    port = Net(lambda m, x: (m.a(x) * m.b(x)).sum(1, True), a=nn.Linear(4, 3), b=nn.Linear(4, 3))
    training = {"torch_loss": nn.BCEWithLogitsLoss(), "torch_optimizer": sgd, "targets": np.arange(8.0)[:, None] % 2}
    assert parity.check(model, port, data(8, 4), torch_logits=True, **training).ok
