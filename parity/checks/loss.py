"""Compare the loss, taken on Keras's recorded outputs, and keep weight penalties apart from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.checks.floor import LIMIT
from parity.checks.replay import Replay
from parity.recording.data import Array, Training
from parity.torch_side.evaluate import Given, Jitter, Segment

_EPSILONS_OF_SIZE = 8
_CAP = 1e-3


@dataclass
class Loss:
    replay: Replay
    recorded: Training

    def __post_init__(self) -> None:
        graph = self.replay.graph
        assert graph.loss is not None
        self.segment = Segment.of(graph, [graph.loss], self.replay.plan.anchors.keys() - self.replay.dropped)
        self.value = self._value(self._without_weights, precise=True)
        self.penalty = self._value(self.replay.given, precise=True) - self.value
        runs = (self._value(self._without_weights, jitter=Jitter(seed)) for seed in range(2))
        # Keras clips probabilities at about one epsilon, which moves a loss by that much for each class.
        classes = max(tensor.shape[-1] if tensor.ndim else 1 for tensor in self.outputs)
        size = _EPSILONS_OF_SIZE * (abs(self.recorded.loss) + abs(self.recorded.penalty)) + 2 * classes
        noise = max(abs(run - self.value) for run in runs)
        # A loss that rounding moves this much is itself at fault, as the log of a saturated probability is.
        self._floor = (noise if noise <= _CAP * abs(self.value) else 0.0) + self.replay.plan.epsilon * size

    @property
    def outputs(self) -> list[Array]:
        return [self.replay.run.tensors[tensor] for tensor in self.replay.run.outputs]

    def equals_keras(self, value: float | None) -> bool:
        return value is not None and abs(value - self.recorded.loss) <= LIMIT * self._floor

    def cotangents(self, precise: bool) -> dict[int, Array]:
        return self.segment.backward(self.replay.given, [np.ones(())], self.replay.plan.anchors, precise=precise)

    def _without_weights(self, value: int) -> Array:
        """A penalty vanishes with the weights, and the rest of the loss does not depend on them."""
        given = self.replay.given(value)
        is_paired = self.replay.plan.pairing.map.has_tensor(self.replay.graph.values[value].tensor or "")
        return np.zeros_like(given) if is_paired else given

    def _value(self, given: Given, **how: Any) -> float:
        return float(self.segment.forward(given, **how)[0].sum())
