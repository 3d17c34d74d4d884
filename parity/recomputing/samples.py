"""A few numbers of Keras's own, by which a tensor that was computed again is known to be the recorded one."""

import math

import numpy as np

from parity.measure.floor import EPSILON
from parity.recording import seeded
from parity.recording.data import Array

_COUNT = 32
_MARGIN = 4  # another machine rounds otherwise, and so drifts by about as much again


def samples_of(tensor: Array) -> Array:
    """Some of its values. Those of a large tensor include signed sums, which see every element."""
    sketch = seeded.sketch(tensor.astype(np.float64))
    stride = max(math.ceil(len(sketch.samples) / (_COUNT - len(sketch.projections))), 1)
    return np.resize(np.concatenate([sketch.projections, sketch.samples[::stride]]), _COUNT).astype(np.float32)


def tolerance(keras: Array, samples: Array, computed: Array) -> float:
    """How far the samples of a later computation may be from Keras's, given how far this one is."""
    if keras.dtype.kind != "f":
        return 0.0
    drift = max(seeded.rms(computed - keras), gap(samples, computed))
    return _MARGIN * (drift + EPSILON * max(seeded.rms(keras), seeded.rms(samples)))


def gap(samples: Array, computed: Array) -> float:
    return seeded.rms(samples_of(computed) - samples)
