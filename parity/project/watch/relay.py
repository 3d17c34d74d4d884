"""Stand in for the worker in a forked check, so that the runner does just what it does in a cold one."""

import hashlib
from collections.abc import Callable, Generator
from itertools import count
from typing import Any

from parity.errors import CannotCheck
from parity.project.messages import pickled
from parity.project.pair import Pair
from parity.project.watch.kept import KeptModel, Question

_numbers = count()


class Relay:
    """Has the methods of `Worker`. It reads kept answers from the memory that it inherited, and asks for the rest."""

    def __init__(self, models: dict[Pair, KeptModel], ask: Callable[..., tuple[str, Any]]) -> None:
        self._models, self._ask = models, ask
        self._pairs: dict[int, Pair] = {}  # by job
        self._probe_arguments: dict[int, tuple[Any, ...]] = {}
        self._streams: dict[int, tuple[int, str, tuple[Any, ...]]] = {}
        self.jobs = len(models)  # a worker that has died since the last check must not fail this one
        self.died = False

    def open(self, pair: Pair, data: dict[str, Any]) -> int:
        self.jobs += 1
        if pair not in self._models:
            self._reply("open", pair, data)
        self._pairs[job := next(_numbers)] = pair
        return job

    def close(self, job: int) -> None:
        self._ask("close", self._pairs.pop(job))

    def start(self, job: int, method: str, *arguments: Any) -> int:
        self._streams[stream := next(_numbers)] = job, method, arguments
        return stream

    def read(self, stream: int) -> Generator[Any, None, None]:
        job, method, arguments = self._streams.pop(stream)
        if method == "probes":
            self._probe_arguments[job] = arguments
        probe_arguments = self._probe_arguments.get(job) if method == "aimed" else None
        digest = hashlib.sha256()
        for chunk in pickled((arguments, probe_arguments)):
            digest.update(chunk)
        pair, question = self._pairs[job], Question(method, digest.digest(), arguments, probe_arguments)
        if pair in self._models and question in self._models[pair].answers:
            yield from self._models[pair].answers.pop(question)  # only once, since the reader may change a pass
            return
        self._reply("start", stream, pair, question)
        while values := self._reply("take", stream):
            yield values.pop()

    def drop(self, stream: int) -> None:
        self._streams.pop(stream, None)

    def stop(self) -> None:
        """The real worker outlives the check."""

    def _reply(self, *request: Any) -> Any:
        kind, value = self._ask(*request)
        if kind == "died":
            self.died = True
            self._models.clear()  # answers from two builds of a model must not meet
        if kind != "value":
            raise CannotCheck(value)
        return value
