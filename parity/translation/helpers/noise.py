from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AlwaysTraining(nn.Sequential):
    """Keras's layer is told that it trains, in inference too."""

    def train(self, mode: bool = True) -> Self:
        return super().train(True)


class SharedDropout(nn.Dropout):
    """Dropout with the same mask along some axes."""

    def __init__(self, p: float, dims: Sequence[int]) -> None:
        super().__init__(p)
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        shape = [1 if dim in self.dims else size for dim, size in enumerate(x.shape)]
        return x * F.dropout(x.new_ones(shape), self.p) if self.training else x


class GaussianNoise(nn.Module):
    def __init__(self, std: float) -> None:
        super().__init__()
        self.std = std

    def forward(self, x: Tensor) -> Tensor:
        return x + self.std * torch.randn_like(x) if self.training else x


class GaussianDropout(nn.Module):
    """Multiplies by noise that has the mean and the variance of a dropout mask."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.std = (p / (1 - p)) ** 0.5

    def forward(self, x: Tensor) -> Tensor:
        return x * (1 + self.std * torch.randn_like(x)) if self.training else x
