"""Check, record and convert pairs. Keras runs in one worker process, and PyTorch in this one.

This module is light to import, so the worker is loading TensorFlow before PyTorch is touched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from parity.atomic import atomic_path
from parity.errors import CannotCheck
from parity.pairs.imports import collector_paused
from parity.pairs.outputs import converted_from
from parity.pairs.pair import Pair
from parity.pairs.readiness import require_keras, require_ready
from parity.pairs.remote import RemoteRecording
from parity.pairs.user_code import blaming
from parity.pairs.worker import Worker
from parity.report.data import Report

if TYPE_CHECKING:
    from parity.checks.engine import Outcome
    from parity.recording.data import Recording


class Runner:
    """Owns the worker, which starts when a Keras model is first needed and ends with the `with` block."""

    def __init__(self, progress: Callable[[str], None] = lambda text: None) -> None:
        self._progress = progress
        self._worker: Worker | None = None
        self._queued: dict[Pair, RemoteRecording] = {}

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_worker()

    def check(self, pair: Pair) -> Report:
        """The pair's report. Whatever goes wrong is its verdict "error"."""
        return self.check_all([pair])[0]

    def check_all(self, pairs: Sequence[Pair]) -> list[Report]:
        """Like `check`, with the worker recording later pairs while earlier ones are compared."""
        reports = []
        for position, pair in enumerate(pairs):
            if not self._queued:
                self._queue(pairs[position:])
            others_queued = bool(self._queued.keys() - {pair})
            worker = self._worker
            report = self._judge(pair)
            if worker and worker.died and others_queued:  # it may have died of a later pair, so try this one alone
                report = self._judge(pair)
            reports.append(report)
        return reports

    def convert(self, pair: Pair, path: Path) -> Report:
        """Check with the weights going towards the side that `path` is for, and write them only after a match."""
        return self._judge(replace(pair, weights=converted_from(path)), path)

    def record(self, pair: Pair, path: Path) -> None:
        """Write the Keras side to a file, or raise `CannotCheck`."""
        require_keras(pair)
        with blaming("Recording"), self._remote(replace(pair, weights="keras")) as recording:
            self._progress(f"{pair.name}: recording")
            from parity.recording.file import write

            write(recording, path)

    def _judge(self, pair: Pair, output: Path | None = None) -> Report:
        try:
            require_ready(pair)
            with blaming("The check"), ExitStack() as scope:
                remote = None if pair.recorded else scope.enter_context(self._remote(pair))
                outcome = self._compare(pair, remote, scope)
                if output and outcome.report.ok:
                    self._progress(f"{pair.name}: writing {output.name}")
                    _write_weights(outcome, remote, output)
                return outcome.report
        except CannotCheck as error:
            return Report(pair.name, "error", pair.whose_weights, reason=str(error))

    def _compare(self, pair: Pair, remote: RemoteRecording | None, scope: ExitStack) -> Outcome:
        def progress(text: str) -> None:
            self._progress(f"{pair.name}: {text}")

        recording = remote or _read(pair)
        progress("loading the PyTorch model")
        with collector_paused():
            from parity.pairs.torch_job import TorchJob
        job = TorchJob(pair, scope)
        if remote is None:
            return job.compare(recording, None, progress)
        progress("loading the Keras model")
        return job.compare(remote, remote.opening.parameters, progress)

    def _queue(self, pairs: Sequence[Pair]) -> None:
        for pair in pairs:
            with suppress(CannotCheck):  # reported when its turn comes
                require_ready(pair)
                if not pair.recorded and pair not in self._queued:
                    self._queued[pair] = self._open(pair)

    def _open(self, pair: Pair) -> RemoteRecording:
        self._worker = self._worker or Worker()
        return RemoteRecording(self._worker, pair)

    @contextmanager
    def _remote(self, pair: Pair) -> Iterator[RemoteRecording]:
        try:
            with closing(self._queued.pop(pair) if pair in self._queued else self._open(pair)) as recording:
                yield recording
        except KeyboardInterrupt:  # a message may be half read
            self._stop_worker()
            raise
        finally:
            if self._worker and self._worker.died:
                self._stop_worker()

    def _stop_worker(self) -> None:
        worker, self._worker, self._queued = self._worker, None, {}
        if worker:
            worker.stop()


def _read(pair: Pair) -> Recording:
    from parity.recording.file import read

    assert pair.recorded is not None
    recording = read(pair.recorded)
    if pair.seed not in (0, recording.outline.seed):
        raise CannotCheck(
            f"{pair.recorded.name} was recorded with seed {recording.outline.seed}. "
            f"Record it again to use seed {pair.seed}."
        )
    return recording


def _write_weights(outcome: Outcome, remote: RemoteRecording | None, path: Path) -> None:
    from parity.torch_side.files import save_weights

    with atomic_path(path) as temporary:
        if remote and converted_from(path) == "torch":
            remote.save(outcome.keras_weights(), temporary.absolute())
        else:
            save_weights(outcome.torch_state(), temporary)
