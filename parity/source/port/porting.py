"""Write a port and its weights, and check what was written."""

import json
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path

from ruff.__main__ import find_ruff_bin

from parity.atomic import atomic_path
from parity.checks.engine import compare
from parity.checks.options import Options
from parity.errors import CannotCheck, shown
from parity.recording.data import Recording
from parity.source.port.module import Module, module
from parity.source.port.request import Ported, Request, require_room
from parity.torch_side import written
from parity.torch_side.files import save_weights


def port(recording: Recording, request: Request, progress: Callable[[str], None] = lambda _: None) -> Ported:
    """Raises `CannotCheck` if a part could not be written. The files are there all the same."""
    progress("writing")
    outline, blueprint = recording.outline, recording.blueprint()
    # A model that is compiled with no loss trains on what it adds to the loss itself, and needs no targets.
    has_targets = blueprint.has_targets or (bool(blueprint.settings["optimizer"]) and not any(blueprint.losses))
    wants_loss = has_targets or not request.is_twin
    made = module(blueprint, outline, recording.weight, logits=request.torch_logits, trains=wants_loss)
    files, loaded = _write(made, recording, request)
    trains = has_targets and loaded.loss is not None
    command = _command(request, loaded, trains and blueprint.has_targets)
    if made.unwritten:
        places = "".join(f"\n  {each}" for each in made.unwritten)
        raise CannotCheck(
            f"{shown(request.path)} is written, but calls not_ported() for:{places}\n"
            f"Write that by hand, and then check it with:\n  {command}"
        )
    if blueprint.has_targets and not trains:
        raise CannotCheck(
            f"{shown(request.path)} is written, but with no loss to check on the targets: the Keras model is not"
            f" compiled with one. Check the rest with:\n  {command}"
        )
    options = Options(
        weights="own",
        torch_loss=loaded.loss() if trains and loaded.loss else None,
        torch_optimizer=loaded.optimizer if trains else None,
        torch_logits=request.torch_logits,
        torch_inputs=loaded.torch_inputs,
        name=request.name,
    )
    return Ported(compare(recording, loaded.model(files[1]), options, progress).report, files, command)


def _write(made: Module, recording: Recording, request: Request) -> tuple[list[Path], written.Loaded]:
    path, weights = request.path, request.path.with_suffix(".safetensors")
    data = {path.with_suffix(f".{name}.json"): content for name, content in made.data.items()}
    require_room(path, force=request.force, others=list(data))
    text = _formatted(made.text, path)
    arrays = {key: each.make(*map(recording.weight, each.weights)) for key, each in made.stored.items()}
    state = written.state_with(text, made.data, arrays)
    with atomic_path(path) as source, atomic_path(weights) as tensors:
        source.write_bytes(text.encode())
        save_weights(state, tensors)
        for file, content in data.items():
            indent = 0 if "vocabulary" in file.name else None  # a token on each line, so that a diff can be read
            with atomic_path(file) as temporary:
                temporary.write_bytes(json.dumps(content, indent=indent).encode() + b"\n")
    return [path, weights, *data], written.load(path)


def _formatted(text: str, path: Path) -> str:
    """By the settings of the project that the file goes into."""
    for command in (("check", "--select", "I", "--fix-only"), ("format",)):
        arguments = [find_ruff_bin(), *command, "--no-cache", "--no-force-exclude", "--stdin-filename", str(path)]
        done = subprocess.run(arguments, input=text.encode(), capture_output=True, cwd=path.parent, check=False)
        if done.returncode:
            raise CannotCheck(f"Ruff could not format {shown(path)}: {done.stderr.decode(errors='replace').strip()}")
        text = done.stdout.decode()
    return text


def _command(request: Request, loaded: written.Loaded, trains: bool) -> str:
    file = shown(request.path)
    arguments = ["parity", "check", *request.keras_side]
    if not request.is_twin:
        arguments += ["--torch", f"{file}:build", "--torch-weights", shown(request.path.with_suffix(".safetensors"))]
        arguments += ["--torch-inputs", f"{file}:torch_inputs"] * (loaded.torch_inputs is not None)
        arguments += ["--torch-loss", f"{file}:loss", "--torch-optimizer", f"{file}:optimizer"] * trains
    return shlex.join(arguments + ["--torch-logits"] * request.torch_logits)
