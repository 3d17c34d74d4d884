"""Compare the gradient of every weight and input.

The backward pass goes through the segments from last to first. Each is differentiated at Keras's
recorded values, so a ReLU cannot flip on rounding, and only one segment is in memory at a time.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.checks.floor import EPSILON, LIMIT, Distance
from parity.checks.replay import Plan, Replay
from parity.pairing.links import add_into
from parity.recording.data import Array, Outline, Sketch
from parity.recording.seeded import rms, sample_positions, sketch
from parity.torch_side.evaluate import CannotRun, Segment

# A gradient passes through every later layer and a sum over the batch. Faults that only it shows are gross.
_EPSILONS_OF_SIZE = 32


@dataclass(frozen=True)
class GradientGap:
    weight: int | None
    input: int | None
    distance: Distance
    missing: bool  # no gradient reaches it in PyTorch
    ratio: float  # PyTorch's size over Keras's


def _flat(summary: Sketch) -> Array:
    return np.concatenate([summary.samples, summary.projections]).astype(np.float64)


def _add_sketches(sketches: dict[int, Array], plan: Plan, outline: Outline, name: str, gradient: Array) -> None:
    for link in plan.pairing.map.by_tensor.get(name, ()):
        if not link.only:
            full = np.zeros(outline.weights[link.weight].shape, gradient.dtype)
            add_into(full, link.pick, link.slot.pick(gradient))
            sketches[link.weight] = sketches.get(link.weight, 0) + _flat(sketch(full))


def sketched(plan: Plan, outline: Outline, gradients: Mapping[Any, Array]) -> dict[int, Array]:
    """PyTorch's gradients, by tensor name or input position, as `_sweep` gives them."""
    sketches: dict[int, Array] = {}
    for key, gradient in gradients.items():
        if isinstance(key, str):
            _add_sketches(sketches, plan, outline, key, gradient)
        else:
            sketches[~key] = _flat(sketch(plan.anchors[plan.pairing.graph.inputs[key]].arrangement.to_keras(gradient)))
    return sketches


def _sweep(replay: Replay, outline: Outline, cotangents: Mapping[int, Array], *, precise: bool) -> dict[int, Array]:
    """Sketches in Keras's layout: of weight i under i, and of input i under ~i."""
    graph, plan, pending = replay.graph, replay.plan, dict(cotangents)
    cuts = plan.anchors.keys() - replay.dropped
    wanted = cuts | {value for name, value in graph.tensors.items() if plan.pairing.map.has_tensor(name)}
    wanted -= {
        graph.tensors[name]
        for name, links in plan.pairing.map.by_tensor.items()
        if name in graph.tensors and not any(outline.weights[link.weight].trainable and not link.only for link in links)
    }
    sketches: dict[int, Array] = {}
    ends = [value for value in pending if value not in cuts]
    for value in (*ends, *reversed(plan.segments)):
        if value not in pending:
            continue
        segment = Segment.of(graph, [value], cuts) if replay.dropped or value in ends else replay.segment(value)
        for start, gradient in segment.backward(replay.given, [pending.pop(value)], wanted, precise=precise).items():
            if (name := graph.values[start].tensor) is None:
                pending[start] = pending[start] + gradient if start in pending else gradient
                continue
            _add_sketches(sketches, plan, outline, name, gradient)
    for index, value in enumerate(graph.inputs):
        if value in pending:
            sketches[~index] = _flat(sketch(plan.anchors[value].arrangement.to_keras(pending[value])))
    return sketches


def in_keras(replay: Replay) -> dict[int, Array]:
    """The recorded gradients of the inputs, and of the weights that PyTorch has too."""
    run, weights = replay.run, replay.plan.pairing.map
    keras = {
        i: _flat(s)
        for i, s in enumerate(run.weight_gradients)
        if s and any(not k.only for k in weights.by_weight.get(i, ()))
    }
    return keras | {~index: _flat(summary) for index, summary in enumerate(run.input_gradients) if summary}


