import dataclasses

import numpy as np

from parity.errors import CannotCheck


class Held:
    """A recording that is wholly in memory, for a test to change."""

    def __init__(self, recording):
        self.outline = recording.outline
        self.weights = [recording.weight(index) for index in range(len(self.outline.weights))]
        self.probe_passes, self.run_passes = list(recording.probes()), list(recording.runs())
        self.trained = recording.training()

    def blueprint(self):
        raise CannotCheck("it holds no blueprint")

    def weight(self, index):
        return self.weights[index]

    def probes(self, drawn=()):
        return iter(self.probe_passes)

    def aimed(self, leads):
        return iter(())

    def runs(self, weights=None):
        return iter(self.run_passes)

    def training(self, weights=None):
        return self.trained


def exactly(value):
    """A value in a form in which == tells types apart, and compares arrays and NaNs."""
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, repr(value.tolist())
    if isinstance(value, Held):
        return exactly(vars(value))
    if dataclasses.is_dataclass(value):
        return type(value), [exactly(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return [(key, exactly(item)) for key, item in value.items()]
    return [exactly(item) for item in value] if isinstance(value, list) else repr(value)
