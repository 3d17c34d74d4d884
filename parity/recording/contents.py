"""A whole recording as JSON values, with each array replaced by a reference.

The dataclasses in `data.py` are the schema: both directions follow their type hints. A pass refers to its program
by its position in a list, so that equal programs are stored once.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec
import numpy as np

from parity.errors import CannotCheck, NoTraining
from parity.program.calls import Call, Program
from parity.program.division import divide
from parity.recording.blueprint import each_program
from parity.recording.data import Array, Outline, Pass, Recording, Training, is_text
from parity.recording.programs import decode_program, encode_program, mentioned_values

T = TypeVar("T")

REFERENCE = "$array"
_PROGRAM = "$program"
_TEXT_SHAPE = "$text"  # beside a reference to the bytes of a JSON list of strings


@dataclass
class Source:
    """A file that the recording was made from."""

    name: str  # without its folder: "net.keras", or "net:build" for code
    sha256: str | None  # None if the file could not be found


@dataclass
class Contents:
    outline: Outline
    weights: list[Array]
    probes: list[Pass]
    runs: list[Pass]
    training: Training | None
    sources: dict[str, Source] = field(default_factory=dict)  # by the setting that named each


def encode(recording: Recording, sources: dict[str, Source], store: Callable[[Array], str]) -> dict[str, Any]:
    """The fields of `Contents`, one pass at a time. `store` takes each array and names it."""

    def leaf(value: object) -> object:
        if isinstance(value, np.ndarray) and is_text(value):
            strings = json.dumps(value.ravel().tolist()).encode()
            return {REFERENCE: store(np.frombuffer(strings, np.uint8)), _TEXT_SHAPE: list(value.shape)}
        if isinstance(value, np.ndarray):
            return {REFERENCE: store(value)}
        if isinstance(value, np.generic):
            return value.item()
        raise TypeError(f"a recording holds arrays and JSON values, not {type(value).__name__}")

    def plain(value: object) -> Any:
        return msgspec.to_builtins(value, enc_hook=leaf)

    programs: dict[str, int] = {}

    def number(program: Program) -> int:
        return programs.setdefault(json.dumps(encode_program(program, leaf)), len(programs))

    def plain_pass(one: Pass) -> Any:
        tree = plain(replace(one, program=None))
        if one.program is not None:
            tree["program"] = number(one.program)
        return tree

    def plain_training() -> Any:
        try:
            training = recording.training()
        except NoTraining:
            return None
        if training is None:
            return None
        bare = replace(training, forward=Pass("", "training", [], [], []))
        return {**plain(bare), "forward": plain_pass(training.forward)}

    def plain_blueprint() -> Any:
        try:
            blueprint = recording.blueprint()
        except CannotCheck:  # only `port` needs it, and says so
            return None
        stored = each_program(replace(blueprint, lines={}), lambda program: {_PROGRAM: number(program)})
        return plain(stored)

    return {
        "outline": plain(recording.outline),
        "weights": [plain(recording.weight(index)) for index in range(len(recording.outline.weights))],
        "probes": list(map(plain_pass, recording.probes())),
        "runs": list(map(plain_pass, recording.runs())),
        "training": plain_training(),
        "blueprint": plain_blueprint(),
        "sources": plain(sources),
        "programs": list(map(json.loads, programs)),
    }


def decode(tree: Any, kind: type[T], load: Callable[[str], Array], programs: Any) -> T:
    """Part of what `encode` gave, as a `kind`. Raises `ValueError` if it is not one."""
    decoded: dict[int, Any] = {}

    def program(position: Any) -> Any:
        if not (isinstance(programs, list) and isinstance(position, int) and 0 <= position < len(programs)):
            raise ValueError(f"a pass refers to program {position!r}, which is missing")
        if position not in decoded:
            decoded[position] = decode_program(programs[position], resolve)
        return decoded[position]

    def resolve(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(resolve, value))
        if not isinstance(value, dict):
            return value
        if _PROGRAM in value:
            return program(value[_PROGRAM])
        if REFERENCE in value:
            array = load(str(value[REFERENCE]))
            return _text(array, value[_TEXT_SHAPE]) if _TEXT_SHAPE in value else array
        return {
            key: program(item) if key == "program" and "tensors" in value and item is not None else resolve(item)
            for key, item in value.items()
        }

    try:
        return msgspec.convert(resolve(tree), kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error


def _text(stored: Array, shape: Any) -> Array:
    """While a file is verified, each array is a blank of zeros."""
    shape = msgspec.convert(shape, list[int])
    if not stored.any():
        return np.broadcast_to(np.array("", object), shape)
    return np.array(msgspec.convert(json.loads(stored.tobytes()), list[str]), object).reshape(shape)


def validate(contents: Contents) -> None:
    """Check what types cannot say: that every position points at something. Raises `ValueError`."""
    weights = contents.outline.weights
    if [list(array.shape) for array in contents.weights] != [weight.shape for weight in weights]:
        raise ValueError("its weights do not have the shapes in its outline")
    if not contents.probes or not contents.runs:
        raise ValueError("it lacks the probes or the passes on the inputs")
    training = contents.training
    for one in [*contents.probes, *contents.runs, *([training.forward] if training else [])]:
        what = f"pass {one.name!r}"
        _within(one.inputs + one.outputs, len(one.tensors), f"{what} refers to tensor")
        if one.program is not None:
            _validate_program(one, one.program, len(weights), what)
        _one_each(one.draws, weights, f"draws in {what}")
        _one_each(one.weight_gradients, weights, f"weight gradients in {what}")
        _one_each(one.input_gradients, one.inputs, f"input gradients in {what}")
    if training:
        _validate_training(training, weights)


def _validate_training(training: Training, weights: list[Any]) -> None:
    for update in training.updates:
        _one_each(update.gradients, weights, "gradients in a training step")
        _one_each(update.weights, weights, "weights in a training step")
    _one_each(training.initial, weights, "initial distributions")
    _one_each(training.draws, training.forward.outputs, "sets of random outputs")
    _one_each(training.target_names, training.targets, "names of targets")
    for loss in training.loss_probes:
        _one_each(loss.outputs, training.forward.outputs, "outputs in a probe of the loss")
        _one_each(loss.logits, training.forward.outputs, "logits in a probe of the loss")
    for schedule in training.schedules:
        _within(schedule.weights, len(weights), "a schedule refers to weight")
        _one_each(schedule.rates, schedule.steps, "rates in a schedule")
    if probe := training.optimizer_probe:
        _within(probe.weights, len(weights), "the probe of the optimizer refers to weight")
        for stage in probe.stages:
            _one_each(stage.changes, weights, "changes in the probe of the optimizer")


def _validate_program(one: Pass, program: Program, weights: int, what: str) -> None:
    _within([*one.stored, *mentioned_values(program)], len(program.values), f"{what} refers to value")
    _within(program.weights.values(), weights, f"{what} refers to weight")
    for node in program.all_nodes():
        if isinstance(node, Call):
            _within(node.weights.values(), weights, f"layer {node.scope!r} in {what} refers to weight")
    absent = {*one.omitted.tensors, *(noise.tensor for noise in one.omitted.noises)} if one.omitted else set()
    _within(absent, len(one.tensors), f"{what} leaves out tensor")
    shapes = [(0,) if n in absent else program.values[value].shape for n, value in enumerate(one.stored)]
    if shapes != [tensor.shape for tensor in one.tensors]:
        raise ValueError(f"the tensors in {what} do not have the shapes in its program")
    try:
        divide(program, one.stored)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the program of {what} cannot be divided into steps ({error!r})") from error


def _within(positions: Iterable[int], count: int, what: str) -> None:
    for position in positions:
        if not 0 <= position < count:
            raise ValueError(f"{what} {position} of {count}")


def _one_each(values: list[Any], owners: list[Any], what: str) -> None:
    if values and len(values) != len(owners):
        raise ValueError(f"there are {len(values)} {what}, not {len(owners)}")
