"""Start, talk to and stop the process that runs Keras. `serve.py` is its other end.

Work is asked for as numbered streams, each the results of one method of one job.
The worker may fill streams before they are read, so results are sorted here as they arrive.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from parity.errors import CannotCheck, shown, summary
from parity.project import interpreter
from parity.project.messages import pickled
from parity.project.pair import Pair

SECONDS_TO_EXIT = 2
_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_NUM_INTEROP_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # idle threads that spin take the cores that PyTorch needs
    # Give a pass's memory back to the system, so that the replay can have it. oneDNN and glibc would each keep it.
    "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**18),
    "MALLOC_TRIM_THRESHOLD_": str(2**25),
}
_FIXED = {
    "KERAS_BACKEND": "tensorflow",
    "CUDA_VISIBLE_DEVICES": "-1",  # the GPU is PyTorch's, and TensorFlow would take all of its memory
}


class SettingsChanged(CannotCheck):
    """Another pair has changed the worker's global state, so this pair needs a new worker."""


def how_it_ended(status: int) -> str:
    return f"with exit status {status}" if status >= 0 else f"of signal {-status} ({signal.strsignal(-status)})"


class Worker:
    def __init__(self, python: Path | None = None) -> None:
        """Starts it in the interpreter `python`, by default this process's."""
        self._python = shown(python or sys.executable)
        try:
            self._process = subprocess.Popen(
                interpreter.command(python),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**_DEFAULTS, **interpreter.variables(python), **_FIXED},
                start_new_session=True,  # Ctrl-C is ours to handle, and whatever the model starts can be ended with it
            )
        except OSError as error:
            raise CannotCheck(f"{self._python} cannot be started: {summary(error)}") from error
        assert self._process.stdin and self._process.stdout
        self._requests, self._results = self._process.stdin, self._process.stdout
        self._numbers = count()
        self._arrived: dict[int, deque[tuple[str, Any]]] = {}
        self._version: tuple[int, int] | None = None  # of its Python, once it has said
        self._ready = False  # it has imported the frameworks
        self.jobs = 0
        self.died = False

    def open(self, pair: Pair, data: dict[str, Any]) -> int:
        """Queue a job for the Keras side of a pair. `data` has the inputs or targets that it cannot read itself."""
        job = next(self._numbers)
        self.jobs += 1
        self._send("open", job, pair, b"".join(pickled(data)))  # it may not have imported NumPy yet
        return job

    def keep_journal(self, path: Path) -> None:
        """Have it note in this file every file that it opens from now on."""
        self._send("keep_journal", path)

    def close(self, job: int) -> None:
        self._send("close", job)

    def start(self, job: int, method: str, *arguments: Any) -> int:
        stream = next(self._numbers)
        self._arrived[stream] = deque()
        self._send("start", stream, job, method, arguments)
        return stream

    def read(self, stream: int) -> Generator[Any, None, None]:
        try:
            while True:
                self._send("take", stream)
                kind, value = self._next(stream)
                if kind == "end":
                    return
                if kind == "settings changed":
                    self.died = True
                    self.stop()
                if kind != "value":
                    raise CannotCheck(value)
                yield value
                del value  # a pass can be large, so it is not kept while the next is made
        finally:
            self.drop(stream)

    def drop(self, stream: int) -> None:
        if self._arrived.pop(stream, None) is not None:
            self._send("drop", stream)

    def stop(self) -> None:
        """End the process and all that it started. It ends itself when its requests do, even if we are killed."""
        if self._results.closed:
            return
        try:
            with suppress(OSError):
                self._requests.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SECONDS_TO_EXIT)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform != "win32":
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
            self._results.close()

    def _send(self, *request: Any) -> None:
        if not self._requests.closed:
            with suppress(OSError):  # if it has died, the next read finds out how
                self._requests.writelines(pickled(request))
                self._requests.flush()

    def _next(self, stream: int) -> tuple[str, Any]:
        while not self._arrived[stream]:
            if self.died:
                raise CannotCheck(self._cause_of_death())
            try:
                self._version = self._version or interpreter.greeting(self._results)
                number, kind, value = pickle.load(self._results)
            except (EOFError, pickle.UnpicklingError):
                self.died = True
                self.stop()
            else:
                self._ready = True
                if number in self._arrived:
                    self._arrived[number].append((kind, value))
        return self._arrived[stream].popleft()

    def _cause_of_death(self) -> str:
        status = self._process.returncode
        how = how_it_ended(status)
        hint = " The usual cause is running out of memory." if status < 0 and -status == signal.SIGKILL else ""
        if self._version is None:
            return f"{self._python} does not run as a Python interpreter: it ended {how}."
        if self._version < interpreter.OLDEST_PYTHON:
            return (
                f"{self._python} is Python {self._version[0]}.{self._version[1]}, and the Keras side needs 3.8 or "
                'later. Save the model there with model.save("model.h5"), and check that file in a newer environment.'
            )
        if self._ready:
            return f"The worker process that runs Keras died {how}.{hint}"
        return (
            f"TensorFlow is installed, but fails to import: the process died {how}.{hint}\n"
            f'`{self._python} -c "import tensorflow, keras"` shows the whole error.'
        )
