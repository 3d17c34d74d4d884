"""Compiled models. Each function returns a model, its inputs and its targets."""

import keras
import numpy as np
from keras import layers as L
from keras import losses, ops, optimizers

from tests.port.cases import FEW_STEPS, Cases, ids, numbers

CASES = Cases()
X = numbers(6, 5)
ONE_HOT = np.eye(4, dtype="float32")[np.arange(6) % 4]


def dense(name, loss, activation, targets, optimizer=lambda: "sgd", **first):
    def build():
        model = keras.Sequential([keras.Input((5,)), L.Dense(6, "tanh", **first), L.Dense(4, activation)])
        model.compile(optimizer(), loss)
        return model, X, targets

    CASES[name] = build


def contrastive(target, output):
    margin = ops.square(ops.maximum(1 - output, 0))
    return ops.mean((1 - target) * ops.square(output) + target * margin, axis=-1)


SCHEDULE = optimizers.schedules.ExponentialDecay(0.1, 10, 0.9)
dense("sparse_column", "sparse_categorical_crossentropy", "softmax", ids(4, 6, 1), lambda: optimizers.Nadam())
dense(
    "smoothed", losses.CategoricalCrossentropy(label_smoothing=0.1), "softmax", ONE_HOT, lambda: optimizers.Adadelta()
)
dense("scheduled", losses.Huber(0.5, reduction="sum"), None, numbers(6, 4), lambda: optimizers.SGD(SCHEDULE))
dense("penalised", "mae", None, numbers(6, 4), kernel_regularizer="l2", activity_regularizer="l1")
dense(
    "constrained",
    "log_cosh",
    None,
    numbers(6, 4),
    lambda: optimizers.AdamW(clipnorm=1.0),
    kernel_constraint=keras.constraints.MaxNorm(1),
    bias_regularizer="l1",
)
dense("own_loss", contrastive, "sigmoid", ONE_HOT, lambda: optimizers.RMSprop(SCHEDULE, momentum=0.5))


@CASES.add
def many_losses():
    x = keras.Input((5,))
    heads = {
        "mape": None,
        "msle": "softplus",
        "squared_hinge": None,
        "categorical_hinge": None,
        "cosine_similarity": None,
        "poisson": "softplus",
        "kl_divergence": "softmax",
        "dice": "sigmoid",
        "tversky": "sigmoid",
        "binary_focal_crossentropy": "sigmoid",
        "categorical_focal_crossentropy": "softmax",
    }
    model = keras.Model(x, [L.Dense(4, activation)(x) for activation in heads.values()])
    model.compile("sgd", list(heads), [1 + n / 4 for n in range(len(heads))])
    return model, X, [ONE_HOT + 1] + [ONE_HOT] * (len(heads) - 1)


@CASES.add
def named_outputs():
    x = keras.Input((5,))
    model = keras.Model(x, [L.Dense(1, name="price")(x), L.Dense(4, name="kind")(x)])
    model.compile("adam", {"price": "mse", "kind": losses.SparseCategoricalCrossentropy(from_logits=True)})
    return model, X, {"kind": ids(4, 6), "price": numbers(6)}


@CASES.add
def segmentation():
    model = keras.Sequential(
        [
            keras.Input((6, 5, 2)),
            L.Conv2D(4, 3, padding="same"),
            L.BatchNormalization(),
            L.Conv2D(3, 1, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    return model, numbers(4, 6, 5, 2), ids(3, 4, 6, 5, 1)


@CASES.add
def tagging():
    tokens = keras.Input((None,), dtype="int32")
    model = keras.Model(tokens, L.Dense(3, "softmax")(L.Embedding(9, 4, mask_zero=True)(tokens)))
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model, ids(9, 3, 5) * (np.arange(5) < [[5], [3], [2]]), ids(3, 3, 5)


class Sampling(L.Layer):
    def call(self, mean, log_var):
        self.add_loss(ops.mean(ops.square(mean) + ops.exp(log_var) - log_var))
        return mean + ops.exp(log_var / 2) * keras.random.normal(ops.shape(mean))


@CASES.add
def variational():
    x = keras.Input((5,))
    model = keras.Model(x, L.Dense(5)(Sampling()(L.Dense(2)(x), L.Dense(2)(x))))
    model.compile("adam", "mse")
    return model, X, X


@CASES.add
def recurrent_clipped():
    x = keras.Input((FEW_STEPS, 6))
    y = L.MultiHeadAttention(2, 3, dropout=0.1)(x, x)
    model = keras.Model(x, L.Dense(1)(L.GRU(3)(L.LSTM(3, "relu", return_sequences=True)(y))))
    model.compile(optimizers.SGD(clipnorm=0.5), "mse")
    return model, numbers(4, FEW_STEPS, 6), numbers(4, 1)


@CASES.add
def augmented():
    model = keras.Sequential(
        [keras.Input((8, 8, 2)), L.RandomFlip(), L.RandomRotation(0.1), L.Conv2D(3, 3), L.Flatten(), L.Dense(1)]
    )
    model.compile("sgd", "mse")
    return model, numbers(4, 8, 8, 2), numbers(4, 1)


@CASES.add
def recurrent_dropout():
    model = keras.Sequential([keras.Input((FEW_STEPS, 3)), L.LSTM(3, dropout=0.2, recurrent_dropout=0.3), L.Dense(1)])
    model.compile("sgd", "mse")
    return model, numbers(4, FEW_STEPS, 3), numbers(4, 1)


@CASES.add
def dropout_over_time():
    each = L.TimeDistributed
    stack = [each(L.Conv1D(4, 2)), each(L.SpatialDropout1D(0.3)), each(L.Flatten()), each(L.Dropout(0.2))]
    model = keras.Sequential([keras.Input((3, 4, 2)), *stack, L.GRU(2)])
    model.compile("sgd", "mse")
    return model, numbers(4, 3, 4, 2), numbers(4, 2)


@CASES.add
def own_loss_on_one_channel():
    def overlap(target, output):
        return -keras.ops.sum(keras.ops.ravel(target) * keras.ops.ravel(output))

    model = keras.Sequential([keras.Input((6, 6, 2)), L.Conv2D(1, 3, padding="same", activation="sigmoid")])
    model.compile("sgd", overlap)
    return model, numbers(4, 6, 6, 2), numbers(4, 6, 6, 1)
