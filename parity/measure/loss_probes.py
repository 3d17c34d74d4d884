"""Compare the two losses on made-up outputs and targets.

Each side's loss is taken as its change from the real batch, so that penalties and other terms drop out.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.matching.connect import Connection
from parity.measure.floor import EPSILON, LIMIT, guard_floor, loss_floor
from parity.measure.loss import Loss
from parity.recording import seeded
from parity.recording.data import Array, LossProbe
from parity.torch_side import loss_calls, model
from parity.torch_side.losses import UseLoss, equivalent

_SATURATED = 1e-4  # a probability below this is where people clip
_MEANS = ("mean", "sum_over_batch_size", "auto")
ROWS_TWICE = "every row twice"


@dataclass(frozen=True)
class Witness:
    name: str
    keras: float
    torch: float | None  # None if it raised
    is_saturated: bool
    output: int
    factor: float | None  # by which PyTorch's loss of that output is larger, if it is the same on all of its probes


class LossProbes:
    """`targets` are the real ones as PyTorch takes them. `limit` says why the probes could not be used."""

    def __init__(
        self,
        loss: Loss,
        connection: Connection,
        port: model.Loss,
        targets: Sequence[Array],
        weights: model.TorchWeights,
    ) -> None:
        self._loss, self._connection, self._port = loss, connection, port
        self._targets, self._weights = targets, weights
        self._run, self._recorded, pairing = loss.replay.run, loss.recorded, loss.replay.plan.pairing
        kept: list[Array | None] = [None] * len(self._run.outputs)
        self._real = LossProbe("", kept, kept, self._recorded.targets, 1.0, 0.0)
        self._values = {position: pairing.graph.outputs[index] for position, index in pairing.outputs.items()}
        self.limit: str | None = None

    def of_port(self) -> Witness | None:
        """The first probe on which the user's loss differs."""
        if not self._recorded.loss_probes:
            self.limit = (
                "Keras does not compute it from one target for each output" if self._recorded.schedules else None
            )
            return None
        if not self._reads_the_outputs():
            self.limit = "PyTorch computes it from other values than the outputs"
            return None
        connection, inputs = self._connection, self._run.input_arrays
        with loss_calls.after_a_call(connection.model, self._weights, inputs, connection.feed, self._port) as loss_at:

            def value(probe: LossProbe, times: int = 1) -> float | None:
                outputs = {self._loss.replay.plan.pairing.outputs[n]: self._output(probe, n) for n in self._values}
                try:
                    return loss_at(outputs, [self._target(probe, n) for n in range(len(self._targets))], times)
                except model.LossError:
                    return None

            return self._first(value) or self._with_rows_twice(partial(value, self._real))

    def of_form(self, form: UseLoss, *, logits: bool) -> Witness | None:
        """The first probe on which the stock form of a loss with one output differs."""
        return self._first(lambda probe: form.value(self._scores(probe, 0, logits=logits), probe.targets[0]))

    def _first(self, value: Callable[[LossProbe], float | None]) -> Witness | None:
        base, recorded = value(self._real), self._recorded
        if base is None:
            return None
        for probe in recorded.loss_probes:
            keras, torch = recorded.loss + probe.change, value(probe)
            if torch is None and not self._has_ignored_class(probe):
                continue  # a port may assert the range of its values
            if torch is not None and (math.isinf(torch) or self._agrees(probe, torch, base, value)):
                continue  # an overflow stops training, and needs no check to be seen
            shown = None if torch is None else torch - base + self._loss.value
            is_saturated = probe.least_probability < _SATURATED
            return Witness(
                probe.name, keras, shown, is_saturated, probe.output, self._factor(probe.output, base, value)
            )
        return None

    def _with_rows_twice(self, value: Callable[[int], float | None]) -> Witness | None:
        """A stock loss that averages is the same on the batch twice over. One that divides by a number is not."""
        settings, plan = self._recorded.settings["loss"], self._loss.replay.plan
        is_mean = equivalent(settings, logits=False) and settings.get("reduction", "mean") in _MEANS
        if not is_mean or self._read() != {self._raw(output) for output in self._values.values()}:
            return None
        shapes = (plan.anchors[output].arrangement.torch_shape for output in self._values.values())
        if len({shape[:1] for shape in (*shapes, *(target.shape for target in self._targets))}) > 1:
            return None
        limit = 2 * LIMIT * self._loss.floor  # both values are rounded
        if (once := value(1)) is None or (twice := value(2)) is None or abs(twice - once) <= limit:
            return None
        return Witness(ROWS_TWICE, self._recorded.loss, self._loss.value + twice - once, False, 0, None)

    def _factor(self, output: int, base: float, value: Callable[[LossProbe], float | None]) -> float | None:
        probes = [each for each in self._recorded.loss_probes if each.output == output and each.change]
        factors = [((value(probe) or 0.0) - base) / probe.change for probe in probes]
        return float(np.median(factors)) if len(factors) > 1 and np.ptp(factors) <= 1e-2 * abs(factors[0]) else None

    def _agrees(self, probe: LossProbe, torch: float, base: float, value: Callable[[LossProbe], float | None]) -> bool:
        keras, gap = abs(self._recorded.loss + probe.change), abs(torch - base - probe.change)
        size = keras + abs(self._recorded.loss) + abs(self._recorded.penalty) + abs(base)
        classes = max(output.shape[-1] for output in self._run.output_arrays)
        floor = loss_floor(size, classes, 0.0, torch, self._loss.replay.plan.epsilon) + self._loss.floor
        floor += guard_floor(keras, probe.least_probability)
        if gap <= LIMIT * floor or math.isnan(gap):
            return not math.isnan(gap)
        # Terms of both signs may cancel, and leave a loss that is small beside its rounding.
        moved = (value(_jittered(probe, seed)) for seed in range(3))
        return gap <= LIMIT * (floor + max((abs(each - torch) for each in moved if each is not None), default=0.0))

    def _has_ignored_class(self, probe: LossProbe) -> bool:
        ignored = self._recorded.settings["loss"].get("ignore_class")
        return ignored is not None and bool((probe.targets[0] == ignored).any())

    def _reads_the_outputs(self) -> bool:
        """Whether the traced loss begins at the outputs, and not at the scores behind them, say."""
        anchors, read = self._loss.replay.plan.anchors, self._read()
        return all(value in anchors and self._raw(value) in read for value in self._values.values())

    def _read(self) -> set[int]:
        """The Keras tensors that the traced loss begins at."""
        anchors = self._loss.replay.plan.anchors
        return {anchors[start].tensor for start in self._loss.segment.starts if start in anchors}

    def _raw(self, value: int) -> int:
        """The Keras tensor that PyTorch returns for an output: that output, or the logits behind it."""
        tensor = self._loss.replay.plan.anchors[value].tensor
        head = self._run.final_activation(tensor)
        return head.inputs[0] if head and self._gives_logits(value) else tensor

    def _gives_logits(self, value: int) -> bool:
        return self._loss.replay.graph.outputs.index(value) in self._connection.feed.heads

    def _scores(self, probe: LossProbe, position: int, *, logits: bool) -> Array:
        """An output in Keras's layout, or the logits behind it."""
        real = self._run.output_arrays[position]
        head = self._run.final_activation(self._run.outputs[position]) if logits else None
        made_up = probe.logits[position] if head else probe.outputs[position]
        return (self._run.scores(position) if head else real) if made_up is None else made_up

    def _output(self, probe: LossProbe, position: int) -> Array:
        value = self._values[position]
        arrangement = self._loss.replay.plan.anchors[value].arrangement
        scores = self._scores(probe, position, logits=self._gives_logits(value))
        return arrangement.to_torch(scores.reshape(arrangement.keras_shape))

    def _target(self, probe: LossProbe, position: int) -> Array:
        """A made-up target, in the layout and the type that the real one was given to PyTorch in."""
        target, keras, torch = probe.targets[position], self._recorded.targets[position], self._targets[position]
        if keras.shape != torch.shape or not np.array_equal(keras, torch, equal_nan=True):
            target = self._loss.replay.plan.anchors[self._values[position]].arrangement.to_torch(target)
        return target.astype(torch.dtype)


def _jittered(probe: LossProbe, seed: int) -> LossProbe:
    def moved(array: Array | None) -> Array | None:
        return (
            None
            if array is None
            else array * (1 - 2 * EPSILON + seeded.uniform(array.shape, seed, "loss", 2 * EPSILON))
        )

    return replace(probe, outputs=list(map(moved, probe.outputs)), logits=list(map(moved, probe.logits)))
