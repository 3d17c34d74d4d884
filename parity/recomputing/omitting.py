"""Choose what a file leaves out of one pass.

A step's results are left out only if its translation gives Keras's own on this very pass. Values that are computed
again drift from Keras's, and a step that keeps its results needs the very inputs that Keras had. So the steps that lead
to it keep theirs too.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from parity.layers.step import Shape
from parity.measure.floor import EPSILON, LIMIT, Rounding, is_finite, judge
from parity.recomputing import samples
from parity.recomputing.chain import Chain, Producer
from parity.recomputing.corrections import corrections
from parity.recording import seeded
from parity.recording.data import Array, Noise, Omitted, Outline, Pass

_WELL_WITHIN = LIMIT / 2  # the multiple of its floor that a translation may be from Keras
_MOST_DRIFT = 1e-3  # as a share of a tensor's size; beyond it, samples would confirm too little


def omitted_from(run: Pass, chain: Chain, outline: Outline, *, is_keras_2: bool) -> Pass:
    doubted = {producer for producer in chain.producers if not _gives_keras(chain, producer, outline)}
    while True:
        omitted = _not_needed_by(chain, doubted)
        computed = chain.computed(omitted, rounds=True)
        drifts = {tensor: _drift(run.tensors[tensor], computed[tensor]) for tensor in omitted}
        if (astray := next((tensor for tensor in omitted if not drifts[tensor] <= _MOST_DRIFT), None)) is None:
            break
        doubted.update(producer for producer in chain.producers if astray in producer.results)
    found = [samples.samples_of(run.tensors[tensor]) for tensor in omitted]
    tolerances = [samples.tolerance(run.tensors[n], each, computed[n]) for n, each in zip(omitted, found, strict=True)]
    del computed
    drift, noises = max(drifts.values(), default=0.0), list(_noises(run))
    corrected = corrections(chain, omitted, drift) if run.weight_gradients and omitted else []
    absent = {*omitted, *(noise.tensor for noise in noises)}
    return replace(
        run,
        tensors=[np.zeros(0, tensor.dtype) if n in absent else tensor for n, tensor in enumerate(run.tensors)],
        predicted=run.predicted or [run.tensors[tensor] for tensor in run.outputs],
        drift=float(f"{drift:.2g}"),
        omitted=Omitted(omitted, np.array(found), np.array(tolerances, np.float32), corrected, noises, is_keras_2),
    )


def _not_needed_by(chain: Chain, doubted: set[Producer]) -> list[int]:
    """The results of the steps that lead to none of these."""
    kept: set[int] = set()
    for producer in reversed(chain.producers):
        if producer in doubted or not kept.isdisjoint(producer.results):
            kept.update(producer.results, producer.step.inputs)
    return [tensor for producer in chain.producers for tensor in producer.results if tensor not in kept]


def _gives_keras(chain: Chain, producer: Producer, outline: Outline) -> bool:
    """Whether a step's translation, on Keras's inputs, is well within the floor that a port's step would get."""
    tensors = chain.run.tensors
    keras, rounding = [tensors[tensor] for tensor in producer.results], _rounding(chain, producer, outline)
    if producer.step.has_hidden_draws or not all(map(is_finite, keras)):
        return False

    def jittered(values: Array) -> Array:
        noise = seeded.uniform(values.shape, next(seeds), "jitter", 2 * EPSILON)
        return np.asarray(values + values * noise) if values.dtype.kind == "f" else values

    def agrees() -> bool:
        return all(
            judge(expected, [run[n] for run in runs], exact[n], rounding).multiple <= _WELL_WITHIN
            if expected.dtype.kind == "f"
            else np.array_equal(expected, exact[n])
            for n, expected in enumerate(keras)
        )

    runs, seeds = list[list[Array]](), count()
    try:
        exact = chain.translated(producer)(chain.operands(producer, tensors.__getitem__))
        if [result.shape for result in exact] != [expected.shape for expected in keras]:
            return False
        for moved in (np.asarray, jittered, jittered, jittered):  # each run can only raise the floor
            if agrees():
                return True
            operands = chain.operands(producer, tensors.__getitem__, "float32")
            runs.append(chain.translated(producer, "float32", moved)(list(map(moved, operands))))
    except Exception:  # whatever the reason that there is no translation, Keras's values stay
        return False
    return agrees()


def _rounding(chain: Chain, producer: Producer, outline: Outline) -> Rounding:
    step, run, length = producer.step, chain.run, 1
    if step.inputs:
        weights: dict[str, Shape] = {role: outline.weights[weight].shape for role, weight in step.weights.items()}
        length = step.sum_length(run.tensors[step.inputs[0]].shape, run.tensors[step.outputs[0]].shape, weights)
    is_absolute = step.is_curved and not (run.varies == "constants" and step.is_arithmetic)
    return Rounding(EPSILON, is_absolute, length, length if step.averages else 1)


def _drift(keras: Array, computed: Array) -> float:
    if keras.dtype.kind != "f":
        return 0.0 if np.array_equal(keras, computed) else np.inf
    return seeded.rms(computed - keras) / (seeded.rms(keras) or 1e-30)


def _noises(run: Pass) -> Iterator[Noise]:
    """The inputs that are seeded noise, to the last bit."""
    for index, tensor in enumerate(run.inputs):
        given = run.tensors[tensor]
        for spread in (False, True) if given.dtype == np.float32 and given.size and run.draws else ():
            unit = seeded.probe_input(given.shape, run.seed, index, 1.0, spread=spread)
            size = float(f"{given.flat[0] / unit.flat[0]:.5g}")
            if np.array_equal(given, seeded.probe_input(given.shape, run.seed, index, size, spread=spread)):
                yield Noise(tensor, size, spread)
                break
