"""The right port of the model in `tests/recording/version_1.parity`."""

from torch import nn


def build():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.BatchNorm1d(4, eps=1e-3), nn.Linear(4, 2))
