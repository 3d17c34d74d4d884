"""Layers that change the size of an image or a sequence by interpolation."""

from __future__ import annotations

from parity.layers.step import Step, each_rank


class Resizing(Step):
    kinds = ("Resizing", *each_rank("UpSampling{}D"))
    operations = ("interpolate",)
    channels_first = True

    @staticmethod
    def torch_modes(rank: int) -> list[str]:
        """The modes of `interpolate` for data with this many axes."""
        return [
            "nearest",
            "nearest-exact",
            *{3: ["linear"], 4: ["bilinear", "bicubic"]}.get(rank, ["trilinear"]),
            "area",
        ]

    @property
    def mode(self) -> str:
        """Keras's `interpolation`."""
        return str(self.settings.get("interpolation", "nearest"))
