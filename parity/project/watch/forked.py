"""Run one check in a copy of this process, which starts with PyTorch imported and takes all that it changes with it."""

import atexit
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO, NoReturn, cast

from parity.errors import CannotCheck
from parity.project.imports import collector_paused
from parity.project.journal import Journal
from parity.project.journal_writer import keep_journal
from parity.project.messages import pickled
from parity.project.pair import Pair
from parity.project.runner import Runner, unchecked
from parity.project.watch.kept import KeptKeras, Question
from parity.project.watch.relay import Relay
from parity.project.worker import Worker, how_it_ended
from parity.report.report import Report

# Only these are imported ahead. Any other package may change PyTorch, and the next save may no longer import it.
_SAFE_TO_IMPORT = ("parity", "torch", "numpy")


def import_ahead(modules: Sequence[str]) -> None:
    """Import here what each check would otherwise import again."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # the usual look for a GPU spoils it for a fork
    with collector_paused():
        for name in modules:
            if name not in sys.modules and name.partition(".")[0] in _SAFE_TO_IMPORT:
                with suppress(Exception):  # the check reports it
                    import_module(name)


class ForkedCheck:
    """The watcher's end of a check. Each request from the copy names one of the methods `open` to `finish`."""

    def __init__(self, pairs: Sequence[Pair], keras: KeptKeras, journal: Journal, show: Callable[[str], None]) -> None:
        self._pairs, self._keras, self.show = pairs, keras, show
        self._streams: dict[int, tuple[Pair, Generator[Any, None, None]]] = {}
        self._reports: list[Report] | None = None
        self.modules: list[str] = []  # those that the check had imported at its end
        (requests, asking), (hearing, replies) = os.pipe(), os.pipe()
        sys.stdout.flush()
        watcher, self._process = os.getpid(), os.fork()
        if not self._process:
            _check(pairs, keras, journal, watcher, asking, hearing)
        os.close(asking)
        os.close(hearing)
        self._requests, self._replies = open(requests, "rb"), open(replies, "wb")  # noqa: SIM115
        self._status: int | None = None

    def reports(self) -> list[Report]:
        with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):
            while self._reports is None:
                request, *arguments = pickle.load(self._requests)
                try:
                    reply = "value", getattr(self, request)(*arguments)
                except CannotCheck as error:
                    reply = "died" if self._keras.failed() else "error", str(error)
                _send(self._replies, reply)
        if self._reports is not None:
            return self._reports
        death = CannotCheck(f"The process that runs PyTorch died {how_it_ended(self.end())}.")
        return [unchecked(pair, death) for pair in self._pairs]

    def kill(self) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self._process, signal.SIGKILL)

    def end(self) -> int:
        """Leave nothing of the copy behind, and return its exit status."""
        if self._status is None:
            self.kill()
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._process, 0)[1])
        for pair in {pair for pair, _ in self._streams.values()}:
            self.close(pair)
        self._requests.close()
        with suppress(BrokenPipeError):
            self._replies.close()
        return self._status

    def open(self, pair: Pair, data: dict[str, Any]) -> None:
        self._keras.open(pair, data)

    def close(self, pair: Pair) -> None:
        for stream in [stream for stream, (owner, _) in self._streams.items() if owner == pair]:
            self._streams.pop(stream)[1].close()
        self._keras.release(pair)

    def start(self, stream: int, pair: Pair, question: Question) -> None:
        self._streams[stream] = pair, self._keras.answer(pair, question)

    def take(self, stream: int) -> list[Any]:
        """The next value, or none at the end."""
        return next(([value] for value in self._streams[stream][1]), [])

    def finish(self, reports: list[Report], modules: list[str]) -> None:
        self._reports, self.modules = reports, modules


def _check(pairs: Sequence[Pair], keras: KeptKeras, journal: Journal, watcher: int, *pipes: int) -> NoReturn:
    try:
        requests, replies = open(pipes[0], "wb"), open(pipes[1], "rb")  # noqa: SIM115
        # A process that the model forks would keep the pipe open, and hide this one's death.
        os.register_at_fork(after_in_child=lambda: os.dup2(2, pipes[0], inheritable=False))
        threading.Thread(target=_end_with, args=(watcher,), daemon=True).start()
        keep_journal(journal.path)

        def ask(*request: Any) -> Any:
            _send(requests, request)
            return pickle.load(replies)

        with Runner(lambda text: ask("show", text), lambda _: cast(Worker, Relay(keras.models, ask))) as runner:
            reports = runner.check_all(pairs)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        ask("finish", reports, list(sys.modules))
    except Exception as error:
        print(f"parity: {error if isinstance(error, CannotCheck) else repr(error)}", file=sys.stderr)
    finally:
        os._exit(2)


def _end_with(watcher: int) -> NoReturn:
    """The watcher may be killed while a model is stuck, and the worker lives as long as this copy holds its pipe."""
    while os.getppid() == watcher:
        time.sleep(0.5)
    os._exit(2)


def _send(pipe: BinaryIO, message: Any) -> None:
    pipe.writelines(pickled(message))
    pipe.flush()
