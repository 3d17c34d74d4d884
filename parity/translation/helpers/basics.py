import json
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = json.loads(Path(__file__).with_suffix(".vocabulary.json").read_bytes())
CONSTANTS = json.loads(Path(__file__).with_suffix(".constants.json").read_bytes())


def not_ported(what: str, *operands: Tensor) -> NoReturn:
    """Stands where Keras does something that has to be written by hand."""
    raise NotImplementedError(what)


def require(condition: bool) -> None:
    """Keras's code tests a size here, and only one outcome was seen."""
    if not condition:
        raise NotImplementedError("Keras's code takes another path at this size")


def freeze(module: nn.Module, name: str) -> nn.Module:
    """Keras's layer has no such weight, so it stays at its neutral first value."""
    module.get_parameter(name).requires_grad_(False)
    return module


class Permute(nn.Module):
    def __init__(self, *dims: int) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


class Rescale(nn.Module):
    def __init__(self, scale: float, offset: float = 0) -> None:
        super().__init__()
        self.scale, self.offset = scale, offset

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.offset


class EinsumLinear(nn.Module):
    """A linear layer whose equation is no plain matrix product."""

    def __init__(self, equation: str, shape: Sequence[int], bias_shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.equation = equation
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(bias_shape)) if bias_shape else None

    def forward(self, x: Tensor) -> Tensor:
        x = torch.einsum(self.equation, x, self.weight)
        return x if self.bias is None else x + self.bias


class ElementwisePReLU(nn.Module):
    """Keras has a slope for each element, and nn.PReLU only for each channel."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x, self.weight * x)


def keras_2_hard_sigmoid(x: Tensor) -> Tensor:
    """Its slope is 1/5, and that of F.hardsigmoid is 1/6."""
    return (0.2 * x + 0.5).clamp(0, 1)


def squareplus(x: Tensor, b: float = 4) -> Tensor:
    return (x + torch.sqrt(x**2 + b)) / 2


def sparse_plus(x: Tensor) -> Tensor:
    return torch.where(x < 1, F.relu(x + 1) ** 2 / 4, x)


def sparse_sigmoid(x: Tensor) -> Tensor:
    return ((x + 1) / 2).clamp(0, 1)


def sparsemax(x: Tensor, dim: int) -> Tensor:
    """The nearest point that is a distribution, which has exact zeros."""
    ordered = x.sort(dim, descending=True).values
    counts = torch.ones_like(x).cumsum(dim)
    return F.relu(x - ((ordered.cumsum(dim) - 1) / counts).amax(dim, keepdim=True))


def divide_or_zero(x: Tensor | float, y: Tensor) -> Tensor:
    """Zero where y is, and with no NaN in the gradient there."""
    return torch.where(y == 0, 0.0, x / torch.where(y == 0, 1.0, y))
