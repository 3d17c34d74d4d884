"""Draw the blueprint of a live model. The caller puts the model's state back."""

from __future__ import annotations

import inspect
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from parity.errors import CannotCheck
from parity.keras_side import initializers, names, optimizer, own_step, schedules, training
from parity.keras_side.calling import Caller
from parity.keras_side.capture import tensors_in
from parity.keras_side.capture.drawing import Drawing
from parity.keras_side.inputs import Inputs
from parity.keras_side.layers import Index, to_numpy
from parity.keras_side.libraries import library_of
from parity.keras_side.state import attributes_kept, running
from parity.program.calls import Call, Program, Scope
from parity.program.nodes import Ref, substitute
from parity.recording.blueprint import Blueprint, Calls, Loss
from parity.recording.data import Array

_MOST_CALLS = 40  # to see a branch that Python takes at random


def draw(caller: Caller, arrays: list[Array], resized: Iterable[list[Array]], targets: Inputs | None) -> Blueprint:
    """`resized` gives inputs of other sizes, to try in turn."""
    index, model, drafter = caller.index, caller.index.model, _Drafter(caller)
    inference, other = Calls(drafter.program(arrays, caller.predict)), None
    if drafter.has_cell_outside_its_loop:  # which only a whole call can show
        drafter.outputs.clear()
        inference.given = drafter.program(arrays, caller.predict)
    has_code = any(not isinstance(n, Call) or getattr(n, "custom", False) for n in _nodes(inference.given))
    for option in resized if has_code or any(len(axes) > 1 for axes in inference.given.free_axes or [[0, 1]]) else ():
        with suppress(CannotCheck):
            inference.resized, other = drafter.program(option, caller.predict), option
            break
    in_training = None
    if not own_step.only_trains(model):
        with suppress(CannotCheck):  # some models take other inputs in training
            in_training = Calls(drafter.program(arrays, caller.train))
            if has_code:
                first, unlike = drafter.repeated(other or arrays, caller.train)
                in_training.resized, in_training.is_erratic = unlike or (first if other else None), unlike is not None
    layers, outputs = drafter.layers, drafter.outputs
    given = targets.names if targets else []
    order = list(map(given.index, caller.output_names)) if set(given) == set(caller.output_names) else range(len(given))
    in_order = [targets.arrays[n] for n in order] if targets else None
    is_compiled = getattr(model, "optimizer", None) is not None
    with running():
        return Blueprint(
            inference,
            in_training,
            names.of_model(index, layers),
            is_keras_2=not hasattr(library_of(model), "ops"),
            initial=initializers.of_model(index),
            vocabularies={scope: _vocabulary(layer) for scope, layer in layers.items() if _has_vocabulary(layer)},
            settings=training.settings_of(index),
            losses=list(_losses(caller, outputs[: 2 if other else 1], in_order)) if is_compiled else [],
            target_names=[targets.names[n] for n in order] if targets and targets.form == "dict" else [],
            schedules=schedules.of_model(index) if is_compiled else [],
            has_targets=targets is not None,
            has_own_step=own_step.has_own_step(model),
            lines=_lines(index, inference.given, *([in_training.given] if in_training else [])),
        )


class _Drafter:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.layers: dict[str, Any] = {}  # by scope, all that were called outside a stock layer
        self.outputs: list[list[Any]] = []  # of each call

    @property
    def has_cell_outside_its_loop(self) -> bool:
        return any(getattr(layer, "cell", None) in self.layers.values() for layer in self.layers.values())

    def program(self, arrays: list[Array], call: Callable[[list[Any]], Any]) -> Program:
        with self._caller.state_kept(), running():
            return self._drawn(arrays, call)

    def repeated(self, arrays: list[Array], call: Callable[[list[Any]], Any]) -> tuple[Program, Program | None]:
        """A call, and a later one that differs from it because Python draws or counts something."""
        with self._caller.state_kept(), attributes_kept(self._caller.index.model) as has_counted, running():
            before, first = _generators(), self._drawn(arrays, call)
            later = (self._drawn(arrays, call) for _ in range(_MOST_CALLS) if has_counted() or before != _generators())
            return first, next((program for program in later if _summary(program) != _summary(first)), None)

    def _drawn(self, arrays: list[Array], call: Callable[[list[Any]], Any]) -> Program:
        drawing, tensors = Drawing(self._caller.index, set(map(id, self.layers.values()))), self._caller.tensors(arrays)
        with drawing.watching(tensors):
            result = call(tensors)
        self.layers.update(drawing.layers)
        self.outputs.append(tensors_in(result))
        return drawing.program(result)


