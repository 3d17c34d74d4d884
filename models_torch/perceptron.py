"""One neuron with its weights set by hand. A score above zero approves."""

import torch
from torch import nn

from parity.optim import SGD


def build():
    model = nn.Linear(3, 1)
    model.load_state_dict({"weight": torch.tensor([[0.4, 0.3, -1.5]]), "bias": torch.tensor([-2.0])})
    return model


def loss():
    return lambda score, sign: torch.relu(1 - sign * score).mean()


def optimizer(parameters):
    return SGD(parameters, lr=0.01)
