"""Step PyTorch's optimizer on the made-up weights and gradients that Keras's was given."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.errors import CannotCheck
from parity.matching.links import add_into
from parity.measure.changes import Change, Judge, UpdateDifference
from parity.measure.floor import EPSILON, WIDE_EPSILON, epsilon_of
from parity.measure.loss import Loss
from parity.recording import stages
from parity.recording.data import Array, OptimizerProbe, Stage
from parity.recording.seeded import rms, sample
from parity.torch_side.model import TorchModel
from parity.torch_side.optimizer_fixes import CLIPPING
from parity.torch_side.optimizing import Factory, Stepper, stepping

_LONG_RUN = 48  # updates; a recording has the rate of each of these
_LONG_RUN_VALUES = 500_000_000  # parameters times updates
_SHORTEST_RUN = 8


@dataclass(frozen=True)
class _Result:
    """What one stage did, by weight."""

    stage: Stage
    changes: dict[int, Change]
    slacks: dict[int, float]
    has_own_constraints: bool  # the port may constrain by its own code, and not with those of `parity.optim`


class Probing:
    """`weights` are those that both sides train."""

    def __init__(self, model: TorchModel, loss: Loss, judge: Judge, weights: Sequence[int]) -> None:
        self._model, self._loss, self._judge, self._recorded = model, loss, judge, loss.recorded
        self._map, self._outline = loss.replay.plan.pairing.map, loss.replay.plan.outline
        self._probe = loss.recorded.optimizer_probe or OptimizerProbe("", [], [], [])
        self.weights = [index for index in weights if index in self._probe.weights]
        trained = {name for name, tensor in model.tensors.items() if tensor.trainable}
        links = (link for index in self._probe.weights for link in self._map.by_weight.get(index, ()))
        self._links = [
            link for link in links if link.slot.tensor in trained and link.sign > 0 and link.only != "to torch"
        ]
        self.tensors = {link.slot.tensor for link in self._links}

    def against_keras(self, factory: Factory) -> list[UpdateDifference] | None:
        """The first difference of each weight, or None if there is no probe, or the user's code refuses it."""
        for wide in (True, False) if self._probe.stages else ():
            try:
                results = list(self._run(factory, self._probe.stages, wide=wide))
            except CannotCheck:
                continue
            epsilon = epsilon_of(self._model.precision, self._probe.precision)
            is_wide = wide and self._probe.precision == "float64"
            return self._differences(list(map(_as_recorded, results)), results, WIDE_EPSILON if is_wide else epsilon)
        return None

    def against_stand_in(self, factory: Factory, stand_in: Factory, port: Stepper) -> list[UpdateDifference]:
        """Follow up what the port may do later, against an optimizer that takes Keras's steps on the whole probe."""
        runs = list(self._leads(port))
        if not runs or self._probe.precision != "float64" or self.against_keras(stand_in) != []:
            return []
        for start, planned in runs:
            try:
                results = [list(self._run(each, planned, wide=True, start=start)) for each in (stand_in, factory)]
            except CannotCheck:
                continue
            if found := self._differences(results[0], results[1], WIDE_EPSILON):
                return found
        return []

    def _leads(self, port: Stepper) -> Iterator[tuple[int, list[Stage]]]:
        """The runs that the port's settings call for, each with the step that it starts at."""
        steps = self._probe.stages[1].steps
        if port.has_own_code or any(group.get(key) for group in port.groups for key in ("amsgrad", *CLIPPING)):
            affordable = _LONG_RUN_VALUES // sum(math.prod(self._model.tensors[name].shape) for name in self.tensors)
            ends = (each.end // steps - _SHORTEST_RUN for each in self._recorded.schedules if each.end)
            long = max(min(_LONG_RUN, affordable, *ends), _SHORTEST_RUN)
            starts_at_zero = self._probe.stages[0].steps > steps
            yield 0, stages.planned(steps, starts_at_zero=starts_at_zero, clips=True, long=long)[:-1]
        every = max(group.get("ema_overwrite_frequency") or 0 for group in port.groups) if steps == 1 else 0
        if 0 < every * sum(math.prod(self._model.tensors[name].shape) for name in self.tensors) <= _LONG_RUN_VALUES:
            yield 0, [Stage(stages.LONG, 1.0, 1.0, every)]
        if port.is_stock and port.schedulers and steps == 1 and any(group.get("momentum") for group in port.groups):
            for schedule in (each for each in self._recorded.schedules if len(each.steps) > 1):
                steepest = int(np.abs(np.diff(schedule.rates) / np.diff(schedule.steps)).argmax())
                yield max(schedule.steps[steepest] - 2, 0), [Stage(stages.RATE_CHANGE, 1.0, 1.0, 6)]

    def _differences(self, expected: list[_Result], results: list[_Result], epsilon: float) -> list[UpdateDifference]:
        constrained = {entry["weight"] for entry in self._recorded.settings["constraints"]}
        found: dict[int, UpdateDifference] = {}
        for step, (keras, torch) in enumerate(zip(expected, results, strict=False), len(self._recorded.updates)):
            for index in (index for index in torch.changes if index not in found):
                change, unit = keras.changes[index], epsilon
                if index in constrained:  # Keras adds 1e-7 to a norm, which a port's own code need not
                    is_exact = epsilon == WIDE_EPSILON and not torch.has_own_constraints
                    size = rms(change.values) if is_exact else max(change.size, 1.0)
                    change, unit = replace(change, size=size, most=torch.changes[index].left), max(epsilon, EPSILON)
                change = replace(change, size=change.size * max(torch.stage.steps, 1))
                slack, name = torch.slacks[index], torch.stage.name
                if difference := self._judge.difference(step, name, index, change, torch.changes[index], unit, slack):
                    found[index] = difference
        return list(found.values())

    def _run(self, factory: Factory, planned: list[Stage], *, wide: bool, start: int = 0) -> Iterator[_Result]:
        with stepping(self._model, partial(self._weight, planned[0]), factory, wide=wide) as stepper:
            stepper.skip(start)
            step, after = start, self._samples(stepper)
            for stage in planned:
                if stage.weights is not None and stage is not planned[0]:
                    for name in self.tensors:
                        stepper.assign(name, self._weight(stage, name))
                    after = self._samples(stepper)
                rates = {}
                for turn in range(stage.steps):
                    rates[step], step = stepper.rates(), step + 1
                    stepper.step(self._gradients(stage, turn, stepper))
                if not stage.steps:
                    if not stepper.can_finish and self._has_overwritten():
                        return
                    stepper.finish()
                before, after = after, self._samples(stepper)
                changes = {index: Change.of(before[index], after[index]) for index in self.weights}
                slacks = {index: self._judge.slack(index, stepper, rates) for index in changes}
                if math.inf in slacks.values():
                    return
                yield _Result(stage, changes, slacks, stepper.has_own_constraints)

    def _has_overwritten(self) -> bool:
        """Whether Keras's averages have shown before the end, which a port may leave to its training loop."""
        keras = self._recorded.settings["optimizer"]
        updates = sum(stage.steps for stage in self._probe.stages) // keras.get("gradient_accumulation_steps", 1)
        return 0 < keras.get("ema_overwrite_frequency", 0) <= updates

    def _weight(self, stage: Stage, name: str) -> Array:
        def keras(index: int) -> Array:
            return stages.weight(stage, self._outline.weights[index].shape, self._outline.seed, index)

        real = self._loss.replay.weights
        return self._map.torch_tensor(name, keras, real) if name in self.tensors else real(name)

    def _value(self, stepper: Stepper, name: str) -> Array:
        value = stepper.value(name)
        return self._loss.replay.weights(name) if value is None else value

    def _samples(self, stepper: Stepper) -> dict[int, Array]:
        def tensor(name: str) -> Array:
            return self._value(stepper, name).astype(np.float64, copy=False)

        return {n: sample(self._map.keras_weight(n, self._outline.weights[n].shape, tensor)) for n in self.weights}

    def _gradients(self, stage: Stage, turn: int, stepper: Stepper) -> dict[str, Array]:
        """The made-up gradients, plus those of a penalty in PyTorch's loss."""
        gradients = {name: np.zeros(self._model.tensors[name].shape) for name in self.tensors}
        for link in (link for link in self._links if link.weight not in self._probe.still):
            values = stages.gradient(
                stage, turn, self._outline.weights[link.weight].shape, self._outline.seed, link.weight
            )
            add_into(gradients[link.slot.tensor], link.slot.pick, link.to_torch(values))
        replay, segment = self._loss.replay, self._loss.segment
        names = {value: name for name, value in replay.graph.tensors.items() if name in gradients}
        if self._loss.sets_penalty_apart and not names.keys().isdisjoint(segment.starts):

            def given(value: int) -> Array:
                return self._value(stepper, names[value]) if value in names else replay.given(value)

            for value, pull in segment.backward(given, [np.ones(())], names, precise=True).items():
                gradients[names[value]] += pull
        return gradients


def _as_recorded(result: _Result) -> _Result:
    """Keras's side of a stage. A recording has no sizes of weights, which are PyTorch's where the two agree."""
    recorded = {index: np.asarray(result.stage.changes[index], np.float64) for index in result.changes}
    sizes = {index: change.size if np.isfinite(change.size) else 0.0 for index, change in result.changes.items()}
    return replace(result, changes={n: Change(values, max(sizes[n], rms(values))) for n, values in recorded.items()})
