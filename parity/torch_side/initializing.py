"""A fix for initial weights: lines of code, which are both printed and run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

from parity import optim
from parity.recording.data import TRUNCATED, Initial
from parity.torch_side.model import TorchModel
from parity.torch_side.state import tensors_kept


@dataclass(frozen=True)
class Initialize:
    lines: tuple[str, ...] = ("parity.optim.initialize(model)",)

    @classmethod
    def one_by_one(cls, wanted: Mapping[str, Initial]) -> "Initialize":
        """`wanted` has the distribution of each parameter, by its name."""
        return cls(tuple(_line(f"model.get_parameter({name!r})", initial) for name, initial in wanted.items()))

    def passes(self, model: TorchModel, test: Callable[[], bool]) -> bool:
        """Run the lines, then the test, and put the weights back."""
        names = {"__builtins__": {}, "model": model.module, "nn": nn, "parity": SimpleNamespace(optim=optim)}
        with tensors_kept(model.module.parameters()):
            torch.default_generator.manual_seed(0)
            try:
                exec("\n".join(self.lines), names)
            except (RuntimeError, ValueError):  # such as a type that a distribution cannot be drawn in
                return False
            return test()

    def __str__(self) -> str:
        return "; ".join(self.lines)


def _line(weight: str, initial: Initial) -> str:
    mean, deviation = initial.mean, initial.deviation
    if initial.kind == "uniform":
        reach = deviation * math.sqrt(3)
        return f"nn.init.uniform_({weight}, {mean - reach:.4g}, {mean + reach:.4g})"
    if initial.kind == "normal":
        return f"nn.init.normal_({weight}, {mean:.4g}, {deviation:.4g})"
    if initial.kind == "truncated":
        wide = deviation / TRUNCATED
        return f"nn.init.trunc_normal_({weight}, {mean:.4g}, {wide:.4g}, {mean - 2 * wide:.4g}, {mean + 2 * wide:.4g})"
    if initial.kind == "orthogonal":
        return f"nn.init.orthogonal_({weight}{f', {initial.gain:.4g}' * (initial.gain != 1)})"
    if initial.kind == "forget gate":
        return f"nn.init.zeros_({weight}).data.chunk(4)[1].fill_(1)"
    return f"nn.init.constant_({weight}, {mean:.6g})"
