"""The training check steps the compiled model's own optimizer, from step 0, and leaves it as it was."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from torch import nn

import parity
from parity import optim
from tests.engine.building import data

pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = data(8, 4), data(8, 2, seed=1)
legacy = tf_keras.optimizers.legacy


def compiled(optimizer, library=keras, kind=None):
    library.utils.set_random_seed(0)
    dense = library.layers.Dense
    model = (kind or library.Sequential)([library.Input((4,)), dense(3, "tanh", bias_initializer="ones"), dense(2)])
    model.compile(optimizer, "mse", run_eagerly=True)  # tracing a step takes longer than all the rest
    return model


def check(model, torch_optimizer, **options):
    port = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    return parity.check(model, port, X, targets=Y, torch_loss=F.mse_loss, torch_optimizer=torch_optimizer, **options)


def rules(report):
    return [finding.rule for finding in report.findings]


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, 0.001, initial_accumulator_value=0.1 + 1e-7, eps=0)


CASES = {
    "adam": (keras, keras.optimizers.Adam, optim.Adam),
    "adagrad": (keras, keras.optimizers.Adagrad, adagrad),
    "scaled": (keras, lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), optim.Adam),
    "overflowing": (keras, lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 3e38), optim.SGD),
    "fixed scale": (keras, lambda: keras.optimizers.SGD(loss_scale_factor=128.0), optim.SGD),
    "keras 2": (tf_keras, tf_keras.optimizers.Adam, optim.Adam),
    "keras 2 scaled": (
        tf_keras,
        lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.RMSprop()),
        optim.RMSprop,
    ),
    "legacy": (tf_keras, legacy.Adam, optim.Adam),
    "legacy scaled": (tf_keras, lambda: tf_keras.mixed_precision.LossScaleOptimizer(legacy.Adam()), optim.Adam),
    "legacy decay": (
        tf_keras,
        lambda: legacy.SGD(0.1, decay=0.5),
        lambda parameters: optim.SGD(parameters, lambda step: 0.1 / (1 + 0.5 * step)),
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_the_optimizer_starts_afresh_and_is_put_back(case, steps_before):
    library, make, right = CASES[case]
    checked, untouched = compiled(make(), library), compiled(make(), library)
    for model in (checked, untouched) * steps_before:
        model.train_on_batch(X, Y)

    report = check(checked, right)
    assert report.ok, str(report)
    assert not check(checked, lambda parameters: optim.SGD(parameters, 0.5)).ok

    for model in (checked, untouched) * 2:
        model.train_on_batch(X, Y)
    for after, expected in zip(checked.get_weights(), untouched.get_weights(), strict=True):
        np.testing.assert_array_equal(after, expected)
    assert len(checked.optimizer.variables() if library is tf_keras else checked.optimizer.variables) == len(
        untouched.optimizer.variables() if library is tf_keras else untouched.optimizer.variables
    )


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_weights_that_are_spared_from_decay(library):
    def grouped(parameters):
        parameters = list(parameters)
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "weight_decay": 0}]
        return optim.AdamW(groups, 0.01, 0.1)

    optimizer = library.optimizers.AdamW(0.01, 0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model = compiled(optimizer, library)
    (finding,) = check(model, lambda parameters: optim.AdamW(parameters, 0.01, 0.1)).findings

    assert (finding.rule, finding.verified) == ("weight-decay", True)
    assert "0.bias" in finding.fix
    assert check(model, grouped).ok


def test_a_train_step_that_calls_apply():
    class Applying(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {}

    model = compiled(keras.optimizers.SGD(0.05), kind=Applying)
    assert rules(check(model, lambda parameters: torch.optim.Adam(parameters, 1.0))) == ["optimizer-type"]
    assert check(model, lambda parameters: optim.SGD(parameters, 0.05)).ok


def test_a_train_step_that_leaves_the_optimizer_out_is_no_match():
    class Idle(keras.Sequential):
        def train_step(self, data):
            return {"loss": self.compute_loss(y=data[1], y_pred=self(data[0], training=True))}

    with pytest.raises(parity.CannotCheck, match="optimizer from compile"):
        check(compiled("sgd", kind=Idle), optim.SGD)


def test_a_schedule_without_a_configuration():
    class Inverse(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / (1 + keras.ops.cast(step, "float32"))

    model = compiled(keras.optimizers.SGD(Inverse()))
    assert check(model, lambda parameters: optim.SGD(parameters, lambda step: 0.1 / (1 + step))).ok
    assert rules(check(model, lambda parameters: optim.SGD(parameters, 0.1))) == ["learning-rate-schedule"]
