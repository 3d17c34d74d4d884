"""Run the loop of `--fix` on pairs. Nothing is written: the result says what each file should hold."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from parity.blame import ending
from parity.errors import CannotCheck
from parity.project.pair import Pair, as_saved
from parity.project.torch_job import TorchJob
from parity.recording.data import Recording
from parity.report.report import Report
from parity.source.edits import loop
from parity.source.edits.checked import Checked, Mended
from parity.source.edits.loop import Texts


def mend_port(file: Path, recording: Recording, name: str = "build", **settings: Any) -> Mended:
    """Mend the PyTorch port `file:name` in this process, against a recording. `settings` are those of a `Pair`."""

    def check(pair: Pair) -> Checked:
        try:
            with ending("The check"), ExitStack() as scope:
                job = TorchJob(pair, scope)
                return job.finished(job.compare(recording, None, lambda _: None), None)
        except CannotCheck as error:
            return Checked(Report(pair.name, "error", reason=str(error)))

    pair = as_saved([Pair(file.stem, file.absolute().parent, torch=f"{file.absolute()}:{name}", **settings)])[0]
    return mend([pair], [check(pair)], check)


def mend(pairs: Sequence[Pair], first: Sequence[Checked], check: Callable[[Pair], Checked]) -> Mended:
    """`first` has the pairs' results so far."""
    return loop.mend([partial(_with_texts, check, pair) for pair in pairs], dict(pairs[0].unsaved), first)


def confirmed(pair: Pair, checked: Checked, check: Callable[[Pair], Checked]) -> Report:
    """Try the fixes for a Keras port, each by recording the edited model."""
    return loop.confirmed_in_source(checked, partial(_with_texts, check, pair), dict(pair.unsaved))


def _with_texts(check: Callable[[Pair], Checked], pair: Pair, texts: Texts) -> Checked:
    return check(replace(pair, unsaved=tuple(texts.items())))
