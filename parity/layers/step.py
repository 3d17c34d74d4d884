"""The base of every family: one step of a Keras pass, with the traits that a layer has by default.

A family overrides a trait with a plain value if all its layers share that, and with a property otherwise.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Sequence

from parity.program.division import Part
from parity.program.nodes import Node
from parity.recording.data import Draw

Shape = Sequence[int]


@dataclass(frozen=True)
class Aim:
    """What a layer's probe weights should achieve, so that the hundredth layer sees the same range as the first."""

    size: float  # the root mean square that the layer's output should have
    arriving: float  # the root mean square of its input
    spread: bool  # whether channels should differ in size, from an eighth to eight times

    def draw(self, style: str, scale: float) -> Draw:
        return Draw(f"{style} spread" if self.spread else style, scale)


@dataclass(eq=False)
class Step(Part):
    """The unit that is compared: one call of a stock layer, of its fused activation, or a stretch of raw code."""

    kinds: ClassVar[tuple[str, ...]] = ()  # the family's Keras classes
    operations: ClassVar[tuple[str, ...]] = ()  # the PyTorch operations that do the same
    roles: ClassVar[dict[str, str]] = {}  # for each role of a weight, the Keras attributes that may hold it
    bookkeeping: ClassVar[tuple[str, ...]] = ()  # Keras attributes that hold weights which no output depends on
    may_be_constant: ClassVar[bool] = False  # whether a port may write its untrained weights as constants
    operands: ClassVar[dict[str, str]] = {}  # for each role, the argument of the PyTorch operation that takes it
    channels_first: ClassVar[bool] = False  # whether the PyTorch operations want the channels on axis 1

    @classmethod
    def operands_in(cls, operation: Node) -> list[dict[str, int | None]]:
        """The weights of a PyTorch operation by role: one dict for each layer that the operation holds."""
        return [{role: operation.operand(argument) for role, argument in cls.operands.items()}]

    @property
    def title(self) -> str:
        """What a report calls this kind of layer."""
        return self.kind

    @property
    def description(self) -> list[str]:
        """The names of what the step runs."""
        return [self.kind]

    @property
    def is_masked(self) -> bool:
        """Whether a Keras mask reached the layer."""
        return bool(self.settings.get("masked"))

    @property
    def has_hidden_draws(self) -> bool:
        """Whether the layer drew random numbers that PyTorch cannot be given."""
        return bool(self.settings.get("random"))

    @property
    def keeps_state(self) -> bool:
        """Whether it starts a call from where the last one ended."""
        return bool(self.settings.get("stateful")) or any(node.kind.startswith("assign") for node in self.nodes)

    @property
    def has_channels_first(self) -> bool:
        return self.settings.get("data_format") == "channels_first"

    @property
    def channel_axis(self) -> int | None:
        """The axis of its input that the layer takes for the channels, or None if there is no single one."""
        return 1 if self.has_channels_first else -1

    @property
    def drop_rate(self) -> float:
        """The share of values that the layer drops in training."""
        return 0.0

    @property
    def table_rows(self) -> int | None:
        """If the step looks its input up in a table, the number of rows in that table."""
        return None

    def as_operations(self) -> list[Node]:
        """A simple layer as raw operations, in which `Ref(0)` is the result so far and `Ref(n)` another input."""
        return []

    def takes(self, shape: Shape) -> bool:
        """Whether its result is defined on an input of this shape. TensorFlow does not always raise where it is not."""
        return True

    # How the step treats values.

    @property
    def may_end_idly(self) -> bool:
        """Whether its last operation can leave values nearly as they are, as `+ 1e-6` or a wide clip does."""
        return False

    @property
    def only_moves(self) -> bool:
        """Whether it only rearranges or pads values. PyTorch need not have such a result at all."""
        return False

    @property
    def mixes_channels(self) -> bool:
        """Whether the output has channels of its own, so that the order of the input's does not carry over."""
        return False

    @property
    def activation(self) -> str | None:
        """The name of the activation that the step ends with, in Keras's words."""
        return None

    @property
    def saturates(self) -> bool:
        """Whether very different inputs can give the same output, as with a sigmoid."""
        return any(name in (self.activation or "") for name in ("softmax", "sigmoid", "tanh"))

    @property
    def takes_maximum(self) -> bool:
        """Whether it keeps only the largest of several values, which can hide a ReLU before it."""
        return False

    # How the step rounds.

    @property
    def is_curved(self) -> bool:
        """Whether its rounding error does not shrink as the result nears zero, as with `exp(x) - 1`."""
        return False

    @property
    def is_arithmetic(self) -> bool:
        """Whether it has no curve at all, so that it is exact enough to show a constant far below one epsilon."""
        return not self.is_curved

    @property
    def averages(self) -> bool:
        """Whether it adds many values up one after another, so that equal ones all round the same way."""
        return False

    def sum_length(self, given: Shape, made: Shape, weights: dict[str, Shape]) -> int:
        """How many terms go into one output value, from the shapes of the input, the output and the weights."""
        return max(math.prod(given) // max(math.prod(made), 1), 1)

    # How the step is probed.

    @property
    def is_gated(self) -> bool:
        """Whether it feeds a softmax or a gate. Probes keep its values small, as large ones would hide a fault."""
        return "heads" in self.settings

    @property
    def sets_range(self) -> bool:
        """Whether probe weights decide how large its output is."""
        return False

    def draw(self, role: str, shape: Shape, aim: Aim) -> Draw | None:
        """How to draw one weight for a probe, or None to leave it alone. By default it is drawn as a bias."""
        return Draw("plain", aim.size * (1.5 if aim.spread else 0.3))


def each_rank(pattern: str, ranks: str = "123") -> tuple[str, ...]:
    """The names of a layer or an operation in one, two and three dimensions.

    >>> each_rank("conv{}d")
    ('conv1d', 'conv2d', 'conv3d')
    """
    return tuple(pattern.format(rank) for rank in ranks)
