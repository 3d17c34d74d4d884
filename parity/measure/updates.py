"""Compare what the two optimizers do: over a few real steps, and then in the stages of a probe.

In the real steps PyTorch trains freely, but at the sampled positions its gradients are replaced by Keras's, and the
updates are compared there. Adam turns the rounding noise of a zero gradient into a full step, so
only equal gradients let an optimizer be judged.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.matching.links import KerasWeights, add_into
from parity.measure.changes import Change, Judge, UpdateDifference
from parity.measure.loss import Loss
from parity.measure.optimizer_probe import Probing
from parity.recording.data import Array, Update
from parity.recording.seeded import sample, sample_positions
from parity.torch_side.evaluate import Segment
from parity.torch_side.model import TorchModel
from parity.torch_side.optimizing import Factory, Stepper, stepping


@dataclass
class Trial:
    """One run of a PyTorch optimizer."""

    optimizer: Stepper
    losses: list[float] = field(default_factory=list)
    settings: list[dict[str, dict[str, Any]]] = field(default_factory=list)  # before the first step, and after each
    differences: list[UpdateDifference] = field(default_factory=list)  # the first for each weight, earliest first
    is_probed: bool = False
    stages: dict[int, str | None] = field(default_factory=dict)  # by weight, the first of the probe that differs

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
        self._judge = Judge(self.recorded, self.outline, self.map)
        self.probing = Probing(model, loss, self._judge, self._weights)

    def run(self, factory: Factory) -> Trial:
        """Try an optimizer from this factory."""
        trial = self._train(factory)
        if (probed := self.probing.against_keras(factory)) is not None:
            trial.is_probed, known = True, {difference.weight for difference in trial.differences}
            trial.stages = {difference.weight: difference.stage for difference in probed}
            trial.differences += [difference for difference in probed if difference.weight not in known]
        return trial

    def _train(self, factory: Factory) -> Trial:
        """The real steps, from the weights that Keras started with."""
        keras = {index: sample(self._keras(index)) for index in self._weights}
        differences: dict[int, UpdateDifference] = {}
        with stepping(self.model, self._replay.weights, factory) as stepper:
            trial = Trial(stepper, settings=[stepper.settings()])
            # This is not Keras's start where a tensor holds the sum of two weights.
            torch = {index: self._sampled(index, stepper) for index in self._weights}
            for step, update in enumerate(self.recorded.updates):
                (loss, gradients), rates = self._gradients(stepper, update), {step: stepper.rates()}
                stepper.step(gradients)
                trial.losses.append(loss)
                trial.settings.append(stepper.settings())
                keras_after = {index: np.asarray(update.weights[index]) for index in self._weights}
                torch_after = {index: self._sampled(index, stepper) for index in self._weights}
                for index in (index for index in self._weights if index not in differences):
                    changes = Change.of(keras[index], keras_after[index]), Change.of(torch[index], torch_after[index])
                    slack = self._judge.slack(index, stepper, rates)
                    if found := self._judge.difference(step, None, index, *changes, self._replay.plan.epsilon, slack):
                        differences[index] = found
                keras, torch = keras_after, torch_after
        trial.differences = list(differences.values())
        return trial

    def _tensor(self, name: str, stepper: Stepper) -> Array:
        value = stepper.value(name)
        return self._replay.weights(name) if value is None else value

    def _sampled(self, index: int, stepper: Stepper) -> Array:
        shape = self.outline.weights[index].shape
        return sample(self.map.keras_weight(index, shape, lambda name: self._tensor(name, stepper)))

    def _gradients(self, stepper: Stepper, update: Update) -> tuple[float, dict[str, Array]]:
        """PyTorch's loss and gradients at its present weights, with Keras's gradients at the sampled positions.

        Where the call itself writes to a weight, that is done here too.
        """
        graph, tensors = self._replay.graph, self.model.tensors
        names = {value: name for name, value in graph.tensors.items() if name in self._trained}

        def given(value: int) -> Array:
            return self._tensor(names[value], stepper) if value in names else self._replay.given(value)

        whole, one = Segment.of(graph, self.loss.segment.targets), [np.ones(())]
        total = {names[value]: found for value, found in whole.backward(given, one, names).items()}
        pulls = self.loss.segment.backward(given, one, names) if self.loss.sets_penalty_apart else {}
        penalty = {names[value]: found for value, found in pulls.items()}
        plain = {
            name: np.array(total.get(name, np.zeros(tensors[name].shape, np.float32)) - penalty.get(name, 0))
            for name in names.values()
        }
        for index in self._weights:
            self._put_samples(plain, index, update.gradients[index])
        boosted = {name: gradient * np.float32(update.boost) + penalty.get(name, 0) for name, gradient in plain.items()}
        loss, *written = Segment.of(graph, [*whole.targets, *graph.written.values()]).forward(given)
        for name, values in zip(graph.written, written, strict=True):
            stepper.assign(name, values)
        return float(loss.sum()), boosted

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
