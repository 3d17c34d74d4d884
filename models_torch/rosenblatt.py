"""Rosenblatt's network: the hidden layer is random and stays so, and only the response learns."""

import torch
from torch import nn

from parity.optim import SGD, initialize


def build():
    return initialize(nn.Sequential(nn.Linear(20, 32).requires_grad_(False), nn.ReLU(), nn.Linear(32, 1)))


def loss():
    return lambda score, sign: torch.relu(1 - sign * score).mean()


def optimizer(parameters):
    return SGD(parameters, lr=0.1)
