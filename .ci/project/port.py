"""The right port of `model.py`."""

from torch import nn


def build():
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))
