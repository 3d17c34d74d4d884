"""Dropout and noise. Equal seeds draw different numbers in the two frameworks, so PyTorch is given Keras's draw."""

from __future__ import annotations

import math

from parity.layers.step import Shape, Step, each_rank
from parity.program.nodes import Node


def is_augmentation(step: Step) -> bool:
    """Whether a step is one of the stock layers that distort the data in training, and leave it alone otherwise."""
    return step.kind.startswith(("Random", "RandAugment", "AugMix")) and not step.weights


class Drawing(Step):
    """A step that may draw random numbers which PyTorch can be given."""

    @property
    def drawn(self) -> int | None:
        """The tensor that holds the draw, or None if nothing was drawn, as in inference."""
        raise NotImplementedError


class Dropout(Drawing):
    kinds = ("Dropout", *each_rank("SpatialDropout{}D"))
    operations = ("dropout", *each_rank("dropout{}d"))

    @property
    def drop_rate(self) -> float:
        return float(self.settings["rate"])

    @property
    def drawn(self) -> int | None:
        return self.settings.get("keep")

    @property
    def mask_shape(self) -> list[int]:
        """The shape that the mask is drawn in, before it is broadcast."""
        return list(self.settings["shape"])

    @staticmethod
    def drops_channels(operation: Node) -> bool:
        return operation.kind != "dropout"

    @classmethod
    def torch_draws(cls, operation: Node, shape: Shape) -> int:
        """How many numbers a PyTorch dropout draws for an input of this shape."""
        if not cls.drops_channels(operation):
            return math.prod(shape)
        # Given too few axes, `dropout1d` and `dropout3d` assume that there is no batch. `dropout2d` never does.
        has_batch = operation.kind == "dropout2d" or len(shape) == int(operation.kind[-2]) + 2
        return math.prod(shape[: 1 + has_batch])

    @property
    def only_moves(self) -> bool:
        return self.drawn is None


class OtherDropout(Step):
    """Dropout whose draws PyTorch cannot be given."""

    kinds = ("AlphaDropout", "GaussianDropout")

    @property
    def drop_rate(self) -> float:
        return float(self.settings["rate"])


class Noise(Drawing):
    """A draw in raw code."""

    kinds = ("Noise",)
    operations = ("randn", "randn_like", "rand", "rand_like")

    @property
    def drawn(self) -> int:
        return self.outputs[0]

    @property
    def is_uniform(self) -> bool:
        return self.settings.get("noise") == "uniform"

    def is_drawn_by(self, operation: Node) -> bool:
        """Whether one of the family's PyTorch operations draws from the same distribution."""
        return self.settings.get("noise") == ("normal" if operation.kind.startswith("randn") else "uniform")
