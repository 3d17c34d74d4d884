"""The workers of one run, one for each interpreter, and the pairs that they have been given ahead of their turn."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from parity.errors import CannotCheck
from parity.project.data import read_for_worker
from parity.project.interpreter import interpreter_of
from parity.project.pair import Pair
from parity.project.readiness import require_ready
from parity.project.remote import RemoteRecording
from parity.project.worker import Worker

T = TypeVar("T")


class WorkerPool:
    def __init__(self, new_worker: Callable[[Path | None], Worker]) -> None:
        self._new_worker = new_worker
        self._workers: dict[Path | None, Worker] = {}  # by interpreter
        self._queued: dict[Pair, RemoteRecording] = {}

    def worker(self, pair: Pair) -> Worker:
        """The worker for this pair's interpreter, which is started if need be."""
        if (python := interpreter_of(pair)) not in self._workers:
            self._workers[python] = self._new_worker(python)
        return self._workers[python]

    def queue(self, pairs: Sequence[Pair]) -> None:
        """Have the workers start on these pairs, unless they are still at work on an earlier list."""
        if self._queued:
            return
        for pair in pairs:
            with suppress(CannotCheck):  # reported when its turn comes
                require_ready(pair)
                if not pair.recorded and pair not in self._queued:
                    self._queued[pair] = self._open(pair)

    @contextmanager
    def recording(self, pair: Pair) -> Iterator[RemoteRecording]:
        try:
            with closing(self._queued.pop(pair) if pair in self._queued else self._open(pair)) as recording:
                yield recording
        except KeyboardInterrupt:  # a message may be half read
            self.stop()
            raise
        finally:
            if any(worker.died for worker in self._workers.values()):
                self.stop()

    def retried(self, work: Callable[..., T], pair: Pair, *arguments: object) -> T:
        """Do the work, and do it again in a new worker if the shared one was lost, perhaps through another pair."""
        worker = self._workers.get(interpreter_of(pair))
        try:
            return work(pair, *arguments)
        except CannotCheck:
            if not (worker and worker.died and worker.jobs > 1):
                raise
        return work(pair, *arguments)

    def stop(self) -> None:
        workers, self._workers, self._queued = self._workers, {}, {}
        for worker in workers.values():
            worker.stop()

    def _open(self, pair: Pair) -> RemoteRecording:
        return RemoteRecording(self.worker(pair), pair, read_for_worker(pair))
