"""Wall time and peak memory of whole processes."""

import re
import statistics
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

Command = Sequence[str | Path]


def side_by_side(commands: Mapping[str, Command], folder: Path, rounds: int) -> dict[str, float]:
    """Median seconds. The commands take turns, so a slow minute slows them all. The first round only warms the disk."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def after_saves(command: Command, folder: Path, file: Path, rounds: int) -> float:
    """Median seconds from an edit of the file to the verdict of a command that watches it."""
    source, times = file.read_text(), []
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            _await_match(process.stdout)
            time.sleep(3)  # as long as a person takes to edit, in which the spare worker starts
            for number in range(rounds):
                time.sleep(0.5)
                start = time.perf_counter()
                file.write_text(f"{source}\nEDITS = {number}\n")
                _await_match(process.stdout)
                times.append(time.perf_counter() - start)
        finally:
            process.terminate()
            process.communicate()
    return statistics.median(times)


def _await_match(lines: Iterable[str]) -> None:
    report = "".join(takewhile(lambda line: not line.startswith("Watching"), lines))
    if not re.search(r"\bmatch\W*$", report, re.MULTILINE):
        raise RuntimeError(f"The verdict is not a match:\n{report}")


def with_memory(command: Command, folder: Path) -> tuple[float, int]:
    """Seconds, and the most bytes that the process and its children held at once."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(part.memory_info().rss for part in [process, *process.children(recursive=True)]))
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak
