"""Check, port, record and convert pairs. Keras runs in one worker process, and PyTorch in this one.

This module is light to import, so the worker is loading TensorFlow before PyTorch is touched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from parity import frameworks
from parity.atomic import atomic_path
from parity.blame import ending
from parity.errors import CannotCheck, shown
from parity.project.imports import collector_paused
from parity.project.journal import Journal
from parity.project.outputs import converted_from, require_writable
from parity.project.pair import Pair, as_saved
from parity.project.readiness import require_keras, require_keras_side, require_ready
from parity.project.remote import RemoteRecording
from parity.project.specs import Code, resolve
from parity.project.worker import Worker
from parity.project.worker_pool import WorkerPool
from parity.report.report import Report
from parity.report.wording import WHOSE, relative
from parity.source.edits.checked import Checked, Mended

if TYPE_CHECKING:
    from parity.checks.engine import Outcome
    from parity.project.torch_job import TorchJob
    from parity.recomputing.files import Recomputed
    from parity.source.port.request import Ported, Request


class Runner:
    """Its workers start when a Keras model is first needed, and end with the `with` block."""

    def __init__(
        self, progress: Callable[[str], None] = lambda text: None, new_worker: Callable[[Path | None], Worker] = Worker
    ) -> None:
        self._progress = progress
        self._workers = WorkerPool(new_worker)

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *exception: object) -> None:
        self._workers.stop()

    def check(self, pair: Pair) -> Report:
        """The pair's report. Whatever goes wrong is its verdict "error"."""
        return self.check_all([pair])[0]

    def check_all(self, pairs: Sequence[Pair]) -> list[Report]:
        """Like `check`, with the worker recording later pairs while earlier ones are compared."""
        return [self._confirmed(pair, result) for pair, result in zip(pairs, self._results(pairs), strict=True)]

    def mend(self, pairs: Sequence[Pair]) -> Mended:
        """Check, and find the edits that mend the ports. No file is written."""
        pairs = as_saved(pairs)
        results = list(self._results(pairs))
        frameworks.require("torch")
        from parity.project import mending

        return mending.mend(pairs, results, self._result)

    def _results(self, pairs: Sequence[Pair]) -> Iterator[Checked]:
        for position, pair in enumerate(pairs):
            self._workers.queue(pairs[position:])
            yield self._result(pair)

    def _result(self, pair: Pair) -> Checked:
        try:
            return self._workers.retried(self._judge, pair)
        except CannotCheck as error:
            return Checked(unchecked(pair, error))

    def _confirmed(self, pair: Pair, checked: Checked) -> Report:
        """The report, with a Keras port's fixes tried. Those for a PyTorch port were tried during the check."""
        if pair.reference_side == "keras" or not checked.report.findings:
            return checked.report
        from parity.project import mending

        return mending.confirmed(pair, checked, self._result)

    def convert(self, pair: Pair, path: Path, *, force: bool = False) -> Report:
        """Check with the weights going towards the side that `path` is for, and write them only after a match.

        Weights that may be untrained replace an existing file only with `force`.
        """
        path = path.absolute()
        pair = replace(pair.preferring_model(), weights=converted_from(path))
        try:
            require_ready(pair)
            why_untrained = self._why_untrained(pair) if path.exists() and not force else None
            report = self._confirmed(pair, self._workers.retried(self._judge, pair, None if why_untrained else path))
            if why_untrained and report.ok:
                raise CannotCheck(f"{shown(path)} exists, and {why_untrained}, or add --force to replace the file.")
            return report
        except CannotCheck as error:
            return unchecked(pair, error)

    def record(self, pair: Pair, path: Path) -> bool:
        """Write the Keras side to a file, or raise `CannotCheck`. False means that the file was up to date."""
        require_keras(pair)
        require_writable([path], pair.files())
        pair = replace(pair, weights="keras", reference=pair.reference_side)
        return self._workers.retried(self._record, pair, path.absolute())

    def port(self, pair: Pair, request: Request) -> Ported:
        """Write the pair's PyTorch side and check it, or raise `CannotCheck`."""
        pair = replace(pair.preferring_model(), weights="own", reference="keras")
        require_keras_side(pair)
        with ending("Porting"), ExitStack() as scope:
            recording = _read_recording(pair) if pair.recorded else scope.enter_context(self._workers.recording(pair))
            with collector_paused():
                frameworks.require("torch")
                from parity.source.port.porting import port
            return port(recording, request, lambda text: self._progress(f"{pair.name}: {text}"))

    def _record(self, pair: Pair, path: Path) -> bool:
        with ending("Recording"), TemporaryDirectory() as folder:
            journal = Journal(Path(folder, "journal"))
            self._workers.worker(pair).keep_journal(journal.path)
            with self._workers.recording(pair) as recording:
                self._progress(f"{pair.name}: recording")
                from parity.project.sources import sources_of
                from parity.recomputing.files import write

                _ = recording.outline  # by now its code has read what it needs
                journal.catch_up()
                return write(recording, path, sources_of(pair, journal.read.keys() - journal.written))

    def _judge(self, pair: Pair, output: Path | None = None) -> Checked:
        """Check the pair, and after a match write the converted weights to `output`."""
        require_ready(pair)
        with ending("The check"), ExitStack() as scope:
            remote = None if pair.recorded else scope.enter_context(self._workers.recording(pair))
            job, outcome = self._compare(pair, remote, scope)
            if output and outcome.report.ok:
                self._progress(f"{pair.name}: writing {output.name}")
                _write_weights(outcome, remote, output)
            checked = job.finished(outcome, remote.loaded if remote else None)
        file = relative(str(pair.recorded)) if pair.recorded else None
        return replace(checked, report=replace(checked.report, recording=file))

    def _compare(self, pair: Pair, remote: RemoteRecording | None, scope: ExitStack) -> tuple[TorchJob, Outcome]:
        def progress(text: str) -> None:
            self._progress(f"{pair.name}: {text}")

        recording = remote or _read_recording(pair)
        progress("loading the PyTorch model")
        job = _torch_job(pair, scope)
        if remote is None:
            return job, job.compare(recording, None, progress)
        progress("loading the Keras model")
        return job, job.compare(remote, remote.loaded.parameters, progress)

    def _why_untrained(self, pair: Pair) -> str | None:
        """Why the weights to convert may be untrained, and what to do about it. None if they look trained."""
        if pair.recorded:
            from parity.project.sources import has_weights_from_code

            if has_weights_from_code(_read_recording(pair).sources):
                return (
                    f"{pair.recorded.name} was recorded from code with no weights file, so its weights may be "
                    "untrained. Record it with --keras-weights"
                )
        elif self._changes_with_seed(pair):
            return (
                f"{WHOSE[pair.whose_weights]} change with the seed, so they are not trained ones. "
                f"Give the trained weights with --{pair.weights}-weights"
            )
        return None

    def _changes_with_seed(self, pair: Pair) -> bool:
        """Code may load its own weights, so it is run to find out."""
        if pair.weights == "torch":
            from_file = bool(pair.torch_weights)
        else:
            from_file = bool(pair.keras_weights) or not isinstance(resolve(pair.keras or "", pair.root), Code)
        if from_file:
            return False
        self._progress(f"{pair.name}: building with two seeds")
        return len({self._workers.retried(self._weights_digest, replace(pair, seed=seed)) for seed in (0, 1)}) > 1

    def _weights_digest(self, pair: Pair) -> bytes:
        with ending("The check"), ExitStack() as scope:
            if pair.weights == "torch":
                return _torch_job(pair, scope).weights_digest()
            return scope.enter_context(self._workers.recording(pair)).weights_digest()


def unchecked(pair: Pair, error: Exception) -> Report:
    return Report(pair.name, "error", pair.whose_weights, reason=str(error), reference=pair.reference_side)


def _torch_job(pair: Pair, scope: ExitStack) -> TorchJob:
    with collector_paused():
        frameworks.require("torch")
        from parity.project.torch_job import TorchJob
    return TorchJob(pair, scope)


def _read_recording(pair: Pair) -> Recomputed:
    from parity.project.sources import require_fresh
    from parity.recomputing.files import Recomputed
    from parity.recording.file import read

    assert pair.recorded is not None
    recording = read(pair.recorded)
    require_fresh(pair, recording.sources)
    if pair.seed not in (0, recording.outline.seed):
        raise CannotCheck(
            f"{pair.recorded.name} was recorded with seed {recording.outline.seed}. "
            f"Record it again to use seed {pair.seed}."
        )
    return Recomputed(recording)


def _write_weights(outcome: Outcome, remote: RemoteRecording | None, path: Path) -> None:
    from parity.torch_side.files import save_weights

    with atomic_path(path) as temporary:
        if remote and converted_from(path) == "torch":
            remote.save(outcome.keras_weights(), temporary)
        else:
            save_weights(outcome.torch_state(), temporary)
