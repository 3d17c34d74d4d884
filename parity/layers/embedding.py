"""Embeddings. The table is (rows, width) on both sides."""

from __future__ import annotations

from typing import ClassVar

from parity.layers.step import Aim, Shape, Step
from parity.program.nodes import Node
from parity.recording.data import Draw


class Embedding(Step):
    kinds = ("Embedding",)
    operations = ("embedding",)
    roles: ClassVar = {"table": "embeddings"}
    operands: ClassVar = {"table": "weight"}
    mixes_channels = sets_range = True

    @property
    def table_rows(self) -> int:
        return int(self.settings["input_dim"])

    @property
    def masks_zero(self) -> bool:
        """Keras's `mask_zero` makes a mask for later layers. Unlike `padding_idx`, it leaves the gradient alone."""
        return bool(self.settings.get("mask_zero"))

    @staticmethod
    def untrained_row(operation: Node) -> int | None:
        """The row that a PyTorch embedding gives no gradient."""
        return operation.kwargs.get("padding_idx")

    def draw(self, role: str, shape: Shape, aim: Aim) -> Draw | None:
        return aim.draw("plain", aim.size)
