"""A recording whose Keras model lives in the worker process."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.project.pair import Pair
from parity.project.worker import Worker

if TYPE_CHECKING:  # NumPy is not imported until the worker is on its way
    from parity.program.origins import Made
    from parity.recording.blueprint import Blueprint
    from parity.recording.data import Array, Leads, Outline, Pass, Training

SMALL_MODEL = 16_000_000  # parameters


def is_small(outline: Outline) -> bool:
    """Whether there is memory to spare for a second copy of the weights, and for both sides to run at once."""
    return outline.size <= SMALL_MODEL


@dataclass
class Opening:
    """The first thing that the worker says about a model."""

    outline: Outline
    parameters: int | None  # a twin's pinned count
    weights: list[Array] | None  # None for a large model, whose weights are sent one at a time
    files: set[str]  # the user's source files that the model needs, by real path
    made: dict[str, Made]  # how each layer was built, if Keras is the port


class RemoteRecording:
    def __init__(self, worker: Worker, pair: Pair, data: dict[str, Any]) -> None:
        """Asks at once for all that a check will read, so that the worker can get on with it."""
        self._worker = worker
        self._job = worker.open(pair, data)
        self._foreseen = {name: worker.start(self._job, name) for name in ("opening", "probes", "runs", "training")}

    @cached_property
    def opening(self) -> Opening:
        (opening,) = self.call("opening")
        return opening

    @property
    def outline(self) -> Outline:
        return self.opening.outline

    def weight(self, index: int) -> Array:
        if self.opening.weights is not None:
            return self.opening.weights[index]
        (weight,) = self.call("weight", index)
        return weight

    def weights_digest(self) -> bytes:
        digest = hashlib.sha256()
        for index in range(len(self.outline.weights)):
            digest.update(self.weight(index).tobytes())
        return digest.digest()

    def probes(self, drawn: Sequence[int] = ()) -> Iterator[Pass]:
        return self.call("probes", list(drawn)) if drawn else self.call("probes")

    def aimed(self, leads: Leads) -> Iterator[Pass]:
        return self.call("aimed", leads)

    def runs(self, weights: Sequence[Array] | None = None) -> Iterator[Pass]:
        return self.call("runs") if weights is None else self.call("runs", list(weights))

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
        for stream in self._foreseen.values():
            self._worker.drop(stream)
        self._worker.close(self._job)

    def call(self, method: str, *arguments: Any) -> Iterator[Any]:
        """The results of one method of `KerasJob`."""
        if method in self._foreseen and not arguments:
            return self._worker.read(self._foreseen.pop(method))
        return self._worker.read(self._worker.start(self._job, method, *arguments))
