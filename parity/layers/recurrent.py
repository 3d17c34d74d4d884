"""Recurrent layers.

    kernel            (*window, in, gates * units)     <->  (gates * units, in, *window)
    recurrent_kernel  (*window, units, gates * units)  <->  (gates * units, units, *window)

Only a convolutional cell has a window. PyTorch adds two biases where Keras has one, so Keras's becomes
the first, and on the way back it is their sum. A bidirectional layer has each weight again, as "backward_...".
"""

from __future__ import annotations

import math
from typing import ClassVar

from parity.layers import family_of_kind
from parity.layers.step import Aim, Shape, Step
from parity.program.nodes import Node, Ref
from parity.recording.data import Draw

KERNELS = ("kernel", "recurrent_kernel")
TORCH_ROLES = (*KERNELS, "bias", "second_bias")
_RECURRENT_GAIN = 0.7  # below one, so that the state settles


class Recurrent(Step):
    roles: ClassVar = {role: role for role in (*KERNELS, "bias")}
    # Each order gives, for each PyTorch gate, its position among Keras's gates. The first is that of PyTorch's
    # stock module, and the others are common in hand-written cells.
    gate_orders: ClassVar[tuple[tuple[int, ...], ...]]
    mixes_channels = is_curved = is_gated = True

    @classmethod
    def operands_in(cls, operation: Node) -> list[dict[str, int | None]]:
        if not runs_whole_sequence(operation):  # a cell, which takes its input and its state first
            values = [argument.value if isinstance(argument, Ref) else None for argument in operation.args[2:]]
            return [dict(zip(TORCH_ROLES, values))]
        values = [ref.value for ref in operation.kwargs["weights"]]
        each = len(TORCH_ROLES if operation.kwargs["has_biases"] else KERNELS)  # for one direction
        return [dict(zip(TORCH_ROLES, values[n : n + each])) for n in range(0, len(values) // each * each, each)]

    @property
    def directions(self) -> list[dict[str, int]]:
        """The weights of the forward direction by role, and then those of the backward one if there is one."""
        prefixes = [prefix for prefix in ("", "backward_") if f"{prefix}kernel" in self.weights]
        return [{role: self.weights[p + role] for role in self.roles if p + role in self.weights} for p in prefixes]

    @property
    def backward_family(self) -> type[Recurrent]:
        """A `Bidirectional` may be given a backward layer of another kind than its forward one."""
        family = family_of_kind(self.settings.get("backward_kind", self.kind))
        return family if issubclass(family, Recurrent) else type(self)

    @property
    def is_one_step(self) -> bool:
        """Whether it is one call of a cell, in a loop of the user's or in a stack of cells."""
        return self.kind.endswith("Cell")

    @property
    def goes_backwards(self) -> bool:
        return bool(self.settings.get("go_backwards"))

    @property
    def returns_sequences(self) -> bool:
        return bool(self.settings.get("return_sequences"))

    @property
    def activations(self) -> tuple[str, str]:
        """The activation of the state, and that of the gates."""
        return self.settings["activation"], self.settings.get("recurrent_activation", "sigmoid")

    @staticmethod
    def torch_activations(operation: Node) -> tuple[str, str]:
        return "relu" if "relu" in operation.kind else "tanh", "sigmoid"

    @property
    def torch_nonlinearity(self) -> str | None:
        """The `nonlinearity` that makes the stock PyTorch module equal, where it takes one."""
        return None

    @property
    def resets_before_kernel(self) -> bool:
        """Whether a reset gate acts before the recurrent kernel, which no stock PyTorch module does."""
        return False

    def sum_length(self, given: Shape, made: Shape, weights: dict[str, Shape]) -> int:
        return math.prod(weights["kernel"]) // made[-1]

    def draw(self, role: str, shape: Shape, aim: Aim) -> Draw | None:
        if role.endswith("bias"):
            return super().draw(role, shape, aim)
        gain = _RECURRENT_GAIN if role.endswith("recurrent_kernel") else aim.size / aim.arriving
        return Draw("plain", gain / math.sqrt(math.prod(shape[:-1])))


def runs_whole_sequence(operation: Node) -> bool:
    """Whether a PyTorch operation is one layer of `nn.LSTM`, `nn.GRU` or `nn.RNN`, and not one step of a cell."""
    return "batch_sizes" in operation.kwargs


class LSTM(Recurrent):
    """The gates are input, forget, candidate and output on both sides."""

    kinds = ("LSTM", "LSTMCell")
    operations = ("lstm", "lstm_cell")
    gate_orders = ((0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 1, 3))


class GRU(Recurrent):
    """The gates are update, reset and candidate in Keras, and reset, update and candidate in PyTorch."""

    kinds = ("GRU", "GRUCell")
    operations = ("gru", "gru_cell")
    gate_orders = ((1, 0, 2), (0, 1, 2))

    @property
    def resets_before_kernel(self) -> bool:
        return not self.settings["reset_after"]


class SimpleRNN(Recurrent):
    kinds = ("SimpleRNN", "SimpleRNNCell")
    operations = ("rnn_tanh", "rnn_relu", "rnn_tanh_cell", "rnn_relu_cell")
    gate_orders = ((0,),)

    @property
    def torch_nonlinearity(self) -> str | None:
        return self.activations[0] if self.activations[0] in ("relu", "tanh") else None
