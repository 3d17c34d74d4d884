"""Compare the gradient of every weight and input.

The backward pass goes through the segments from last to first. Each is differentiated at Keras's
recorded values, so a ReLU cannot flip on rounding, and only one segment is in memory at a time.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from parity.checks.floor import EPSILON, LIMIT, Distance
from parity.checks.replay import Replay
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
            for link in plan.pairing.map.by_tensor[name]:
                if not link.only:
                    full = np.zeros(outline.weights[link.weight].shape, gradient.dtype)
                    add_into(full, link.pick, link.slot.pick(gradient))
                    sketches[link.weight] = sketches.get(link.weight, 0) + _flat(sketch(full))
    for index, value in enumerate(graph.inputs):
        if value in pending:
            sketches[~index] = _flat(sketch(plan.anchors[value].arrangement.to_keras(pending[value])))
    return sketches


def compare(replay: Replay, outline: Outline, cotangents: Callable[[bool], Mapping[int, Array]]) -> list[GradientGap]:
    """The gradients that differ. `cotangents(precise)` gives what flows back into each PyTorch value."""
    run, weights = replay.run, replay.plan.pairing.map
    keras = {
        i: _flat(s)
        for i, s in enumerate(run.weight_gradients)
        if s and any(not k.only for k in weights.by_weight.get(i, ()))
    }
    keras |= {~index: _flat(summary) for index, summary in enumerate(run.input_gradients) if summary}
    keras = {key: values for key, values in keras.items() if np.isfinite(values).all()}
    # A gradient that is zero in mathematics is noise, of the size that its layer's other gradients round at.
    layers = {key: outline.weights[key].layer if key >= 0 else key for key in keras}
    scales: dict[object, float] = {}
    for key, values in keras.items():
        scales[layers[key]] = max(scales.get(layers[key], 0.0), rms(values))
    seeds = cotangents(False)
    largest = max([*scales.values(), *(rms(seed) * math.sqrt(seed.size) for seed in seeds.values())], default=0.0)
    results = (run.tensors[n] for step in run.steps if step.weights for n in step.outputs)
    rows = max((math.prod(result.shape[:-1]) for result in results), default=1)
    summing = _EPSILONS_OF_SIZE + math.sqrt(rows) / 4 + rows / 256  # Keras adds a bias's gradient up in one run
    relative = EPSILON * summing + 2 * (replay.plan.epsilon - EPSILON)

    def gap(key: int, rounded: Array | None, exact: Array | None) -> GradientGap:
        theirs = np.zeros_like(keras[key]) if exact is None else exact
        noise = 0.0 if rounded is None else rms(rounded - theirs)
        floor = noise + relative * (rms(keras[key]) + scales[layers[key]] / 4) + 1e-30
        if exact is not None and rms(exact) < 1e-12 * largest:
            floor += relative * largest
        errors = np.nan_to_num(np.abs(keras[key] - theirs), nan=np.inf)
        shape = outline.weights[key].shape if key >= 0 else run.tensors[run.inputs[~key]].shape
        positions = sample_positions(math.prod(shape))
        sampled = errors[: len(positions)]
        worst = int(sampled.argmax() if sampled.max() > LIMIT * floor else errors.argmax())
        where = tuple(map(int, np.unravel_index(positions[worst], shape))) if worst < len(positions) else None
        multiple = rms(errors) / floor if math.isfinite(floor) else math.inf
        distance = Distance(float(errors[worst]), multiple, True, where, float(keras[key][worst]), float(theirs[worst]))
        return GradientGap(
            key if key >= 0 else None,
            None if key >= 0 else ~key,
            distance,
            exact is None,
            rms(theirs) / (rms(keras[key]) or 1e-30),
        )

    rounded = _sweep(replay, outline, seeds, precise=False)
    suspects = [key for key in keras if gap(key, None, rounded.get(key)).distance.multiple > LIMIT]
    if not suspects:  # the measured floor could only be higher
        return []
    try:
        exact = _sweep(replay, outline, cotangents(True), precise=True)
    except CannotRun:
        exact = rounded
    return [found for key in suspects if not (found := gap(key, rounded.get(key), exact.get(key))).distance.agrees]
