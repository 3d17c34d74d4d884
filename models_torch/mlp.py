"""A 784-128-64-10 digit classifier that returns raw scores."""

from torch import nn

from parity.optim import SGD, initialize


def build():
    return initialize(
        nn.Sequential(
            nn.Linear(784, 128),
            nn.ReLU(),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, 10),
        )
    )


def loss():
    return nn.CrossEntropyLoss()


def optimizer(parameters):
    return SGD(parameters, lr=0.1)
