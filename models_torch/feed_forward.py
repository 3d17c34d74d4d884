"""The dense half of a Transformer block: normalise, widen, GELU, narrow, and add the input back."""

import torch.nn.functional as F
from torch import nn

from parity.optim import AdamW, initialize


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16, eps=1e-6)
        self.widen = nn.Linear(16, 64)
        self.narrow = nn.Linear(64, 16)

    def forward(self, tokens):
        return tokens + self.narrow(F.gelu(self.widen(self.norm(tokens))))


def build():
    return initialize(FeedForward())


def loss():
    return nn.MSELoss()


def optimizer(parameters):
    return AdamW(parameters, global_clipnorm=1.0)
