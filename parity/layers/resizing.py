"""Layers that change the size of an image or a sequence by interpolation."""

from __future__ import annotations

from parity.layers.step import Step, each_rank


class Resizing(Step):
    kinds = ("Resizing", *each_rank("UpSampling{}D"))
    operations = ("interpolate",)
    channels_first = True

    @property
    def mode(self) -> str:
        """Keras's `interpolation`, which is PyTorch's `mode`. Keras never aligns the corners."""
        return str(self.settings.get("interpolation", "nearest"))
