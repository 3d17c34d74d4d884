"""Wall time and peak memory of whole processes."""

import statistics
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
