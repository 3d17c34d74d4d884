"""Two convolutions and a dense head. Flatten gives the head its columns in channel, height, width order."""

from torch import nn

from parity.optim import Adam, initialize


def build():
    return initialize(
        nn.Sequential(
            nn.Conv2d(3, 6, 3, padding="same"),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 8, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(8 * 4 * 3, 16),
            nn.ReLU(),
            nn.Linear(16, 10),
        )
    )


def loss():
    return nn.CrossEntropyLoss()


def optimizer(parameters):
    return Adam(parameters)
