"""The Keras side between checks: its workers, with their models, and the answers that they have given.

One pair's code can patch Keras for the next, and nothing undoes that. So the Keras side is kept or forgotten as a
whole, and new code only ever runs in a worker that has run none.
"""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parity.errors import CannotCheck
from parity.project.interpreter import interpreter_of
from parity.project.journal import Journal
from parity.project.messages import pickled
from parity.project.pair import Pair
from parity.project.remote import RemoteRecording
from parity.project.worker import Worker

MOST_BYTES = 2 * 2**30  # of answers; the worker makes the others again for each check
MOST_REPEATS = 100  # answers that one model may give anew, since TensorFlow keeps a little memory from each


@dataclass(frozen=True)
class Question:
    """One call of the worker. Equal questions have equal answers."""

    method: str  # of `KerasJob`
    digest: bytes  # of the two fields below
    arguments: tuple[Any, ...] = field(compare=False)
    probe_arguments: tuple[Any, ...] | None = field(compare=False)  # for `aimed`, those of the `probes` call before it


@dataclass
class KeptModel:
    """One pair's Keras model in the worker, with the answers that it has given."""

    recording: RemoteRecording
    answers: dict[Question, list[Any]] = field(default_factory=dict)
    sizes: dict[Question, int] = field(default_factory=dict)  # of the answers, in bytes
    probe_arguments: tuple[Any, ...] = ()  # the arguments of the last probes that the worker made
    repeats: int = 0


class KeptKeras:
    def __init__(self, journal: Path) -> None:
        self.journal = Journal(journal)
        self.models: dict[Pair, KeptModel] = {}
        self.is_outdated = False  # if set, it may finish this check, and is forgotten before the next
        self._workers: dict[Path | None, Worker] = {}  # by interpreter
        self._spares: dict[Path | None, Worker] = {}

    def start_spares(self, pairs: Iterable[Pair]) -> None:
        """Have TensorFlow imported by the time that new Keras code is to run."""
        wanted = {interpreter_of(pair) for pair in pairs if not pair.recorded}
        for python in self._spares.keys() - wanted:
            self._spares.pop(python).stop()
        for python in wanted - self._spares.keys():
            with suppress(CannotCheck):  # the check reports it
                self._spares[python] = Worker(python)

    def open(self, pair: Pair, data: dict[str, Any]) -> None:
        if (python := interpreter_of(pair)) not in self._workers:
            self._workers[python] = self._spares.pop(python) if python in self._spares else Worker(python)
            self._workers[python].keep_journal(self.journal.path)
        self.is_outdated |= bool(pair.unsaved)  # a fix that is tried is code that the next check does not have
        self.models[pair] = KeptModel(RemoteRecording(self._workers[python], pair, data))

    def answer(self, pair: Pair, question: Question) -> Generator[Any, None, None]:
        """The kept answer, or else the worker's, which replaces any to the same method with other arguments."""
        model = self.models[pair]
        if question in model.answers:
            yield from model.answers[question]
            return
        if question.method != "weight":
            model.repeats += 1
            self.is_outdated |= model.repeats > MOST_REPEATS
            for earlier in [each for each in model.answers if each.method == question.method and each.arguments]:
                del model.answers[earlier], model.sizes[earlier]
        # `aimed` starts from the last probes that the worker made.
        if question.probe_arguments not in (None, model.probe_arguments):
            model.probe_arguments = question.probe_arguments or ()
            deque(model.recording.call("probes", *model.probe_arguments), maxlen=0)
        if question.method == "probes":
            model.probe_arguments = question.arguments
        values: list[Any] = []
        size = 0
        for value in model.recording.call(question.method, *question.arguments):
            size += sum(chunk.nbytes for chunk in pickled(value))
            values = [*values, value] if self._has_room(size) else []
            yield value
        if self._has_room(size):
            model.answers[question], model.sizes[question] = values, size

    def release(self, pair: Pair) -> None:
        """The check has finished with this pair. A fix that was tried is not needed again."""
        if pair.unsaved and pair in self.models:
            self.models.pop(pair).recording.close()

    def failed(self) -> bool:
        """Note that the Keras side gave an error, which is never kept. Returns whether a worker died of it."""
        self.is_outdated = True
        if died := any(worker.died for worker in self._workers.values()):
            self._stop_workers()
        return died

    def forget(self) -> None:
        self._stop_workers()
        self.journal, self.is_outdated = Journal(self.journal.path), False

    def close(self) -> None:
        self._stop_workers()
        self.start_spares([])

    def _has_room(self, size: int) -> bool:
        return size + sum(sum(model.sizes.values()) for model in self.models.values()) <= MOST_BYTES

    def _stop_workers(self) -> None:
        workers, self._workers, self.models = self._workers, {}, {}
        for worker in workers.values():
            worker.stop()
