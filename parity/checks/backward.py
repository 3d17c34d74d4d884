"""Compare the gradients of one pass: step by step, and those of a real `backward()`.

A whole backward pass can differ from Keras's through rounding alone, since a ReLU near zero may flip. So a
real gradient that is not Keras's is compared with the trace's, which rounds alike. What sets those two apart
is something that the trace lacks, such as a hook.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from parity.checks.referee import Referee
from parity.measure import gradients
from parity.measure.floor import EPSILON, LIFTED_EPSILON, is_gradient_noise, is_same_table, is_zero_gradient
from parity.measure.gradients import GradientDifference, Reference, Seeds
from parity.measure.replay import Replay
from parity.recording.data import Array
from parity.recording.seeded import rms
from parity.rules import gradients as rules
from parity.rules import notes, real_run
from parity.rules.draft import Draft
from parity.torch_side.evaluate import CannotRun
from parity.torch_side.untraced import Backward, BackwardError


def step_by_step(replay: Replay, seeds: Seeds, faulty: set[int]) -> list[Draft]:
    """`faulty` are the steps with findings. No gradient that passes through one of them can agree."""
    plan = replay.plan
    spoiled = rules.spoiled_by(plan, faulty)
    if faulty and all(index in spoiled for index, step in enumerate(plan.steps) if step.weights):
        return []

    def compare(trial: Replay) -> list[GradientDifference]:
        return [each for each in gradients.compare(trial, seeds) if not rules.passes_through(plan, each, spoiled)]

    return list(rules.explain(replay, compare(replay), compare))


@dataclass(frozen=True)
class RealBackward:
    """`seeds` flow into the outputs, by position. In training there are none, as the referee has the loss."""

    referee: Referee
    replay: Replay
    seeds: Mapping[int, Array]

    def equals_keras(self) -> bool:
        """Whether every real gradient is Keras's, as when a hook does what a custom gradient does in Keras."""
        try:
            real = self.referee.backward(self.seeds, of_inputs=True)
        except BackwardError:
            return False
        return not self._keras().differences(gradients.sketched(self.replay.plan, real.gradients))

    def compare(self) -> tuple[list[Draft], list[Draft]]:
        """Return the findings, of which each may follow from the one before, and the notes."""
        referee, plan, model = self.referee, self.replay.plan, self.referee.connection.model
        try:
            real = referee.backward(self.seeds)
        except BackwardError as error:
            return [real_run.backward_error(plan, error)], []
        sketches = gradients.sketched(plan, real.gradients)
        real.gradients.clear()  # they are as large as the model
        links = (link for link in plan.pairing.map.links() if link.slot.tensor in model.tensors)
        trained = {link.weight for link in links if model.tensors[link.slot.tensor].trainable}
        differing = trained.intersection(difference.key for difference in self._keras().differences(sketches))
        if not differing and referee.loss is None:
            return [], []
        if not (distance := referee.distance_to_trace(real.outputs)).agrees:
            if referee.traced.graph.hides_draws:
                return [], [notes.not_compared("a real backward() in training, as a fused layer draws its own dropout")]
            return [real_run.outputs(plan, model, distance, None)], []
        found = self._against_trace(sketches, differing) if differing else []
        return [*self._buffers(real), *real_run.gradients(plan, model, referee.traced.graph, found)], []

    def _keras(self) -> Reference:
        plan = self.replay.plan
        return Reference(plan, gradients.recorded(self.replay), self.seeds.values(), plan.epsilon)

    def _against_trace(self, real: gradients.Sketches, keys: set[int]) -> list[GradientDifference]:
        plan = self.replay.plan
        traced = gradients.sketched(plan, self.referee.traced_gradients(self.seeds))
        absent = {key: 0 * real[key] for key in keys if key in real and key not in traced}
        epsilon = LIFTED_EPSILON if self.referee.is_in_half_precision else EPSILON
        reference = Reference(plan, traced | absent, self.seeds.values(), epsilon)
        if keys.isdisjoint(difference.key for difference in reference.differences(real)):
            return []
        exact = self._exact_gradients()
        largest = max(map(rms, exact.values()), default=0.0)
        noises = {key: traced[key] - exact[key] for key in exact.keys() & traced.keys() & real.keys()}
        noisy = {key: real[key] + noise for key, noise in noises.items() if is_gradient_noise(rms(noise), largest)}
        # The gradient of a bias just before a norm is nothing but rounding error.
        keys = keys - {
            key
            for key, values in exact.items()
            if is_zero_gradient(rms(values), largest) and is_gradient_noise(rms(real.get(key, values)), largest)
        }
        return [difference for difference in reference.differences(real, noisy) if difference.key in keys]

    def _exact_gradients(self) -> gradients.Sketches:
        try:
            return gradients.sketched(self.replay.plan, self.referee.traced_gradients(self.seeds, precise=True))
        except CannotRun:
            return {}

    def _buffers(self, real: Backward) -> list[Draft]:
        """Code that a backward pass runs again may move the running statistics twice."""
        plan, traced = self.replay.plan, self.referee.traced.buffers
        moved = (name for name in traced if not is_same_table(traced[name], real.buffers[name], plan.epsilon))
        return [real_run.buffer(plan, name) for name in moved][:1]