def _generators() -> bytes:
    """How far Python's and NumPy's global generators have come."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _summary(program: Program) -> list[Any]:
    """What two calls have in common if they compute the same, apart from TensorFlow's own draws."""

    def constant(ref: Ref) -> Any:
        return program.constants[ref.value].tobytes() if ref.value in program.constants else None

    arguments = ((node.args, {**node.kwargs, "seed": None}) for node in program.all_nodes())
    return [[node.kind for node in program.all_nodes()], repr(substitute(list(arguments), Ref, constant))]


def _nodes(program: Program) -> list[Any]:
    return [node for node in program.all_nodes() if node.kind != "return"]


def _lines(index: Index, *programs: Program) -> dict[str, str]:
    files = names.source_files(index)
    nodes = [node for program in programs for node in program.all_nodes()]
    places = [node.span for node in nodes] + [node.definition for node in nodes if isinstance(node, Scope)]
    return {
        f"{span.file}:{span.line}": "".join(files.get(span.file, [])[span.line - 1 : span.line]).strip()
        for span in places
        if span
    }


def _has_vocabulary(layer: Any) -> bool:
    return hasattr(layer, "get_vocabulary")


def _vocabulary(layer: Any) -> dict[str, Any]:
    """The tokens in the order of their ids, with the special ones first."""
    found = {"tokens": [np.asarray(token).item() for token in layer.get_vocabulary()]}
    weights = getattr(getattr(layer, "_lookup_layer", layer), "idf_weights_const", None)
    return found if weights is None else {**found, "weights": to_numpy(weights).tolist()}


def _losses(caller: Caller, outputs: list[list[Any]], targets: list[Array] | None) -> Iterator[Loss | None]:
    model, count = caller.index.model, len(outputs[0])
    container = getattr(model, "_compile_loss", None) or getattr(model, "compiled_loss", None)
    weights = _by_output(getattr(container, "_user_loss_weights", None), caller.output_names)
    for position, loss in enumerate(_by_output(model.loss, caller.output_names)[:count]):
        if loss is None:
            yield None
            continue
        weight = 1.0 if weights[position] is None else float(weights[position])
        loss = library_of(model).losses.get(loss) if isinstance(loss, str) else loss
        kind = loss if inspect.isfunction(loss) else type(loss)
        config = loss.get_config() if optimizer.is_stock(kind) and kind is not loss else {}
        config = {
            key: value for key, value in config.items() if isinstance(value, (bool, int, float, str, list, tuple))
        }
        config.setdefault("reduction", str(getattr(loss, "reduction", "")))
        config.pop("name", None)
        target = targets[position] if targets and len(targets) == count else None
        code = (
            None if optimizer.is_stock(kind) else _own_loss(caller.index, loss, [o[position] for o in outputs], target)
        )
        name = getattr(kind, "__name__", "loss") + ("" if code or optimizer.is_stock(kind) else " of your own")
        yield Loss(name, config, weight, None if target is None else target.ndim, code)


def _by_output(given: Any, outputs: list[str]) -> list[Any]:
    """What `compile` takes once, as a list or by name."""
    if isinstance(given, dict):
        return [given.get(name) for name in outputs]
    return [*given, *[None] * len(outputs)] if isinstance(given, (list, tuple)) else [given] * len(outputs)


def _own_loss(index: Index, loss: Any, outputs: list[Any], target: Array | None) -> Calls | None:
    function = getattr(loss, "call", loss)

    def program(output: Any) -> Program:
        drawing = Drawing(index)
        row = (
            output.shape[1:] if target is None or target.shape[1:] == tuple(outputs[0].shape[1:]) else target.shape[1:]
        )
        wanted = np.zeros((len(output), *row))
        tensors = [tf.constant(wanted, output.dtype), tf.identity(output)]
        with drawing.watching(tensors):
            drawing.watch_function(getattr(function, "__func__", function))
            result = function(*tensors)
        found = drawing.program(result)
        found.free_axes = None
        return found

    found: list[Program] = []
    with suppress(Exception):  # it is the user's code, on a target that may be made up
        found.extend(map(program, outputs))
    return Calls(found[0], next(iter(found[1:]), None)) if found else None
