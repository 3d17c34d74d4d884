"""Yes or no: one sigmoid output, over a tanh hidden layer."""

from torch import nn

from parity.optim import RMSprop, initialize


def build():
    return initialize(nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 1), nn.Sigmoid()))


def loss():
    return nn.BCELoss()


def optimizer(parameters):
    return RMSprop(parameters)
