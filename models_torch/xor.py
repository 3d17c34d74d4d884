"""XOR with its weights set by hand: relu(x1 + x2) - 2 * relu(x1 + x2 - 1)."""

import torch
from torch import nn

from parity.optim import SGD


def build():
    hidden, answer = nn.Linear(2, 2), nn.Linear(2, 1, bias=False)
    hidden.load_state_dict({"weight": torch.ones(2, 2), "bias": torch.tensor([0.0, -1.0])})
    answer.load_state_dict({"weight": torch.tensor([[1.0, -2.0]])})
    return nn.Sequential(hidden, nn.ReLU(), answer)


def loss():
    return nn.MSELoss()


def optimizer(parameters):
    return SGD(parameters, lr=0.01)
