"""The ports of `models.py`, right and wrong."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from parity import optim


class Convnet(nn.Sequential):
    def __init__(self, eps=1e-3):
        head = nn.Flatten(), nn.Dropout(0.25), nn.Linear(36, 3), nn.Softmax(-1)
        super().__init__(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(4, eps, 0.01), nn.MaxPool2d(2), *head)

    def forward(self, x):
        return super().forward(x * 0.5)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Linear(5, 5), nn.LayerNorm(5, 1e-3)

    def forward(self, x):
        return F.relu(self.norm(F.gelu(self.dense(x))) + x)[:, :3] * 2


class WithLambda(nn.Module):
    def __init__(self, length=3):
        super().__init__()
        self.hidden, self.head, self.length = nn.Linear(5, 4), nn.Linear(4, 2), length

    def forward(self, x):
        x = self.hidden(x)
        return self.head(x * x.square().sum(-1, keepdim=True).clamp(min=1e-12).rsqrt() * self.length)


class RawCode(nn.Module):
    def __init__(self, steps=None):
        super().__init__()
        self.dense, self.steps = nn.Linear(3, 4), steps
        self.query, self.gain = nn.Parameter(torch.ones(4, 1)), nn.Parameter(torch.ones(()))

    def forward(self, x):
        x = self.dense(x)
        scores = x.tanh() @ self.query / (self.steps or x.shape[1]) ** 0.5
        return ((x * scores.softmax(1)).sum(1) * self.gain).clamp(-6, 6)


class Recurrent(nn.Module):
    def __init__(self, step=-1):
        super().__init__()
        self.embedding, self.step = nn.Embedding(11, 4), step
        self.lstm, self.gru = nn.LSTM(4, 3, batch_first=True, bidirectional=True), nn.GRU(6, 2, batch_first=True)

    def forward(self, ids):
        return self.gru(self.lstm(self.embedding(ids))[0])[0][:, self.step]


class Masked(nn.Module):
    def __init__(self, masks=True):
        super().__init__()
        self.embedding, self.lstm, self.masks = nn.Embedding(11, 4), nn.LSTM(4, 3, batch_first=True), masks

    def forward(self, ids):
        x = self.embedding(ids)
        if self.masks:
            x = nn.utils.rnn.pack_padded_sequence(x, (ids != 0).sum(1), batch_first=True, enforce_sorted=False)
        return self.lstm(x)[1][0][0]


class Attention(nn.Module):
    def __init__(self, heads=2):
        super().__init__()
        self.attention, self.head = nn.MultiheadAttention(8, heads, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head((x + self.attention(x, x, x)[0]).mean(1))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 3)

    def forward(self, texts):
        rows = [[{"a": 2, "b": 3, "c": 4}.get(word, 1) for word in text.split()] for (text,) in texts]
        return self.embedding(torch.tensor([(row + [0] * 4)[:4] for row in rows])).mean(1)


def classifier():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.BatchNorm1d(4, 1e-3, 0.01), nn.Dropout(0.2), nn.Linear(4, 3))


def scheduled(parameters):
    return torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD(parameters, 0.1), 0.5)


adam = optim.Adam
nadam = partial(torch.optim.NAdam, lr=0.001, eps=1e-7)
faster_adam = partial(optim.Adam, lr=0.002)
default_epsilon = partial(Convnet, eps=1e-5)
other_length = partial(WithLambda, length=2)
fixed_steps = partial(RawCode, steps=12)  # right at the length of the made-up inputs
first_step = partial(Recurrent, step=0)
unmasked = partial(Masked, masks=False)
four_heads = partial(Attention, heads=4)
