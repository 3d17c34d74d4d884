"""The geometry of a sliding window, which convolutions and pooling share.

>>> Window(size=(3,), stride=(2,), dilation=(1,)).keras_pads("same", (8,))
[(0, 1)]
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, List, Tuple

import numpy as np

from parity.layers.step import Shape, Step
from parity.program.nodes import Node

Pads = List[Tuple[int, int]]  # what is added before and after each spatial axis


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def reach(self) -> list[int]:
        """How many positions the window spans along each axis."""
        return [dilation * (size - 1) + 1 for dilation, size in zip(self.dilation, self.size)]

    def keras_pads(self, mode: str, sizes: Shape) -> Pads:
        """What Keras pads an input of these sizes with. With "same", an odd amount has its larger half at the end."""
        if mode == "causal":
            return [(self.reach[0] - 1, 0)]
        totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, k, s in zip(sizes, self.reach, self.stride)]
        return [(total // 2, total - total // 2) if mode == "same" else (0, 0) for total in totals]

    def torch_pads(self, operation: Node) -> Pads:
        """What a PyTorch operation pads its input with by itself."""
        padding = operation.kwargs.get("padding", 0)
        if isinstance(padding, str):
            return [((k - 1) // 2, k // 2) if padding == "same" else (0, 0) for k in self.reach]
        return [(n, n) for n in per_axis(padding, len(self.size))]


class Windowed(Step):
    """A layer that slides a window over the spatial axes."""

    channels_first = True

    @property
    def window(self) -> Window:
        raise NotImplementedError

    def torch_window(self, operation: Node) -> Window | None:
        """The window of a PyTorch operation, or None if that does not slide one over as many axes."""
        raise NotImplementedError

    @property
    def padding(self) -> str:
        return str(self.settings["padding"])

    def takes(self, shape: Shape) -> bool:
        return self.padding != "valid" or all(n >= k for n, k in zip(self.spatial(shape), self.window.reach))

    def spatial(self, shape: Shape) -> tuple[int, ...]:
        """The sizes of the axes that the window slides over."""
        return tuple(shape[2:] if self.has_channels_first else shape[1:-1])


def per_axis(value: Any, rank: int) -> tuple[int, ...]:
    return tuple(int(n) for n in np.broadcast_to(value, rank))
