"""A recording whose Keras model lives in the worker process."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.project.memory import released_before_each
from parity.project.pair import Pair
from parity.project.worker import Worker

if TYPE_CHECKING:  # NumPy is not imported until the worker is on its way
    from parity.program.origins import Made
    from parity.recording.blueprint import Blueprint
    from parity.recording.data import Array, Leads, Outline, Pass, Training

SMALL_MODEL = 16_000_000  # parameters
_ALWAYS_READ = ("load", "probes", "runs", "training")


def is_small(outline: Outline) -> bool:
    """Whether there is memory to spare for a second copy of the weights, and for both sides to run at once."""
    return outline.size <= SMALL_MODEL


@dataclass
class LoadedModel:
    """What the worker says about a model once it has loaded it."""

    outline: Outline
    parameters: int | None  # the count that a twin states in `PARAMETERS`
    weights: list[Array] | None  # None for a large model, whose weights are sent one at a time
    files: set[str]  # the user's source files that the model needs, by real path
    made: dict[str, Made]  # how each layer was built, if Keras is the port


class RemoteRecording:
    def __init__(self, worker: Worker, pair: Pair, data: dict[str, Any]) -> None:
        """Asks at once for all that a check will read, so that the worker can get on with it."""
        self._worker = worker
        self._job = worker.open(pair, data)
        self._started_ahead = {name: worker.start(self._job, name) for name in _ALWAYS_READ}

    @cached_property
    def loaded(self) -> LoadedModel:
        (loaded,) = self.call("load")
        return loaded

    @property
    def outline(self) -> Outline:
        return self.loaded.outline

    def weight(self, index: int) -> Array:
        if self.loaded.weights is not None:
            return self.loaded.weights[index]
        (weight,) = self.call("weight", index)
        return weight

    def weights_digest(self) -> bytes:
        digest = hashlib.sha256()
        for index in range(len(self.outline.weights)):
            digest.update(self.weight(index).tobytes())
        return digest.digest()

    def probes(self, drawn: Sequence[int] = ()) -> Iterator[Pass]:
        return self._passes(self.call("probes", list(drawn)) if drawn else self.call("probes"))

    def aimed(self, leads: Leads) -> Iterator[Pass]:
        return self._passes(self.call("aimed", leads))

    def runs(self, weights: Sequence[Array] | None = None) -> Iterator[Pass]:
        return self._passes(self.call("runs") if weights is None else self.call("runs", list(weights)))

    def training(self, weights: Sequence[Array] | None = None) -> Training | None:
        (training,) = self.call("training") if weights is None else self.call("training", list(weights))
        return training

    def blueprint(self) -> Blueprint:
        (blueprint,) = self.call("blueprint")
        return blueprint

    def save(self, weights: Sequence[Array], path: Path) -> None:
        """Write the Keras model, or its weights file, holding these weights."""
        (_,) = self.call("save", list(weights), path)

    def close(self) -> None:
        for stream in self._started_ahead.values():
            self._worker.drop(stream)
        self._worker.close(self._job)

    def _passes(self, passes: Iterator[Pass]) -> Iterator[Pass]:
        return passes if is_small(self.outline) else released_before_each(passes)

    def call(self, method: str, *arguments: Any) -> Iterator[Any]:
        """The results of one method of `KerasJob`."""
        if method in self._started_ahead and not arguments:
            return self._worker.read(self._started_ahead.pop(method))
        return self._worker.read(self._worker.start(self._job, method, *arguments))
