"""Pooling over a window, or over all positions."""

from __future__ import annotations

from typing import ClassVar

from parity.layers.step import Step, each_rank
from parity.layers.window import Window, Windowed, per_axis
from parity.program.nodes import Node, Ref


class Pooling(Step):
    channels_first = True
    statistic: ClassVar[str]  # "maximum" or "average"

    @property
    def takes_maximum(self) -> bool:
        return self.statistic == "maximum"

    @property
    def averages(self) -> bool:
        return self.statistic == "average"


class WindowPooling(Pooling, Windowed):
    @property
    def window(self) -> Window:
        size = tuple(self.settings["pool_size"])
        return Window(size, per_axis(self.settings["strides"], len(size)), (1,) * len(size))

    def torch_window(self, operation: Node) -> Window | None:
        rank = len(self.window.size)
        if "kernel_size" not in operation.kwargs or f"{rank}d" not in operation.kind:
            return None
        size = per_axis(operation.kwargs["kernel_size"], rank)
        return Window(size, per_axis(operation.kwargs.get("stride") or size, rank), (1,) * rank)

    @property
    def operation(self) -> str:
        """The name of the PyTorch function that pools like this."""
        return self.operations[len(self.window.size) - 1]


class MaxPooling(WindowPooling):
    kinds = each_rank("MaxPooling{}D")
    operations = (*each_rank("max_pool{}d"), *each_rank("max_pool{}d_with_indices"))
    statistic = "maximum"


class AveragePooling(WindowPooling):
    kinds = each_rank("AveragePooling{}D")
    operations = each_rank("avg_pool{}d")
    statistic = "average"


class GlobalPooling(Pooling):
    method: ClassVar[str]  # of a PyTorch tensor

    def as_operations(self) -> list[Node]:
        rank, first = int(self.kind[-2]), 2 if self.has_channels_first else 1
        settings = {"axis": tuple(range(first, first + rank)), "keepdims": bool(self.settings.get("keepdims"))}
        return [] if self.is_masked else [Node("max" if self.takes_maximum else "mean", (Ref(0),), settings, [])]


class GlobalMaxPooling(GlobalPooling):
    kinds = each_rank("GlobalMaxPooling{}D")
    operations = (*each_rank("adaptive_max_pool{}d"), *each_rank("adaptive_max_pool{}d_with_indices"))
    statistic, method = "maximum", "amax"


class GlobalAveragePooling(GlobalPooling):
    kinds = each_rank("GlobalAveragePooling{}D")
    operations = each_rank("adaptive_avg_pool{}d")
    statistic, method = "average", "mean"


class AdaptiveMaxPooling(Pooling):
    kinds = each_rank("AdaptiveMaxPooling{}D")
    statistic = "maximum"


class AdaptiveAveragePooling(Pooling):
    kinds = each_rank("AdaptiveAveragePooling{}D")
    statistic = "average"
