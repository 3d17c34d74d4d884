"""Keras's weight constraints, for the `constraint` of a parameter group.

`dim` counts PyTorch's axes. Keras's default, `axis=0` of a `Dense` kernel, is `dim=1` of a `Linear` weight.

>>> MaxNorm(1.0)(torch.tensor([[3.0, 4.0], [0.3, 0.4]]))
tensor([[0.6000, 0.8000],
        [0.3000, 0.4000]])
"""

from dataclasses import dataclass

import torch
from torch import Tensor

Dims = int | tuple[int, ...]

_EPSILON = 1e-7  # Keras adds it to the norm that it divides by


@dataclass(frozen=True)
class MinMaxNorm:
    """Move each norm into a range, by the share `rate` of the way."""

    min_value: float = 0.0
    max_value: float = 1.0
    rate: float = 1.0
    dim: Dims = 1

    def __call__(self, weight: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(weight, dim=self.dim, keepdim=True)
        return weight * (norms.lerp(norms.clamp(self.min_value, self.max_value), self.rate) / (_EPSILON + norms))


@dataclass(frozen=True)
class MaxNorm:
    max_value: float = 2.0
    dim: Dims = 1

    def __call__(self, weight: Tensor) -> Tensor:
        return MinMaxNorm(0.0, self.max_value, dim=self.dim)(weight)


@dataclass(frozen=True)
class UnitNorm:
    dim: Dims = 1

    def __call__(self, weight: Tensor) -> Tensor:
        return MinMaxNorm(1.0, 1.0, dim=self.dim)(weight)


@dataclass(frozen=True)
class NonNeg:
    def __call__(self, weight: Tensor) -> Tensor:
        return weight.clamp(min=0)
