"""Compare what the two optimizers do, over a few real steps.

PyTorch trains freely, but at the sampled positions its gradients are replaced by Keras's, and the
updates are compared there. Adam turns the rounding noise of a zero gradient into a full step, so
only equal gradients let an optimizer be judged.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.matching.links import KerasWeights, add_into
from parity.measure.floor import Distance, update_floor
from parity.measure.loss import Loss
from parity.recording.data import Array, Update
from parity.recording.seeded import rms, sample, sample_positions
from parity.torch_side.evaluate import Segment
from parity.torch_side.model import TorchModel
from parity.torch_side.optimizing import Factory, Stepper, stepping


@dataclass(frozen=True)
class UpdateDifference:
    step: int
    weight: int
    distance: Distance
    ratio: float  # the size of PyTorch's update over Keras's


@dataclass
class Trial:
    """One run of a PyTorch optimizer."""

    optimizer: Stepper
    losses: list[float] = field(default_factory=list)
    settings: list[dict[str, dict[str, Any]]] = field(default_factory=list)  # before the first step, and after each
    differences: list[UpdateDifference] = field(default_factory=list)  # the first for each weight, earliest first

    @property
    def earliest(self) -> list[UpdateDifference]:
        """The differences at the first step that has any."""
        return [difference for difference in self.differences if difference.step == self.differences[0].step]


class Updates:
    def __init__(self, model: TorchModel, loss: Loss, keras: KerasWeights) -> None:
        self.model, self.loss, self.recorded, self._keras = model, loss, loss.recorded, keras
        self._replay, self.map, self.outline = loss.replay, loss.replay.plan.pairing.map, loss.replay.plan.outline
        self._trained = {name for name, tensor in model.tensors.items() if tensor.trainable}
        both = {link.weight for link in self.map.links() if not link.only and link.slot.tensor in self._trained}
        self._weights = [index for index in sorted(both) if self.recorded.updates[0].gradients[index] is not None]

    def run(self, factory: Factory) -> Trial:
        """Train with an optimizer from this factory, from the weights that Keras started with."""
        # For each weight, its samples in Keras and in PyTorch, which start out equal.
        before = {index: (sample(self._keras(index)),) * 2 for index in self._weights}
        differences: dict[int, UpdateDifference] = {}
        with stepping(self.model, self._replay.weights, factory) as stepper:
            trial = Trial(stepper, settings=[stepper.settings()])
            for step, update in enumerate(self.recorded.updates):
                loss, gradients = self._gradients(stepper, update)
                stepper.step(gradients)
                trial.losses.append(loss)
                trial.settings.append(stepper.settings())
                for index in self._weights:
                    after = np.asarray(update.weights[index]), self._sampled(index, stepper)
                    if index not in differences and (found := self._difference(step, index, before[index], after)):
                        differences[index] = found
                    before[index] = after
        trial.differences = list(differences.values())
        return trial

    def _tensor(self, name: str, stepper: Stepper) -> Array:
        value = stepper.value(name)
        return self._replay.weights(name) if value is None else value

    def _sampled(self, index: int, stepper: Stepper) -> Array:
        shape = self.outline.weights[index].shape
        return sample(self.map.keras_weight(index, shape, lambda name: self._tensor(name, stepper)))

    def _gradients(self, stepper: Stepper, update: Update) -> tuple[float, dict[str, Array]]:
        """PyTorch's loss and gradients at its present weights, with Keras's gradients at the sampled positions."""
        graph, tensors = self._replay.graph, self.model.tensors
        names = {value: name for name, value in graph.tensors.items() if name in self._trained}

        def given(value: int) -> Array:
            return self._tensor(names[value], stepper) if value in names else self._replay.given(value)

        whole, one = Segment.of(graph, self.loss.segment.targets), [np.ones(())]
        total = {names[value]: found for value, found in whole.backward(given, one, names).items()}
        penalty = {names[value]: found for value, found in self.loss.segment.backward(given, one, names).items()}
        plain = {
            name: np.array(total.get(name, np.zeros(tensors[name].shape, np.float32)) - penalty.get(name, 0))
            for name in names.values()
        }
        for index in self._weights:
            self._put_samples(plain, index, update.gradients[index])
        boosted = {name: gradient * np.float32(update.boost) + penalty.get(name, 0) for name, gradient in plain.items()}
        return float(whole.forward(given)[0].sum()), boosted

    def _put_samples(self, gradients: dict[str, Array], index: int, samples: Array | None) -> None:
        """Write Keras's samples of one weight's gradient into PyTorch's gradients."""
        links = [link for link in self.map.by_weight[index] if link.slot.tensor in gradients and link.sign > 0]
        gradient = np.zeros(self.outline.weights[index].shape, np.float32)
        for link in (link for link in links if not link.only):
            add_into(gradient, link.pick, link.slot.pick(gradients[link.slot.tensor]))
        gradient.flat[sample_positions(gradient.size)] = samples
        for link in links:
            add_into(gradients[link.slot.tensor], link.slot.pick, -link.slot.pick(gradients[link.slot.tensor]))
            add_into(gradients[link.slot.tensor], link.slot.pick, link.to_torch(gradient))

    def _difference(
        self, step: int, index: int, before: tuple[Array, ...], after: tuple[Array, ...]
    ) -> UpdateDifference | None:
        """`before` and `after` are the weight's samples in Keras and in PyTorch."""
        keras, torch = (new.astype(np.float64) - old for new, old in zip(after, before, strict=True))
        if not np.isfinite(keras).all():  # Keras has diverged, and shows nothing more
            return None
        slowest = max(self.recorded.settings["optimizer"].get(key, 0.0) for key in ("beta_1", "beta_2", "rho"))
        floor = update_floor(rms(keras), max(rms(after[0]), rms(before[0])), slowest, self._replay.plan.epsilon)
        errors, shape = np.nan_to_num(np.abs(keras - torch), nan=np.inf), self.outline.weights[index].shape
        worst = int(errors.argmax())
        where = tuple(map(int, np.unravel_index(sample_positions(math.prod(shape))[worst], shape)))
        distance = Distance(float(errors[worst]), rms(errors) / floor, True, where, keras[worst], torch[worst])
        return None if distance.agrees else UpdateDifference(step, index, distance, rms(torch) / (rms(keras) or 1e-30))
