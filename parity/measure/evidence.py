"""Notice an output that no probe can move: two models that agree on it may still differ."""

import numpy as np

from parity.layers.stepped import SteppedPass
from parity.recording.data import Array, is_text
from parity.recording.seeded import rms, sample


class Evidence:
    """Counts the probes, and watches whether their outputs depend on anything."""

    def __init__(self) -> None:
        self.probes = 0
        self._first: list[Array] = []
        self._same_outputs = True  # on every probe
        self._deaf = True  # some step gives the same result for different rows, and so does the model

    @property
    def is_constant(self) -> bool:
        return self._same_outputs or self._deaf

    def add(self, probe: SteppedPass) -> None:
        outputs = probe.output_arrays
        samples = list(map(sample, outputs))
        self.probes, self._first = self.probes + 1, self._first or samples
        self._same_outputs &= all(
            a.shape == b.shape and np.allclose(a, b, 1e-6, 0, equal_nan=True)
            for a, b in zip(samples, self._first, strict=True)
        )
        # A very deep network forgets its input little by little, which leaves each step well tested.
        self._deaf = (
            self._deaf
            and not any(map(_spread, outputs))
            and any(
                any(_spread(probe.tensors[n]) > 1e-3 for n in step.inputs)
                and not any(_spread(probe.tensors[n]) for n in step.outputs)
                for step in probe.steps
            )
        )


def _spread(array: Array) -> float:
    """How much the rows of an array differ, relative to its size. A single row counts as differing."""
    if array.ndim == 0 or len(array) == 1:
        return 1.0
    if is_text(array):
        return float((array != array[:1]).any())
    array = array.astype(np.float32, copy=False)
    return rms(array - array[:1]) / (rms(array) or 1.0)
