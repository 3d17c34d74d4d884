"""The models behind the other committed recordings, each with a PyTorch twin that can be given one fault.

`python -m tests.recording.fixtures 1` wrote the files in format 1, with the release that had that format.
So did `2` and `3` for theirs. They stay as they are.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import torch
from keras import layers, ops
from torch import nn

import parity
from tests.engine.building import Net, chain, data, graph, padded_ids

TRAINING = {"torch_loss": nn.MSELoss(), "torch_optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1)}


class Gate(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(name="kernel", shape=(shape[-1], 3))

    def call(self, x):
        y = ops.matmul(x - ops.mean(x, axis=1, keepdims=True), self.kernel)
        return y * ops.sigmoid(2 * y)


def raw_port(*, wrong):
    def forward(m, x):
        y = (x - x.mean(1, keepdim=True)) @ m.kernel
        return y * torch.sigmoid((3 if wrong else 2) * y)

    return Net(forward, kernel=torch.zeros(4, 3))


def attention_port(*, wrong):
    return Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(4, 1 if wrong else 2, batch_first=True))


def masked_port(*, wrong):
    def forward(m, ids):
        packed = nn.utils.rnn.pack_padded_sequence(m.e(ids), (ids > 0).sum(1), batch_first=True, enforce_sorted=False)
        return m.r(m.e(ids) if wrong else packed)[1][0]

    return Net(forward, e=nn.Embedding(11, 3), r=nn.GRU(3, 2, batch_first=True))


def dropout_port(*, wrong):
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5 if wrong else 0.25), nn.Linear(6, 2))


def raw_model():
    return chain((4,), Gate(name="gate")), data(4, 4), None


def attention_model():
    return graph(lambda x: layers.MultiHeadAttention(2, 2, name="attention")(x, x), (3, 4)), data(2, 3, 4), None


def masked_model():
    parts = layers.Embedding(11, 3, mask_zero=True, name="embedding"), layers.GRU(2, name="gru")
    return chain((6,), *parts, dtype="int32"), padded_ids(), None


def dropout_model():
    model = chain((4,), layers.Dense(6, name="hidden"), layers.Dropout(0.25, name="drop"), layers.Dense(2, name="out"))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model, data(4, 4), data(4, 2, seed=1)


def mixed_model():
    model = chain((4,), Gate(name="gate"), layers.Dropout(0.25, name="drop"), layers.Dense(2, "tanh", name="out"))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model, data(4, 4), np.tanh(data(4, 2, seed=1))


def mixed_port(*, wrong):
    return nn.Sequential(raw_port(wrong=wrong), nn.Dropout(0.25), nn.Linear(3, 2), nn.Tanh())


def image_model(before=(), after=()):
    """Its passes are large enough to be left out of the file."""
    model = chain(
        (16, 16, 2),
        *before,
        layers.Conv2D(6, 3, padding="same", use_bias=False, name="conv"),
        layers.BatchNormalization(name="norm"),
        layers.ReLU(name="relu"),
        layers.MaxPooling2D(4, name="pool"),
        layers.Flatten(name="flatten"),
        layers.Dense(4, "tanh", name="hidden"),
        Gate(name="gate"),
        layers.Dropout(0.25, name="drop"),
        *after,
        layers.Dense(2, name="out"),
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model, data(4, 16, 16, 2), data(4, 2, seed=1)


def image_port(*, wrong):
    return nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1, bias=False),
        nn.BatchNorm2d(6, eps=1e-5 if wrong else 1e-3, momentum=0.01),
        *(nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(96, 4), nn.Tanh()),
        *(raw_port(wrong=False), nn.Dropout(0.25), nn.Linear(3, 2)),
    )


# By the file's name: the Keras model with its inputs and targets, and the twin.
PAIRS = {
    "version_1_raw": (raw_model, raw_port),
    "version_1_attention": (attention_model, attention_port),
    "version_1_masked": (masked_model, masked_port),
    "version_1_dropout": (dropout_model, dropout_port),
    "version_2": (mixed_model, mixed_port),
    "version_3": (image_model, image_port),
}


def path_of(name):
    return Path(__file__).with_name(f"{name}.parity")


def check(name, *, wrong):
    is_trained = name in ("version_1_dropout", "version_2", "version_3")
    return parity.check(path_of(name), PAIRS[name][1](wrong=wrong), **(TRAINING if is_trained else {}))


if __name__ == "__main__":
    for name, (build, _) in PAIRS.items():
        if name.startswith(f"version_{sys.argv[1]}"):
            keras.utils.set_random_seed(0)
            model, inputs, targets = build()
            parity.record(model, path_of(name), inputs, targets=targets)
