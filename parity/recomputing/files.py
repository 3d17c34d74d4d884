"""Write a small file, and read one as a whole recording."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from parity import frameworks
from parity.errors import CannotCheck
from parity.recomputing.sameness import is_same_model
from parity.recording import file
from parity.recording.blueprint import Blueprint
from parity.recording.contents import Source
from parity.recording.data import Array, Leads, Pass, Recording, Training

_WHOLE_PASS = 64_000  # bytes; a smaller pass is stored as it is, since reading that is quicker than translating it


def write(recording: Recording, path: str | os.PathLike[str], sources: dict[str, Source] | None = None) -> bool:
    """Returns False if `path` already held this model, and was left as it is."""
    return file.write(_Omitting(recording), path, sources, is_as_good=_is_as_good)


class _Changed:
    """A recording in which every pass has gone through `change`. Only one is in memory at a time."""

    def __init__(self, recording: Recording, change: Callable[[Pass], Pass]) -> None:
        self._recording, self._change, self.outline = recording, change, recording.outline

    def weight(self, index: int) -> Array:
        return self._recording.weight(index)

    def probes(self, drawn: Sequence[int] = ()) -> Iterator[Pass]:
        return map(self._change, self._recording.probes(drawn))

    def aimed(self, leads: Leads) -> Iterator[Pass]:
        return map(self._change, self._recording.aimed(leads))

    def runs(self, weights: Sequence[Array] | None = None) -> Iterator[Pass]:
        return map(self._change, self._recording.runs(weights))

    def training(self, weights: Sequence[Array] | None = None) -> Training | None:
        training = self._recording.training(weights)
        return training and replace(training, forward=self._forward(training))

    def blueprint(self) -> Blueprint:
        return self._blueprint

    def _forward(self, training: Training) -> Pass:
        return self._change(training.forward)

    @cached_property
    def _blueprint(self) -> Blueprint:
        return self._recording.blueprint()


class Recomputed(_Changed):
    """A file, with the values that it left out."""

    def __init__(self, stored: file.FileRecording) -> None:
        super().__init__(stored, partial(_restored, stored))
        self.sources = stored.sources


def _restored(stored: file.FileRecording, run: Pass) -> Pass:
    if run.omitted is None:
        return run
    frameworks.require("torch")
    from parity.recomputing.restoring import restored

    with np.errstate(all="ignore"):
        return restored(run, run.omitted, stored)


class _Omitting(_Changed):
    """A recording without the values that can be computed again."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording, self._smaller)

    def _forward(self, training: Training) -> Pass:
        """A loss that may read any tensor needs all of them as Keras had them."""
        reads_inside = training.settings.get("added") or training.settings["loss"]["name"] == "train_step"
        return training.forward if reads_inside else self._smaller(training.forward)

    def _smaller(self, run: Pass) -> Pass:
        is_small = sum(tensor.nbytes for tensor in run.tensors) <= _WHOLE_PASS
        if is_small or run.program is None or self.outline.precision != "float32":
            return run
        frameworks.require("torch")
        from parity.recomputing.chain import Chain
        from parity.recomputing.omitting import omitted_from

        with np.errstate(all="ignore"):
            chain = Chain(run, self._recording, is_keras_2=self._is_keras_2)
            return omitted_from(run, chain, self.outline, is_keras_2=self._is_keras_2)

    @cached_property
    def _is_keras_2(self) -> bool:
        with suppress(CannotCheck):  # a wrong guess only keeps more values
            return self.blueprint().is_keras_2
        return False


def _is_as_good(old: file.FileRecording, new: file.FileRecording) -> bool:
    """An old file that can no longer be computed again raises `CannotCheck`, and is replaced."""
    if not is_same_model(old, new):
        return False
    recomputed = Recomputed(old)
    for _ in itertools.chain(recomputed.probes(), recomputed.runs()):
        pass
    recomputed.training()
    return True
