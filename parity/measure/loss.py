"""Compute PyTorch's loss on Keras's recorded outputs, and keep weight penalties apart from it."""

from typing import Any

import numpy as np

from parity.measure.floor import LIMIT, jitters, loss_floor
from parity.measure.replay import Replay
from parity.recording.data import Array, Training
from parity.torch_side.evaluate import Given, Segment


class Loss:
    """`value` is PyTorch's loss without weight penalties, and `penalty` is what those add."""

    def __init__(self, replay: Replay, recorded: Training) -> None:
        assert replay.graph.loss is not None
        self.replay, self.recorded = replay, recorded
        self.segment = Segment.of(replay.graph, [replay.graph.loss], replay.cuts)
        self.value = self._value(self._without_weights, precise=True)
        self.penalty = self._value(replay.given, precise=True) - self.value
        noise = max(abs(self._value(self._without_weights, jitter=jitter) - self.value) for jitter in jitters()[:2])
        classes = max(output.shape[-1] if output.ndim else 1 for output in replay.run.output_arrays)
        size = abs(recorded.loss) + abs(recorded.penalty)
        self.floor = loss_floor(size, classes, noise, self.value, replay.plan.epsilon)
        # Through `add_loss` or its own step, Keras may have a term of the weights that is no regulariser.
        may_read_weights = recorded.settings.get("added") or recorded.settings["loss"]["name"] == "train_step"
        is_whole = not (recorded.penalty or self.agrees) and self.equals_keras(self.value + self.penalty)
        self.sets_penalty_apart = not (may_read_weights and is_whole)
        if not self.sets_penalty_apart:
            self.value, self.penalty = self.value + self.penalty, 0.0

    @property
    def agrees(self) -> bool:
        return self.equals_keras(self.value) and not self._lacks_added

    @property
    def _lacks_added(self) -> bool:
        """Whether the loss reads only the outputs, and is short of just what Keras's layers add, however little."""
        added, plan, run = self.recorded.settings.get("added") or 0.0, self.replay.plan, self.replay.run
        heads = (head.inputs for tensor in run.outputs if (head := run.final_activation(tensor)))
        read = {plan.anchors[start].tensor for start in self.segment.starts if start in plan.anchors}
        is_short = abs(self.recorded.loss - self.value - added) < abs(added) / 4
        return is_short and abs(added) > self.floor / 4 and read <= set(run.outputs).union(*heads)

    def equals_keras(self, value: float | None) -> bool:
        return value is not None and abs(value - self.recorded.loss) <= LIMIT * self.floor

    def seeds(self, precise: bool) -> dict[int, Array]:
        """The gradient of the loss at the anchors that it is computed from."""
        weights = () if self.sets_penalty_apart else self.replay.graph.tensors.values()
        wanted = {*self.replay.plan.anchors, *weights}
        return self.segment.backward(self.replay.given, [np.ones(())], wanted, precise=precise)

    def _without_weights(self, value: int) -> Array:
        """A penalty vanishes when the weights are zero, and the rest of the loss does not read them."""
        given = self.replay.given(value)
        is_paired = self.replay.plan.pairing.map.has_tensor(self.replay.graph.values[value].tensor or "")
        return np.zeros_like(given) if is_paired else given

    def _value(self, given: Given, **how: Any) -> float:
        return float(self.segment.forward(given, **how)[0].sum())
