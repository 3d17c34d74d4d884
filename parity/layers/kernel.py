"""What dense layers and convolutions share: a kernel, and perhaps a bias.

    Keras  (*window, in, out)  <->  PyTorch  (out, in, *window)

The family picks the rearrangement. The shape cannot, because a square kernel fits either way round.

>>> out_first(np.zeros((3, 5, 2, 7))).shape
(7, 2, 3, 5)
"""

from __future__ import annotations

import math
from typing import Callable, ClassVar

import numpy as np

from parity.layers.step import Aim, Shape, Step
from parity.recording.data import Array, Draw

Rearrange = Callable[[Array], Array]


def out_first(kernel: Array) -> Array:
    return np.moveaxis(kernel, (-1, -2), (0, 1))


class Kernel(Step):
    roles: ClassVar = {"kernel": "kernel", "bias": "bias"}
    operands: ClassVar = {"kernel": "weight", "bias": "bias"}
    is_transposed: ClassVar[bool] = False  # only a transposed convolution can stand for another
    mixes_channels = sets_range = True

    def rearrangement(self, shape: Shape) -> Rearrange | None:
        """The function that puts the kernel in PyTorch's order, or None if it has no such order."""
        return out_first

    def fan_in(self, shape: Shape) -> int:
        return math.prod(shape[:-1])

    def sum_length(self, given: Shape, made: Shape, weights: dict[str, Shape]) -> int:
        return math.prod(weights["kernel"]) // made[-1]

    def draw(self, role: str, shape: Shape, aim: Aim) -> Draw | None:
        if role != "kernel":
            return super().draw(role, shape, aim)
        return aim.draw("plain", aim.size / aim.arriving / math.sqrt(self.fan_in(shape)))
