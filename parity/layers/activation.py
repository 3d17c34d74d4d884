"""Activations: layers of their own, and those that are fused into another layer."""

from __future__ import annotations

from typing import ClassVar

from parity.layers.step import Aim, Shape, Step
from parity.program.nodes import Node, Ref
from parity.recording.data import Draw

_PIECEWISE_LINEAR = ("linear", "relu", "relu6", "leaky_relu")
_NAMES = {"ReLU": "relu", "LeakyReLU": "leaky_relu", "ELU": "elu", "Softmax": "softmax"}
_DEFAULTS: dict[str, dict[str, float]] = {
    **{name: {"alpha": 1.0} for name in ("elu", "celu")},
    **{name: {"axis": -1} for name in ("softmax", "log_softmax")},
    "leaky_relu": {"negative_slope": 0.2},
}


class Activation(Step):
    kinds = ("Activation", *_NAMES)

    @property
    def activation(self) -> str:
        if self.settings.get("negative_slope"):  # a `ReLU` layer can leak too
            return "leaky_relu"
        return _NAMES.get(self.kind) or str(self.settings["activation"])

    @property
    def cap(self) -> float | None:
        """The largest value that a ReLU gives."""
        return self.settings.get("max_value") or (6.0 if self.activation == "relu6" else None)

    @property
    def constants(self) -> list[float]:
        """Its cap and its slope, where it has them."""
        return [n for n in (self.cap, self.settings.get("alpha"), self.settings.get("negative_slope")) if n]

    def as_operations(self) -> list[Node]:
        name, settings = self.activation, self.settings
        if self.only_moves or settings.get("threshold") or self.is_masked:
            return []
        arguments = {key: settings.get(key, default) for key, default in _DEFAULTS.get(name, {}).items()}
        capping = [Node("minimum", (Ref(0), self.cap), {}, [])] if settings.get("max_value") else []
        return [Node(name, (Ref(0),), arguments, []), *capping]

    @property
    def is_rectifier(self) -> bool:
        return self.kind == "ReLU" or self.activation in ("relu", "relu6")

    @property
    def only_moves(self) -> bool:
        return self.activation == "linear"

    @property
    def is_curved(self) -> bool:
        return self.activation not in _PIECEWISE_LINEAR


class PReLU(Step):
    """Keras has one slope for each element unless axes are shared. PyTorch has one, or one for each channel."""

    kinds = ("PReLU",)
    operations = ("prelu",)
    roles: ClassVar = {"slope": "alpha"}

    def draw(self, role: str, shape: Shape, aim: Aim) -> Draw | None:
        return Draw("positive", 0.4)
