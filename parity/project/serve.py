"""The worker process: run Keras jobs, ahead of the main process where memory allows.

The main thread does all of the Keras work, one result at a time. One thread reads
requests, so that the process ends with its parent whatever the model is doing, and
one writes results, so that work goes on while the main process is too busy to read.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import sys
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from threading import Thread, Timer
from typing import Any, BinaryIO

from parity.blame import ending
from parity.errors import CannotCheck
from parity.project.imports import hidden
from parity.project.keras_job import KerasJob, import_keras
from parity.project.messages import pickled
from parity.project.pair import Pair
from parity.project.worker import SECONDS_TO_EXIT, SettingsChanged

AHEAD_BYTES = 128 * 2**20  # work that nobody has asked for yet stops once this much is waiting
# TensorFlow and Keras 3 import these where they are installed, for features that a check never uses.
_OPTIONAL = ("scipy", "pandas", "sklearn", "matplotlib", "jax", "IPython", "pydot")


@dataclass
class Stream:
    """The results of one method of one job, which are made one at a time."""

    number: int
    job: KerasJob
    results: Iterator[Any]
    owed: int = 0  # results that were asked for and are not made yet
    waiting: deque[int] = field(default_factory=deque)  # the sizes of those made and not asked for yet
    ended: bool = False


class Schedule:
    """Decides what to work on. Each request from the main process names one of the methods `open` to `drop`."""

    def __init__(self) -> None:
        self._jobs: dict[int, KerasJob] = {}
        self._streams: dict[int, Stream] = {}

    def open(self, job: int, pair: Pair, data: bytes) -> None:
        self._jobs[job] = KerasJob(pair, data)

    def keep_journal(self, path: Path) -> None:
        from parity.project.journal_writer import keep_journal

        keep_journal(path)

    def close(self, job: int) -> None:
        closing = self._jobs.pop(job)
        self._streams = {number: stream for number, stream in self._streams.items() if stream.job is not closing}
        closing.close()

    def start(self, number: int, job: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._streams[number] = Stream(number, self._jobs[job], getattr(self._jobs[job], method)(*arguments))

    def take(self, number: int) -> None:
        stream = self._streams[number]
        if stream.waiting:
            stream.waiting.popleft()
        else:
            stream.owed += 1

    def drop(self, number: int) -> None:
        self._streams.pop(number, None)

    def next_stream(self) -> Stream | None:
        unfinished = [stream for stream in self._streams.values() if not stream.ended]
        for stream in unfinished:
            if stream.owed:
                return stream
        waiting = sum(sum(stream.waiting) for stream in self._streams.values())
        if unfinished and waiting < AHEAD_BYTES and not any(job.takes_turns for job in self._jobs.values()):
            return unfinished[0]
        return None

    def advance(self, stream: Stream) -> list[memoryview]:
        """Make one result, and return the bytes to send."""
        try:
            with ending("The Keras side"), stream.job.turn():
                for value in stream.results:
                    chunks = pickled((stream.number, "value", value))
                    break
                else:
                    stream.ended, chunks = True, pickled((stream.number, "end", None))
        except CannotCheck as error:
            kind = "settings changed" if isinstance(error, SettingsChanged) else "error"
            stream.ended, chunks = True, pickled((stream.number, kind, str(error)))
        if stream.owed:
            stream.owed -= 1
        else:
            stream.waiting.append(sum(chunk.nbytes for chunk in chunks))
        return chunks


def main(*, is_same_interpreter: bool) -> None:
    """Another interpreter may have Keras 2, which refuses data frames if pandas was hidden, so it hides nothing."""
    incoming, outgoing = _take_pipes()
    requests: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
    results: SimpleQueue[list[memoryview]] = SimpleQueue()
    Thread(target=_read, args=(incoming, requests), daemon=True).start()
    Thread(target=_write, args=(results, outgoing), daemon=True).start()
    schedule = Schedule()
    try:
        with suppress(Exception), hidden(_OPTIONAL if is_same_interpreter else ()):  # each pair reports a failure
            import_keras()
        outgoing.writelines(pickled((None, "ready", None)))  # not queued, so it arrives even if a model crashes
        outgoing.flush()
        while True:
            stream = schedule.next_stream()
            if stream is not None and requests.empty():
                results.put(schedule.advance(stream))
            else:
                request, *arguments = requests.get()
                getattr(schedule, request)(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(2)  # an orderly exit would wait for the model's threads, and the main process for us


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Move the pipes out of the model's way: it reads nothing, and what it prints goes to standard error."""
    incoming, outgoing = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if sys.platform != "win32":
        # A forked child that kept the pipe open would hide this process's death.
        os.register_at_fork(after_in_child=lambda: os.dup2(2, outgoing, inheritable=False))
    return open(incoming, "rb"), open(outgoing, "wb")


def _read(pipe: BinaryIO, requests: SimpleQueue[tuple[Any, ...]]) -> None:
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        _exit()


def _write(results: SimpleQueue[list[memoryview]], pipe: BinaryIO) -> None:
    with suppress(OSError):  # the main process has gone, which the reader sees too
        while True:
            pipe.writelines(results.get())
            pipe.flush()


def _exit() -> None:
    """Run the exit handlers, which remove temporary files, but skip the slow teardown of TensorFlow."""
    try:
        Timer(SECONDS_TO_EXIT, _die).start()  # a handler may wait for ever, and the parent may be gone
        sys.stderr.flush()
        atexit._run_exitfuncs()
    finally:
        _die()


def _die() -> None:
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # this process, and whatever the model started
    os._exit(0)