class Reference:
    """Gradients that others are judged against."""

    def __init__(
        self, replay: Replay, outline: Outline, sketches: Mapping[int, Array], seeds: Iterable[Array], epsilon: float
    ) -> None:
        self._run, self._outline = replay.run, outline
        self.sketches = {key: values for key, values in sketches.items() if np.isfinite(values).all()}
        # A gradient that is zero in mathematics is noise, of the size that its layer's other gradients round at.
        self._layers = {key: outline.weights[key].layer if key >= 0 else key for key in self.sketches}
        self._scales: dict[object, float] = {}
        for key, values in self.sketches.items():
            self._scales[self._layers[key]] = max(self._scales.get(self._layers[key], 0.0), rms(values))
        sizes = (rms(seed) * math.sqrt(seed.size) for seed in seeds)
        self._largest = max([*self._scales.values(), *sizes], default=0.0)
        results = (self._run.tensors[n] for step in self._run.steps if step.weights for n in step.outputs)
        rows = max((math.prod(result.shape[:-1]) for result in results), default=1)
        summing = _EPSILONS_OF_SIZE + math.sqrt(rows) / 4 + rows / 256  # Keras adds a bias's gradient up in one run
        self._relative = EPSILON * summing + 2 * (epsilon - EPSILON)

    def gaps(self, exact: Mapping[int, Array], rounded: Mapping[int, Array] | None = None) -> list[GradientGap]:
        """The gradients in `exact` that differ. Its distance from `rounded` adds to the floor."""
        found = (self._gap(key, (rounded or {}).get(key), exact.get(key)) for key in self.sketches)
        return [gap for gap in found if not gap.distance.agrees]

    def _gap(self, key: int, rounded: Array | None, exact: Array | None) -> GradientGap:
        ours, run = self.sketches[key], self._run
        theirs = np.zeros_like(ours) if exact is None else exact
        noise = 0.0 if rounded is None else rms(rounded - theirs)
        floor = noise + self._relative * (rms(ours) + self._scales[self._layers[key]] / 4) + 1e-30
        if exact is not None and rms(exact) < 1e-12 * self._largest:
            floor += self._relative * self._largest
        errors = np.nan_to_num(np.abs(ours - theirs), nan=np.inf)
        shape = self._outline.weights[key].shape if key >= 0 else run.tensors[run.inputs[~key]].shape
        positions = sample_positions(math.prod(shape))
        sampled = errors[: len(positions)]
        worst = int(sampled.argmax() if sampled.max() > LIMIT * floor else errors.argmax())
        where = tuple(map(int, np.unravel_index(positions[worst], shape))) if worst < len(positions) else None
        multiple = rms(errors) / floor if math.isfinite(floor) else math.inf
        distance = Distance(float(errors[worst]), multiple, True, where, float(ours[worst]), float(theirs[worst]))
        weight, position = (key, None) if key >= 0 else (None, ~key)
        return GradientGap(weight, position, distance, exact is None, rms(theirs) / (rms(ours) or 1e-30))


def compare(replay: Replay, outline: Outline, cotangents: Callable[[bool], Mapping[int, Array]]) -> list[GradientGap]:
    """The gradients that differ. `cotangents(precise)` gives what flows back into each PyTorch value."""
    seeds = cotangents(False)
    keras = Reference(replay, outline, in_keras(replay), seeds.values(), replay.plan.epsilon)
    rounded = _sweep(replay, outline, seeds, precise=False)
    suspects = {(gap.weight, gap.input) for gap in keras.gaps(rounded)}
    if not suspects:  # the measured floor could only be higher
        return []
    try:
        exact = _sweep(replay, outline, cotangents(True), precise=True)
    except CannotRun:
        exact = rounded
    return [gap for gap in keras.gaps(exact, rounded) if (gap.weight, gap.input) in suspects]
