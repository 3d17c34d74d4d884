"""Compare what the two optimizers do, over a few real steps.

PyTorch trains freely, but at the sampled positions its gradients are replaced by Keras's, and the
updates are compared there. Adam turns the rounding noise of a zero gradient into a full step, so
only equal gradients let an optimizer be judged.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.checks.connect import Connection, Keras
from parity.checks.floor import EPSILON, LIMIT, Distance
from parity.checks.loss import Loss
from parity.pairing.links import WeightMap, add_into
from parity.recording.data import Array, Update
from parity.recording.seeded import rms, sample, sample_positions
from parity.torch_side.evaluate import Segment
from parity.torch_side.optimizing import Factory, Stepper, stepping

_OF_THE_UPDATE = 1e-5  # Keras rounds its optimizers' constants to float32


@dataclass(frozen=True)
class UpdateGap:
    step: int
    weight: int
    distance: Distance
    ratio: float  # PyTorch's size over Keras's


@dataclass
class Trial:
    optimizer: Stepper
    losses: list[float] = field(default_factory=list)
    settings: list[dict[str, dict[str, Any]]] = field(default_factory=list)  # before the first step, and after each
    first_gaps: dict[int, UpdateGap] = field(default_factory=dict)  # by weight, in the order that they showed

    @property
    def gaps(self) -> list[UpdateGap]:
        """Those of the first step that differs."""
        first = min((gap.step for gap in self.first_gaps.values()), default=0)
        return [gap for gap in self.first_gaps.values() if gap.step == first]


class Updates:
    def __init__(self, connection: Connection, loss: Loss, keras: Keras) -> None:
        self.connection, self.loss, self.recorded = connection, loss, loss.recorded
        self.map: WeightMap = loss.replay.plan.pairing.map
        self._keras, self._replay, self._shapes = keras, loss.replay, [w.shape for w in connection.outline.weights]
        tensors = connection.model.tensors
        self.weights = [
            index
            for index, gradient in enumerate(self.recorded.updates[0].gradients)
            if gradient is not None
            and any(
                not k.only and k.slot.tensor in tensors and tensors[k.slot.tensor].trainable
                for k in self.map.by_weight.get(index, ())
            )
        ]

    def run(self, factory: Factory, adjust: Callable[[dict[str, Array], Stepper], None] | None = None) -> Trial:
        """`adjust` changes the gradients before each step, to try a cause."""
        before = {index: (sample(self._keras(index)),) * 2 for index in self.weights}
        with stepping(self.connection.model, self._replay.weights, factory) as stepper:
            trial = Trial(stepper, settings=[stepper.settings()])
            for number, update in enumerate(self.recorded.updates):
                value, gradients = self._gradients(stepper, update)
                if adjust:
                    adjust(gradients, stepper)
                stepper.step(gradients)
                trial.losses.append(value)
                trial.settings.append(stepper.settings())
                after = {index: (update.weights[index], self._sampled(index, stepper)) for index in self.weights}
                gaps = (self._gap(number, index, before[index], after[index]) for index in self.weights)  # type: ignore[arg-type]
                for gap in gaps:
                    if gap and not gap.distance.agrees:
                        trial.first_gaps.setdefault(gap.weight, gap)
                before = after  # type: ignore[assignment]
        return trial

    def _tensor(self, name: str, stepper: Stepper) -> Array:
        value = stepper.value(name)
        return self._replay.weights(name) if value is None else value

    def _sampled(self, index: int, stepper: Stepper) -> Array:
        return sample(self.map.keras_weight(index, self._shapes[index], lambda name: self._tensor(name, stepper)))

    def _gradients(self, stepper: Stepper, update: Update) -> tuple[float, dict[str, Array]]:
        graph, tensors = self._replay.graph, self.connection.model.tensors
        names = {value: name for name, value in graph.tensors.items() if name in tensors and tensors[name].trainable}

        def given(value: int) -> Array:
            return self._tensor(names[value], stepper) if value in names else self._replay.given(value)

        whole, one = Segment.of(graph, self.loss.segment.targets), [np.ones(())]
        total = {names[v]: g for v, g in whole.backward(given, one, names).items()}
        penalty = {names[v]: g for v, g in self.loss.segment.backward(given, one, names).items()}
        plain = {
            name: np.array(total.get(name, np.zeros(tensors[name].shape, np.float32)) - penalty.get(name, 0))
            for name in names.values()
        }
        for index in self.weights:
            links = [link for link in self.map.by_weight[index] if link.slot.tensor in plain and link.sign > 0]
            ours = np.zeros(self._shapes[index], np.float32)
            for link in (link for link in links if not link.only):
                add_into(ours, link.pick, link.slot.pick(plain[link.slot.tensor]))
            ours.flat[sample_positions(ours.size)] = update.gradients[index]
            for link in links:
                add_into(plain[link.slot.tensor], link.slot.pick, -link.slot.pick(plain[link.slot.tensor]))
                add_into(plain[link.slot.tensor], link.slot.pick, link.to_torch(ours))
        gradients = {
            name: gradient * np.float32(update.boost) + penalty.get(name, 0) for name, gradient in plain.items()
        }
        return float(whole.forward(given)[0].sum()), gradients

    def _gap(self, step: int, index: int, before: tuple[Array, Array], after: tuple[Array, Array]) -> UpdateGap | None:
        ours, theirs = (new.astype(np.float64) - old for new, old in zip(after, before, strict=True))
        if not np.isfinite(ours).all():  # Keras has diverged, and shows nothing more
            return None
        settings, epsilon = self.recorded.settings["optimizer"], self._replay.plan.epsilon
        slowest = max(settings.get(key, 0.0) for key in ("beta_1", "beta_2", "rho"))
        relative = max(_OF_THE_UPDATE, epsilon, EPSILON / 8 / max(1 - slowest, EPSILON))
        floor = relative * rms(ours) + epsilon / 2 * max(rms(after[0]), rms(before[0])) + 1e-30
        errors = np.nan_to_num(np.abs(ours - theirs), nan=np.inf)
        worst = int(errors.argmax())
        multiple = min(rms(errors) / floor, 1e30) if np.isfinite(errors).all() else LIMIT * 1e30
        where = tuple(
            map(int, np.unravel_index(sample_positions(int(np.prod(self._shapes[index])))[worst], self._shapes[index]))
        )
        distance = Distance(float(errors[worst]), multiple, True, where, float(ours[worst]), float(theirs[worst]))
        return UpdateGap(step, index, distance, rms(theirs) / (rms(ours) or 1e-30))
