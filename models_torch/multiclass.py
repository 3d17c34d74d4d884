"""One of five classes: a softmax output, over a ReLU hidden layer."""

from torch import nn

from parity.optim import Adam, initialize


def build():
    return initialize(nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 5), nn.Softmax(dim=-1)))


def loss():
    # cross_entropy would apply a second softmax.
    return lambda probabilities, classes: nn.functional.nll_loss(probabilities.log(), classes)


def optimizer(parameters):
    return Adam(parameters)
