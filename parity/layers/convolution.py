"""Convolutions.

Conv           (*window, in, out)   <->  (out, in, *window)
ConvTranspose  (*window, out, in)   <->  (in, out, *window)
DepthwiseConv  (*window, in, mult)  <->  (in * mult, 1, *window), with one group for each channel
SeparableConv  a depthwise convolution, and then a pointwise one that has the bias
"""

from __future__ import annotations

import math
from typing import ClassVar

from parity.layers.kernel import Kernel, out_first
from parity.layers.step import Aim, Shape, Step, each_rank
from parity.layers.window import Window, Windowed, per_axis
from parity.program.nodes import Node
from parity.recording.data import Array, Draw


class Convolution(Kernel, Windowed):
    kinds = each_rank("Conv{}D")
    operations = each_rank("conv{}d")

    @property
    def window(self) -> Window:
        size = tuple(self.settings["kernel_size"])
        return Window(size, *(per_axis(self.settings[key], len(size)) for key in ("strides", "dilation_rate")))

    def torch_window(self, operation: Node) -> Window | None:
        size = self.window.size  # the kernels were paired, so their sizes are equal
        if "stride" not in operation.kwargs or not operation.kind.endswith(f"{len(size)}d"):
            return None
        return Window(size, *(per_axis(operation.kwargs[key], len(size)) for key in ("stride", "dilation")))

    def groups(self, shape: Shape) -> int:
        """The number of groups, given the shape of the first weight."""
        return int(self.settings.get("groups", 1))


class TransposedConvolution(Convolution):
    kinds = each_rank("Conv{}DTranspose")
    operations = each_rank("conv_transpose{}d")
    is_transposed = True

    def takes(self, shape: Shape) -> bool:
        return True

    def fan_in(self, shape: Shape) -> int:
        return math.prod(shape[:-2]) * shape[-1]

    @property
    def crop(self) -> list[int]:
        """How many positions Keras cuts from the front of the full result, along each axis."""
        window = self.window
        return [max(k - s, 0) // 2 if self.padding == "same" else 0 for k, s in zip(window.reach, window.stride)]


class DepthwiseConvolution(Convolution):
    kinds = each_rank("DepthwiseConv{}D", "12")
    roles: ClassVar = {"depthwise": "depthwise_kernel kernel", "bias": "bias"}
    mixes_channels = False

    @staticmethod
    def depthwise_out_first(kernel: Array) -> Array:
        return out_first(kernel.reshape(*kernel.shape[:-2], 1, -1))

    def groups(self, shape: Shape) -> int:
        return shape[-2]

    def sum_length(self, given: Shape, made: Shape, weights: dict[str, Shape]) -> int:
        return Step.sum_length(self, given, made, weights)

    def draw(self, role: str, shape: Shape, aim: Aim) -> Draw | None:
        if role != "depthwise":
            return super().draw(role, shape, aim)
        # In a separable convolution, the pointwise kernel that follows sets the size of the output.
        gain = 1 if "kernel" in self.weights else aim.size / aim.arriving
        return Draw("plain", gain / math.prod(shape[:-2]) ** 0.5)


class SeparableConvolution(DepthwiseConvolution):
    kinds = each_rank("SeparableConv{}D", "12")
    roles: ClassVar = {"depthwise": "depthwise_kernel", "kernel": "pointwise_kernel", "bias": "bias"}
    mixes_channels = True

    def sum_length(self, given: Shape, made: Shape, weights: dict[str, Shape]) -> int:
        return Kernel.sum_length(self, given, made, weights)
