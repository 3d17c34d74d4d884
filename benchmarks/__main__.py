"""Measure every row of docs/performance.md in one run, or the groups that are named."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from prettytable import PrettyTable, TableStyle

from benchmarks.measure import after_saves, side_by_side, with_memory

ROOT = Path(__file__).parent.parent
PARITY = [sys.executable, "-m", "parity"]
MIXERS = {
    "S/32": (19_104_624, "224, 32, 8, 512, 256, 2048, 1000"),
    "B/16": (59_880_472, "224, 16, 12, 768, 384, 3072, 1000"),
    "H/14": (431_069_952, "224, 14, 32, 1280, 640, 5120, 0"),
}
LARGE_ROUNDS = 3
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
    convnet = ["--keras", f"{ROOT}/models_keras/cnn.py:build", "-o", "cnn.py", "--force"]
    work = {
        "`parity check --bundled mlp`, with training": ([*PARITY, "check", "--bundled", "mlp"], 0.5),
        "`mlp` from a recording": ([*check, "--keras", "mlp.parity"], 0.2),
        "`mlp` from a recording, with training": ([*check, "--keras", "mlp.parity", *training], 0.2),
        "`parity check --bundled`, with training": ([*PARITY, "check", "--bundled"], 1.0),
        "`parity port` of a small convnet, with its check": ([*PARITY, "port", *convnet], 0.6),
    }
    commands = {name: command for name, (command, _) in work.items()}
    times = side_by_side({"by hand": [sys.executable, f"{ROOT}/benchmarks/by_hand.py"], **commands}, scratch, rounds=5)
    targets = {name: target for name, (_, target) in work.items()}
    watching = "`--watch`, from saving `mlp`'s PyTorch file to the verdict, with training"
    times[watching], targets[watching] = _watched_twin("mlp", scratch / "project"), 0.1
    yield "The hand-written script", f"{times['by hand']:.2f} s", "", True
    for name, target in targets.items():
        ratio = times[name] / times["by hand"]
        yield name, f"{times[name]:.2f} s, {ratio:.2f}x the script", f"{target}x", ratio <= target


def _watched_twin(name: str, project: Path) -> float:
    for folder in ("models_keras", "models_torch"):
        (project / folder).mkdir(parents=True)
        shutil.copy(ROOT / folder / f"{name}.py", project / folder)
    return after_saves([*PARITY, "check", "--watch"], project, project / f"models_torch/{name}.py", rounds=11)


def _application(name: str, scratch: Path) -> tuple[list[str], list[str]]:
    """The commands that port one of `keras.applications` to port.py, and that check this port."""
    (scratch / "model.py").write_text(f"import keras\nbuild = lambda: keras.applications.{name}(weights=None)\n")
    keras = ["--keras", "model.py:build"]
    return [*PARITY, "port", *keras, "-o", "port.py", "--force"], [*PARITY, "check", *keras, "--torch", "port.py:build"]


def watch(scratch: Path) -> Iterator[Row]:
    write, check = _application("MobileNetV2", scratch)
    subprocess.run(write, cwd=scratch, check=True, capture_output=True)
    cold = side_by_side({"check": check}, scratch, rounds=LARGE_ROUNDS)["check"]
    seconds = after_saves([*check, "--watch"], scratch, scratch / "port.py", rounds=LARGE_ROUNDS)
    measured = f"{seconds:.1f} s, {seconds / cold:.2f}x its cold check"
    yield "`--watch`, from saving MobileNetV2's PyTorch file to the verdict", measured, "0.33x", seconds <= cold / 3


def port(scratch: Path) -> Iterator[Row]:
    write, check = _application("ResNet50", scratch)
    times = side_by_side({"port": write, "check": check}, scratch, rounds=LARGE_ROUNDS)
    ratio = times["port"] / times["check"]
    yield "`parity port` of ResNet-50", f"{times['port']:.1f} s, {ratio:.2f}x its check", "1.3x", ratio <= 1.3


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
    for work, arguments in {
        "Warm check of ResNet-50, batch of 2": ["resnet"],
        "The same for a 6-layer Transformer, 8 rows of 128 tokens": ["transformer", 128],
        "The same for a two-layer bidirectional LSTM, 16 rows of 200 tokens": ["lstm", 200],
    }.items():
        seconds, plain, _memory = _warm(*arguments)
        yield work, f"{seconds:.1f} s, {seconds / plain:.1f}x a forward and backward pass", "4x", seconds <= 4 * plain


def growth(_: Path) -> Iterator[Row]:
    for case, size in (("layers", 100), ("rows", 6000), ("branches", 4), ("lstm", 20)):
        small, large = _warm(case, size), _warm(case, 10 * size)
        time, memory = large[0] / small[0], large[2] / small[2]
        measured = f"{small[0]:.2f} to {large[0]:.2f} s: {time:.1f}x the time, {memory:.1f}x the memory"
        yield (
            f"{size:,} to {10 * size:,} {'tokens in the LSTM' if case == 'lstm' else case}",
            measured,
            "12x",
            max(time, memory) <= 12,
        )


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


GROUPS = {group.__name__: group for group in (cold, watch, port, start_up, warm, growth, mixers)}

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
