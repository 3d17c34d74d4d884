"""A radial-basis network: each hidden unit answers to the distance from its centre."""

import torch
from torch import nn

from parity.optim import Adam, initialize


class RadialBasis(nn.Module):
    def __init__(self, features, units, gamma):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(units, features))
        self.gamma = gamma

    def forward(self, x):
        offsets = x.unsqueeze(1) - self.centres
        return torch.exp(-self.gamma * offsets.square().sum(dim=-1))


def build():
    return initialize(nn.Sequential(RadialBasis(4, 10, gamma=0.25), nn.Linear(10, 1)))


def loss():
    return nn.MSELoss()


def optimizer(parameters):
    return Adam(parameters)
