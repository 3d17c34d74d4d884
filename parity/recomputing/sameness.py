"""Whether two files record the same model, though Keras rounded otherwise, as on another number of threads.

What was given to Keras must be equal: the weights, the data, the programs and the settings. That leaves only code that
no program shows, such as a custom gradient or an optimizer's, so what Keras computed must be close as well.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from parity.recording.data import Array, Pass, Sketch, Training
from parity.recording.file import FileRecording
from parity.recording.seeded import rms

_ROUNDING = 1e-5  # as a share of a result's size, after a whole call
_OVER_DRIFT = 4  # a pass that is known to drift gets this many times as much
_SUMS = 2e-4  # what a gradient moves by when threads divide its long sums otherwise
_FLIPS = 3e-2  # what a gradient moves by when rounding flips some ReLUs


def is_same_model(old: FileRecording, new: FileRecording) -> bool:
    if not (old.is_made_like(new) and old.outline == new.outline and old.sources == new.sources):
        return False
    passes = zip_longest(*(chain(each.probes(), each.runs()) for each in (old, new)))
    if not all(a and b and _is_same_pass(a, b) for a, b in passes):
        return False
    first, second = old.training(), new.training()
    return _is_same_training(first, second) if first and second else first is second


def _is_same_pass(old: Pass, new: Pass) -> bool:
    def given(run: Pass) -> list[Any]:
        inputs = [run.tensors[tensor] for tensor in run.inputs]
        return [run.name, run.seed, run.draws, run.stored, run.keeps_range, inputs, run.omitted and run.omitted.noises]

    def outputs(run: Pass) -> list[Array]:
        return run.predicted or [run.tensors[tensor] for tensor in run.outputs]

    if not (_is_close(given(old), given(new), 0.0) and _is_close(outputs(old), outputs(new), _slack(old, new))):
        return False
    may_flip = not _is_close(outputs(old), outputs(new), 0.0)
    first, second = (_flat([*run.weight_gradients, *run.input_gradients]) for run in (old, new))
    return _are_close_gradients(first, second, _FLIPS if may_flip else _SUMS)


def _is_same_training(old: Training, new: Training) -> bool:
    """The real steps after the first magnify rounding. The probe of the optimizer stands for them, if there is one."""

    def rest(training: Training) -> Training:
        updates = [each.rate for each in training.updates] if training.optimizer_probe else training.updates
        changes = [replace(probe, change=probe.change + training.loss) for probe in training.loss_probes]
        return replace(training, forward=None, updates=updates, loss_probes=changes, targets=[])  # type: ignore[arg-type]

    def given(training: Training) -> list[Any]:
        return [training.targets, {**training.settings, "added": None}, training.schedules]

    return (
        _is_same_pass(old.forward, new.forward)
        and _is_close(given(old), given(new), 0.0)
        and _is_close(rest(old), rest(new), _slack(old.forward, new.forward))
    )


def _slack(old: Pass, new: Pass) -> float:
    return _ROUNDING + _OVER_DRIFT * min(old.drift, new.drift)


def _flat(sketches: Iterable[Sketch | None]) -> list[Array]:
    return [np.concatenate([sketch.samples, sketch.projections]) for sketch in sketches if sketch]


def _are_close_gradients(old: Sequence[Array], new: Sequence[Array], share: float) -> bool:
    """A gradient that is zero in mathematics is all rounding, on the scale of the largest one."""
    largest = max(map(rms, old), default=0.0)
    return [a.shape for a in old] == [b.shape for b in new] and all(
        np.array_equal(a, b, equal_nan=True) or rms(a - b) <= share * rms(a) or max(rms(a), rms(b)) < _SUMS * largest
        for a, b in zip(old, new, strict=True)
    )


def _is_close(old: Any, new: Any, share: float) -> bool:
    """Whether two structures are alike, and their floats within this share of their size."""
    if type(old) is not type(new):
        return False
    if isinstance(old, np.ndarray | float):
        old, new = np.asarray(old), np.asarray(new)
        if old.dtype.kind != "f" or (old.dtype, old.shape) != (new.dtype, new.shape):
            return old.dtype == new.dtype and np.array_equal(old, new)
        return np.array_equal(old, new, equal_nan=True) or (share > 0 and rms(old - new) <= share * rms(old))
    if is_dataclass(old) or isinstance(old, dict | list):
        first, second = list(_items(old)), list(_items(new))
        return len(first) == len(second) and all(_is_close(a, b, share) for a, b in zip(first, second, strict=True))
    return bool(old == new)


def _items(structure: Any) -> Iterator[Any]:
    if is_dataclass(structure):
        return (getattr(structure, field.name) for field in fields(structure))
    return chain(structure, structure.values()) if isinstance(structure, dict) else iter(structure)
