"""Normalisation layers. Each weight is copied as it is, so only the roles have to be matched.

Keras    gamma   beta  moving_mean   moving_variance  epsilon  momentum
PyTorch  weight  bias  running_mean  running_var      eps      1 - momentum
"""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from parity.layers.step import Aim, Shape, Step
from parity.program.nodes import Node
from parity.recording.data import Array, Draw

ROLES_IN_ORDER_OF_USE = ("mean", "variance", "scale", "shift")


class Norm(Step):
    roles: ClassVar = {"scale": "gamma", "shift": "beta"}
    operands: ClassVar = {"scale": "weight", "shift": "bias", "mean": "running_mean", "variance": "running_var"}
    is_centred: ClassVar[bool] = True  # whether it subtracts the mean

    @property
    def epsilon(self) -> float | None:
        return self.settings.get("epsilon")

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(np.atleast_1d(self.settings.get("axis", -1)).tolist())

    @property
    def channel_axis(self) -> int | None:
        return self.axes[0] if len(self.axes) == 1 else None

    def extent(self, shape: Shape) -> str:
        """In words, what Keras takes its statistics over, for an input of this shape."""
        return f"over {math.prod(shape[axis] for axis in self.axes)} values"

    @classmethod
    def torch_extent(cls, operation: Node) -> str:
        """The same for one of the family's PyTorch operations."""
        return f"over {math.prod(np.atleast_1d(operation.kwargs['normalized_shape']))} values"

    @property
    def sets_range(self) -> bool:
        return "scale" in self.weights

    def sum_length(self, given: Shape, made: Shape, weights: dict[str, Shape]) -> int:
        return given[-1]

    def draw(self, role: str, shape: Shape, aim: Aim) -> Draw | None:
        draws = {
            "scale": aim.draw("positive", aim.size),
            "mean": Draw("plain", 0.3 * aim.arriving),
            "variance": Draw("positive", aim.arriving**2),
        }
        return draws.get(role) or super().draw(role, shape, aim)


class LayerNorm(Norm):
    kinds = ("LayerNormalization",)
    operations = ("layer_norm",)


class RMSNorm(Norm):
    kinds = ("RMSNormalization",)
    operations = ("rms_norm",)
    roles: ClassVar = {"scale": "scale"}
    is_centred = False


class UnitNorm(Norm):
    kinds = ("UnitNormalization",)
    roles: ClassVar = {}


class BatchNorm(Norm):
    kinds = ("BatchNormalization",)
    operations = ("batch_norm",)
    roles: ClassVar = {"mean": "moving_mean", "variance": "moving_variance", **Norm.roles}
    channels_first = True

    @property
    def momentum(self) -> float:
        """The weight of the old statistics. PyTorch's `momentum` is the weight of the new ones."""
        return float(self.settings["momentum"])

    @property
    def is_frozen(self) -> bool:
        """A frozen Keras batch norm uses its moving statistics in training too."""
        return not self.settings.get("trainable")

    @property
    def is_told_to_train(self) -> bool:
        return any(node.kwargs.get("training") is True for node in self.nodes)

    def took_batch_statistics(self, given: Array, made: Array, weights: dict[str, Array]) -> bool:
        """Whether a result is nearer to what the batch's statistics give than to what the moving ones do."""
        others = tuple(axis for axis in range(given.ndim) if axis not in np.mod(self.axes, given.ndim))
        shape = [1 if axis in others else size for axis, size in enumerate(given.shape)]
        held = {role: weight.reshape(shape) for role, weight in weights.items()}

        def error(mean: Array, variance: Array) -> float:
            result = (given - mean) / np.sqrt(variance + self.epsilon) * held.get("scale", 1) + held.get("shift", 0)
            return float(np.abs(result - made).mean())

        batch = given.mean(others, keepdims=True), given.var(others, keepdims=True)
        return error(*batch) < error(held["mean"], held["variance"])

    def extent(self, shape: Shape) -> str:
        return "per channel"

    @classmethod
    def torch_extent(cls, operation: Node) -> str:
        return "per channel"

    def sum_length(self, given: Shape, made: Shape, weights: dict[str, Shape]) -> int:
        return 1


class GroupNorm(Norm):
    kinds = ("GroupNormalization",)
    operations = ("group_norm", "instance_norm")
    channels_first = True

    def groups(self, shape: Shape) -> int:
        """Keras's -1 means one group for each channel, which is instance norm."""
        return shape[-1] if self.settings["groups"] == -1 else int(self.settings["groups"])

    def extent(self, shape: Shape) -> str:
        return "per group"

    @classmethod
    def torch_extent(cls, operation: Node) -> str:
        return "per group"

    def sum_length(self, given: Shape, made: Shape, weights: dict[str, Shape]) -> int:
        return math.prod(given[1:])


class Standardisation(Norm):
    """Keras's `Normalization`, whose statistics describe the data. A port often has them as constants."""

    kinds = ("Normalization",)
    roles: ClassVar = {"mean": "adapt_mean", "variance": "adapt_variance"}
    bookkeeping = ("count",)
    may_be_constant = True

    def draw(self, role: str, shape: Shape, aim: Aim) -> Draw | None:
        return None
