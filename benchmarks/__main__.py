"""Measure every row of docs/performance.md in one run, or the groups that are named."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from prettytable import PrettyTable, TableStyle

from benchmarks.measure import side_by_side, with_memory

ROOT = Path(__file__).parent.parent
PARITY = [sys.executable, "-m", "parity"]
MIXERS = {
    "S/32": (19_104_624, "224, 32, 8, 512, 256, 2048, 1000"),
    "B/16": (59_880_472, "224, 16, 12, 768, 384, 3072, 1000"),
    "H/14": (431_069_952, "224, 14, 32, 1280, 640, 5120, 0"),
}
Row = tuple[str, str, str, bool]  # the work, what was measured, the target, whether it is met


def cold(scratch: Path) -> Iterator[Row]:
    keras, torch = f"{ROOT}/models_keras/mlp.py", f"{ROOT}/models_torch/mlp.py"
    record, check = [*PARITY, "record", "--keras", f"{keras}:build"], [*PARITY, "check", "--torch", f"{torch}:build"]
    training = ["--torch-loss", f"{torch}:loss", "--torch-optimizer", f"{torch}:optimizer"]
    subprocess.run(
        [*record, "--targets", f"{keras}:targets", "--inputs", f"{keras}:inputs", "-o", "mlp.parity"],
        cwd=scratch,
        check=True,
        capture_output=True,
    )
    work = {
        "`parity check --bundled mlp`, with training": ([*PARITY, "check", "--bundled", "mlp"], 0.5),
        "`mlp` from a recording": ([*check, "--keras", "mlp.parity"], 0.2),
        "`mlp` from a recording, with training": ([*check, "--keras", "mlp.parity", *training], 0.3),
        "`parity check --bundled`, with training": ([*PARITY, "check", "--bundled"], 1.0),
    }
    commands = {name: command for name, (command, _) in work.items()}
    times = side_by_side({"by hand": [sys.executable, f"{ROOT}/benchmarks/by_hand.py"], **commands}, scratch, rounds=5)
    yield "The hand-written script", f"{times['by hand']:.2f} s", "", True
    for name, (_, target) in work.items():
        ratio = times[name] / times["by hand"]
        yield name, f"{times[name]:.2f} s, {ratio:.2f}x the script", f"{target}x", ratio <= target


def start_up(scratch: Path) -> Iterator[Row]:
    (scratch / "test_nothing.py").write_text("def test_nothing():\n    pass\n")
    pytest = [sys.executable, "-m", "pytest", "-q"]
    times = side_by_side(
        {"help": [*PARITY, "--help"], "with": pytest, "without": [*pytest, "-p", "no:parity"]}, scratch, rounds=21
    )
    added = 1000 * (times["with"] - times["without"])
    yield "`parity --help`", f"{times['help']:.2f} s", "0.15 s", times["help"] <= 0.15
    yield "pytest with the plugin unused", f"{added:+.0f} ms", "+20 ms", added <= 20


def _warm(*arguments: object) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.warm", *map(str, arguments)]
    return list(map(float, subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout.split()))


def warm(_: Path) -> Iterator[Row]:
    seconds = _warm("rows", 64)[0]
    yield "Warm `parity.check` of `mlp`, 64 rows", f"{1000 * seconds:.0f} ms", "50 ms", seconds <= 0.05
    seconds, plain, _memory = _warm("resnet")
    yield (
        "ResNet-50, batch of 2",
        f"{seconds:.1f} s, {seconds / plain:.1f}x a forward and backward pass",
        "12x",
        seconds <= 12 * plain,
    )


def growth(_: Path) -> Iterator[Row]:
    for case, size in (("layers", 100), ("rows", 6000), ("branches", 4)):
        small, large = _warm(case, size), _warm(case, 10 * size)
        time, memory = large[0] / small[0], large[2] / small[2]
        measured = f"{small[0]:.2f} to {large[0]:.2f} s: {time:.1f}x the time, {memory:.1f}x the memory"
        yield f"{size:,} to {10 * size:,} {case}", measured, "12x", max(time, memory) <= 12


def mixers(scratch: Path) -> Iterator[Row]:
    np.save(scratch / "image.npy", np.random.default_rng(0).random((1, 224, 224, 3), "float32"))
    for name, (parameters, sizes) in MIXERS.items():
        for side in ("keras", "torch"):
            source = (
                "import runpy\nbuild = lambda:"
                f" runpy.run_path({str(ROOT / f'models_{side}/mixer.py')!r})['build']({sizes})\n"
            )
            (scratch / f"{side}_mixer.py").write_text(source)
        command = [
            *PARITY,
            "check",
            "--keras",
            "keras_mixer.py:build",
            "--torch",
            "torch_mixer.py:build",
            "--inputs",
            "image.npy",
        ]
        (seconds, peak), allowed = with_memory(command, scratch), 1.5e9 + 5 * 4 * parameters
        work = f"MLP-Mixer {name}, {parameters:,} parameters"
        yield (
            work,
            f"a match in {seconds:.0f} s, {peak / 1e9:.2f} GB",
            f"{allowed / 1e9:.2f} GB, 180 s",
            peak <= allowed and seconds <= 180,
        )


GROUPS = {group.__name__: group for group in (cold, start_up, warm, growth, mixers)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    table = PrettyTable(["Work", "Measured", "Target, at most", "Met"], align="l")
    table.set_style(TableStyle.MARKDOWN)
    for group in parser.parse_args().groups or GROUPS:
        print(f"measuring {group}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            table.add_rows(
                [[*row, ("yes" if met else "no") if row[2] else ""] for *row, met in GROUPS[group](Path(folder))]
            )
    print(table)
