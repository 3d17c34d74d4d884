"""A Keras model with what it is checked on."""

from dataclasses import dataclass

import numpy as np

ROWS = 4


@dataclass(frozen=True)
class Subject:
    """A model with dropout, noise, batch norm or attention is compiled, since only training shows their rates."""

    model: object
    inputs: object
    targets: object = None


def trained(model, inputs, targets, optimizer, loss):
    model.compile(optimizer=optimizer, loss=loss)
    return Subject(model, inputs, targets)


def floats(rng, *shape):
    return rng.normal(size=(ROWS, *shape)).astype("float32")


def ids(rng, count, *shape):
    return rng.integers(0, count, size=(ROWS, *shape)).astype("int32")


def padded(rng, count, length):
    """Rows of ids that end in more and more zeros."""
    is_real = np.arange(length) < length - np.arange(ROWS)[:, None]
    return np.where(is_real, 1 + ids(rng, count - 1, length), 0).astype("int32")
