"""A rating from a user's embedding and an item's, joined and passed through an MLP."""

import torch
from torch import nn

from parity.optim import SGD, initialize


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(20, 8)
        self.items = nn.Embedding(30, 8)
        self.hidden = nn.Linear(16, 16)
        self.rating = nn.Linear(16, 1)

    def forward(self, user, item):
        x = torch.cat([self.users(user), self.items(item)], dim=-1)
        return self.rating(torch.relu(self.hidden(x)))


def build():
    return initialize(Recommender())


def loss():
    return nn.MSELoss()


def optimizer(parameters):
    return SGD(parameters, lr=0.05)
