"""Compare the gradient of every weight and input.

Gradients are compared as sketches, in Keras's layout. A dict of them has weight i under the key i, and
input i under ~i.

The step-by-step backward pass goes through the segments from last to first. Each is differentiated at Keras's
recorded values, so a ReLU cannot flip on rounding, and only one segment is in memory at a time.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.matching.links import add_into
from parity.measure.floor import LIMIT, Distance, gradient_floor, is_zero_gradient
from parity.measure.plan import Plan
from parity.measure.replay import Replay
from parity.recording.data import Array, Sketch
from parity.recording.seeded import rms, sample_positions, sketch
from parity.torch_side import preparing
from parity.torch_side.evaluate import CannotRun, Segment

Sketches = dict[int, Array]
Seeds = Callable[[bool], Mapping[int, Array]]  # what flows back into some PyTorch values, in float64 if asked


@dataclass(frozen=True)
class GradientDifference:
    key: int
    distance: Distance
    is_missing: bool  # no gradient reaches it in PyTorch
    ratio: float  # PyTorch's size over Keras's

    @property
    def weight(self) -> int | None:
        return self.key if self.key >= 0 else None


def compare(replay: Replay, seeds: Seeds) -> list[GradientDifference]:
    """The gradients that differ, step by step."""
    rounded_seeds = seeds(False)
    keras = Reference(replay.plan, recorded(replay), rounded_seeds.values(), replay.plan.epsilon)
    rounded = _step_by_step(replay, rounded_seeds, precise=False)
    if not (suspects := {difference.key for difference in keras.differences(rounded)}):
        return []  # a run in float64 could only raise the floor
    try:
        exact = _step_by_step(replay, seeds(True), precise=True)
    except CannotRun:
        exact = rounded
    return [difference for difference in keras.differences(exact, rounded) if difference.key in suspects]


def recorded(replay: Replay) -> Sketches:
    """Keras's gradients: those of the inputs, and of the weights that PyTorch has too."""
    run, links = replay.run, replay.plan.pairing.map.by_weight
    is_followed = all(op.kind != preparing.OPERATION for op in replay.graph.ops)  # no gradient passes through NumPy
    paired = {index for index in links if any(not link.only for link in links[index])}
    weights = {index: _flat(found) for index, found in enumerate(run.weight_gradients) if found and index in paired}
    return weights | {~index: _flat(found) for index, found in enumerate(run.input_gradients) if found and is_followed}


def sketched(plan: Plan, gradients: Mapping[Any, Array]) -> Sketches:
    """PyTorch's gradients, given by the name of a tensor or the position of an input."""
    sketches: Sketches = {}
    for key, gradient in gradients.items():
        _add(sketches, plan, key, gradient)
    return sketches


class Reference:
    """Gradients that others are judged against. `seeds` are what was sent back from the outputs to get them."""

    def __init__(self, plan: Plan, sketches: Sketches, seeds: Iterable[Array], epsilon: float) -> None:
        self._plan, self._epsilon = plan, epsilon
        self.sketches = {key: values for key, values in sketches.items() if np.isfinite(values).all()}
        self._layer_sizes: dict[object, float] = {}  # of each layer's largest gradient
        for key, values in self.sketches.items():
            self._layer_sizes[self._layer(key)] = max(self._layer_sizes.get(self._layer(key), 0.0), rms(values))
        norms = (rms(seed) * math.sqrt(seed.size) for seed in seeds)
        self._largest = max([*self._layer_sizes.values(), *norms], default=0.0)
        results = (plan.run.tensors[tensor] for step in plan.steps if step.weights for tensor in step.outputs)
        self._rows = max((math.prod(result.shape[:-1]) for result in results), default=1)

    def differences(self, exact: Sketches, rounded: Sketches | None = None) -> list[GradientDifference]:
        """The gradients in `exact` that differ. Their distance from `rounded` adds to the floor."""
        found = (self._difference(key, exact.get(key), (rounded or {}).get(key)) for key in self.sketches)
        return [difference for difference in found if not difference.distance.agrees]

    def _layer(self, key: int) -> object:
        return self._plan.outline.weights[key].layer if key >= 0 else key

    def _difference(self, key: int, exact: Array | None, rounded: Array | None) -> GradientDifference:
        expected, plan = self.sketches[key], self._plan
        found = np.zeros_like(expected) if exact is None else exact
        size = rms(expected) + self._largest * (exact is not None and is_zero_gradient(rms(exact), self._largest))
        noise = plan.run.drift * size + (0.0 if rounded is None else rms(rounded - found))
        errors = np.nan_to_num(np.abs(expected - found), nan=np.inf)
        shape = plan.outline.weights[key].shape if key >= 0 else plan.run.tensors[plan.run.inputs[~key]].shape
        layer_size = self._layer_sizes[self._layer(key)]
        floor = gradient_floor(size, layer_size, noise, self._rows, self._epsilon, is_bias=key >= 0 and len(shape) == 1)
        positions = sample_positions(math.prod(shape))
        sampled = errors[: len(positions)]  # a sample is shown before a projection, since it has a place
        worst = int(sampled.argmax() if sampled.max() > LIMIT * floor else errors.argmax())
        where = tuple(map(int, np.unravel_index(positions[worst], shape))) if worst < len(positions) else None
        multiple = rms(errors) / floor if math.isfinite(floor) else math.inf
        distance = Distance(float(errors[worst]), multiple, True, where, float(expected[worst]), float(found[worst]))
        return GradientDifference(key, distance, exact is None, rms(found) / (rms(expected) or 1e-30))


def _step_by_step(replay: Replay, seeds: Mapping[int, Array], *, precise: bool) -> Sketches:
    graph, plan, pending = replay.graph, replay.plan, dict(seeds)
    trained = (link for link in plan.pairing.map.links() if plan.outline.weights[link.weight].trainable)
    names = {link.slot.tensor for link in trained if not link.only}
    wanted = replay.cuts | {value for name, value in graph.tensors.items() if name in names}
    sketches: Sketches = {}
    ends = [value for value in pending if value not in replay.cuts]
    for value in (value for value in (*ends, *reversed(plan.segments)) if value in pending):
        is_planned = not replay.passed_over and value not in ends
        segment = replay.segment(value) if is_planned else Segment.of(graph, [value], replay.cuts)
        for start, gradient in segment.backward(replay.given, [pending.pop(value)], wanted, precise=precise).items():
            if (name := graph.values[start].tensor) is not None:
                _add(sketches, plan, name, gradient)
            else:
                pending[start] = pending[start] + gradient if start in pending else gradient
    for index, value in enumerate(graph.inputs):
        if value in pending:
            _add(sketches, plan, index, pending[value])
    return sketches


def _add(sketches: Sketches, plan: Plan, source: str | int, gradient: Array) -> None:
    """Add the gradient of a PyTorch tensor, by name, or of an input, by position."""
    if isinstance(source, int):
        layout = plan.anchors[plan.pairing.graph.inputs[source]].arrangement
        sketches[~source] = _flat(sketch(layout.to_keras(gradient)))
        return
    for link in plan.pairing.map.by_tensor.get(source, ()):
        if not link.only:
            full = np.zeros(plan.outline.weights[link.weight].shape, gradient.dtype)
            add_into(full, link.pick, link.slot.pick(gradient))
            sketches[link.weight] = sketches.get(link.weight, 0) + _flat(sketch(full))


def _flat(summary: Sketch) -> Array:
    return np.concatenate([summary.samples, summary.projections]).astype(np.float64)
