"""Choose probe weights that reach a given range at every depth.

Each layer's weights are scaled as the call reaches it, from the size of the input that
really arrives, so the hundredth layer sees the same range as the first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.keras_side.layers import Index, Stock, backing, to_numpy
from parity.keras_side.state import refresh
from parity.layers import family_of_kind
from parity.layers.step import Aim
from parity.layers.stepped import SteppedPass
from parity.program.calls import StockCall
from parity.recording import seeded
from parity.recording.data import Array, Draw, Pass, PassKind

# The largest size for softmax scores and recurrent gates. Beyond it they magnify rounding enough to hide a fault.
_GATE_LIMIT = 2.0


@dataclass(frozen=True)
class Range:
    name: str
    kind: PassKind
    size: float
    spread: bool = False  # channels differ in size, from an eighth to eight times
    signed: bool = False  # scales, slopes and custom weights have both signs
    is_aimed: bool = False  # it is for one constant

    @classmethod
    def aimed_at(cls, size: float) -> Range:
        return cls(f"{'far' if size > 1 else 'small'} ({size:g})", "far" if size > 1 else "small", size, is_aimed=True)

    @property
    def reach(self) -> float:
        """How far each layer has to go in both directions."""
        return self.size if self.spread else self.size / 4


MIDDLE = Range("middle", "middle", 1.0)
SMALL = Range("small", "small", 0.003)  # variances near a norm's epsilon
FAR = Range("far", "far", 8.0, spread=True, signed=True)  # past caps and thresholds


class ProbeWeights:
    """Puts seeded weights into the model, which the caller restores."""

    def __init__(self, index: Index, target: Range, seed: int, drawn: Sequence[int]) -> None:
        self._index, self._target, self._seed = index, target, seed
        self.draws: list[Draw | None] = [None] * len(index.variables)
        known = {id(v) for stock in index.stock.values() if stock for v in stock.variables.values()}
        for variable, weight in zip(index.variables, index.weights):
            # Custom state that is not trained may be a constant in PyTorch, so it keeps its value.
            if id(variable) not in known and weight.trainable and "float" in weight.dtype:
                sizes = [n for n in weight.shape if n > 1]
                fan_in = math.prod(sizes[:-1])
                draw = Draw("plain", fan_in**-0.5) if len(sizes) > 1 else Draw("positive", 1.0)
                self._put(variable, self._within_bounds(variable, draw))
        for variable in (index.variables[position] for position in drawn):
            self._put(variable, Draw("positive", 2 * (seeded.rms(to_numpy(backing(variable))) or 1.0)))
        if drawn:
            refresh(index.model)

    def before_layer(self, stock: Stock, tensor: Any, in_attention: bool) -> None:
        """Draw the weights of a stock layer that is about to run on `tensor`, unless an earlier call has."""
        positions = {role: self._index.position[id(variable)] for role, variable in stock.variables.items()}
        step = family_of_kind(stock.kind)("", stock.kind, [], [], positions, stock.settings)
        arriving, is_gated = seeded.rms(to_numpy(tensor)), in_attention or step.is_gated
        aim = Aim(
            size=min(self._target.size, _GATE_LIMIT) if is_gated else self._target.size,
            arriving=arriving if 0 < arriving < math.inf else 1.0,
            spread=self._target.spread and not is_gated,
        )
        for role, variable in stock.variables.items():
            if self.draws[positions[role]] is None and (draw := step.draw(role, list(variable.shape), aim)):
                self._put(variable, draw if role == "variance" else self._within_bounds(variable, draw))

    def came_too_late(self, run: Pass) -> bool:
        """Whether raw code used a stock layer's weight before that layer ran, and so before the weight was drawn."""
        assert run.program is not None
        read: set[int] = set()
        called: set[int] = set()
        for node in run.program.all_nodes():
            if isinstance(node, StockCall):
                called.update(node.weights.values())
                if not read.isdisjoint(node.weights.values()):
                    return True
            read |= {run.program.weights[value] for value in node.inputs if value in run.program.weights} - called
        return False

    def _within_bounds(self, variable: Any, draw: Draw) -> Draw:
        """Give a weight that is usually positive both signs, unless a constraint may forbid that."""
        if not (self._target.signed and draw.style.startswith("positive")) or variable.constraint is not None:
            return draw
        return Draw(draw.style.replace("positive", "signed"), max(draw.scale, 1.0))  # a slope may also pass one

    def _put(self, variable: Any, draw: Draw) -> None:
        position = self._index.position[id(variable)]
        # Three digits, so that the last bit of an activation cannot change a recording.
        self.draws[position] = draw = Draw(draw.style, float(f"{draw.scale:.3g}"))
        _assign(variable, draw, self._seed, position)


def put_draws(index: Index, draws: Sequence[Draw | None], seed: int) -> None:
    """Put the weights of an earlier probe into the model again."""
    for position, (variable, draw) in enumerate(zip(index.variables, draws)):
        if draw is not None:
            _assign(variable, draw, seed, position)
    refresh(index.model)


def _assign(variable: Any, draw: Draw, seed: int, position: int) -> None:
    values = seeded.probe_weight(draw, list(variable.shape), seed, position)
    backing(variable).assign(values.astype(backing(variable).dtype.as_numpy_dtype, copy=False))


class Coverage:
    """Whether the far probes have driven each layer to large positive and large negative values.

    A layer with few channels needs several probes for that.
    """

    def __init__(self, reach: float) -> None:
        self._reach = reach
        self._reached: dict[int, Array] = {}

    @property
    def is_complete(self) -> bool:
        return all(reached.all() for reached in self._reached.values())

    def noted(self, probe: Pass) -> Pass:
        for index, step in enumerate(SteppedPass.of(probe).steps):
            if step.sets_range and not step.is_gated:
                values = probe.tensors[step.outputs[0]]
                peaks = values.reshape(-1, values.shape[-1]).max(axis=0)
                # A maximum over positions hides an activation, unless a whole channel is negative.
                shows_activation = values.ndim < 3 or "bias" not in step.weights or peaks.min() < 0
                reached = (
                    np.array([peaks.max() > 1.5 * self._reach, values.min() < -self._reach, shows_activation])
                    | np.isnan(peaks).any()
                )
                self._reached[index] = self._reached.get(index, False) | reached
            elif step.takes_maximum and probe.tensors[step.inputs[0]].min() == 0:  # it may hide a ReLU
                self._reached[index] = self._reached.get(index, False) | np.array(
                    [not probe.tensors[step.outputs[0]].all()]
                )
        return probe
