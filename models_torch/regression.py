"""Two numbers: an output with no activation, over a softplus hidden layer."""

from torch import nn

from parity.optim import SGD, initialize


def build():
    return initialize(nn.Sequential(nn.Linear(12, 16), nn.Softplus(), nn.Linear(16, 2)))


def loss():
    return nn.MSELoss()


def optimizer(parameters):
    return SGD(parameters, lr=0.01, momentum=0.9, nesterov=True)
