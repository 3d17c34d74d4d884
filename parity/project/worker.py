"""Start, talk to and stop the process that runs Keras. `serve.py` is its other end.

Work is asked for as numbered streams, each the results of one method of one job.
The worker may fill streams before they are read, so results are sorted here as they arrive.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from itertools import count
from typing import Any

from parity.errors import CannotCheck
from parity.project.pair import Pair

_START = "import sys; sys.path[:] = sys.argv[1:]; from parity.project.serve import main; main()"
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


class Spoiled(CannotCheck):
    """Another pair has changed the worker's global state, so this pair needs a new worker."""


class Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_DEFAULTS | dict(os.environ) | _FIXED,
            start_new_session=True,  # Ctrl-C is ours to handle, and whatever the model starts can be ended with it
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._results = self._process.stdin, self._process.stdout
        self._numbers = count()
        self._arrived: dict[int, deque[tuple[str, Any]]] = {}
        self._ready = False  # it has imported the frameworks
        self.jobs = 0
        self.died = False

    def open(self, pair: Pair) -> int:
        """Queue a job for the Keras side of a pair."""
        job = next(self._numbers)
        self.jobs += 1
        self._send("open", job, pair)
        return job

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
                if kind == "spoiled":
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
                pickle.dump(request, self._requests, protocol=5)
                self._requests.flush()

    def _next(self, stream: int) -> tuple[str, Any]:
        while not self._arrived[stream]:
            if self.died:
                raise CannotCheck(_cause_of_death(self._process.returncode, self._ready))
            try:
                number, kind, value = pickle.load(self._results)
            except (EOFError, pickle.UnpicklingError):
                self.died = True
                self.stop()
            else:
                self._ready = True
                if number in self._arrived:
                    self._arrived[number].append((kind, value))
        return self._arrived[stream].popleft()


def _cause_of_death(status: int, ready: bool) -> str:
    how = f"with exit status {status}" if status >= 0 else f"of signal {-status} ({signal.strsignal(-status)})"
    hint = " The usual cause is running out of memory." if status < 0 and -status == signal.SIGKILL else ""
    if ready:
        return f"The worker process that runs Keras died {how}.{hint}"
    return (
        f"TensorFlow is installed, but fails to import: the process died {how}.{hint}\n"
        '`python -c "import tensorflow, keras"` shows the whole error.'
    )
