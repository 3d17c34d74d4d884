"""Any of four labels: a sigmoid for each, over a sigmoid hidden layer."""

from torch import nn

from parity.optim import Adamax, initialize


def build():
    return initialize(nn.Sequential(nn.Linear(12, 16), nn.Sigmoid(), nn.Linear(16, 4), nn.Sigmoid()))


def loss():
    return nn.BCELoss()


def optimizer(parameters):
    return Adamax(parameters)
