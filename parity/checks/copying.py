"""Copy weights between two models: all of them, or none."""

from dataclasses import replace
from typing import Any

from parity.checks.connect import Connection, connected, inputs_of
from parity.checks.options import Options
from parity.errors import CannotCheck
from parity.recording.data import Array, Pass, Recording
from parity.rules import structure
from parity.torch_side.judging import judging
from parity.torch_side.model import TorchModel

_HARMLESS = (
    "layer-order",
    "missing-draw",
    "extra-draw",
    "dropout-rate",
    "dropout-shape",
)


def to_torch(recording: Recording, torch_model: Any, options: Options) -> None:
    model = TorchModel(torch_model)
    with judging(model.module):
        connection, inputs = _connect_wholly(recording, model, options)
        copied, weights = connection.in_torch(recording.weight), connection.pairing.map
        values = {
            name: copied(name) for name in connection.model.tensors if weights.has_tensor(name) or name in weights.fills
        }
        model.built(inputs, connection.feed, in_place=True).assign(values.items())


def for_keras(recording: Recording, torch_model: Any, options: Options) -> list[Array]:
    model = TorchModel(torch_model)
    if model.is_lazy:
        raise CannotCheck("the PyTorch model has lazy modules without weights yet: call it once first")
    with judging(model.module):
        return in_keras(_connect_wholly(recording, model, replace(options, weights="torch"))[0])


def in_keras(connection: Connection) -> list[Array]:
    """Keras's weights when they hold PyTorch's, unless they cannot hold all that matters."""
    for name, neutral in connection.pairing.map.fills.items():
        if (connection.model.own(name) != neutral).any():
            raise CannotCheck(f"nothing was copied: {name} is not {neutral:g}, and Keras has no weight for it")
    if connection.unsettled:
        names = ", ".join(connection.outline.weights[index].path for index in connection.unsettled)
        raise CannotCheck(f"nothing was copied: the models agree only at the present values of {names}")
    return connection.in_keras()


def _connect_wholly(recording: Recording, model: TorchModel, options: Options) -> tuple[Connection, list[Array]]:
    connection, probes = connected(recording, model, options)
    probe = next(probes)
    require_whole(connection, probe)
    return connection, inputs_of(probe)


def require_whole(connection: Connection, probe: Pass, harmless: tuple[str, ...] = ()) -> None:
    """Raise `CannotCheck` if some weight has no counterpart. No waiver makes up for that."""
    pairing, outline, tensors = connection.pairing, connection.outline, connection.model.tensors
    for problem, cause in structure.causes(pairing, probe, outline, connection.model, training=False):
        if problem.rule not in (*_HARMLESS, *harmless) and not structure.is_note(problem, connection.model):
            where = "" if cause.step is None else f"at {probe.steps[cause.step].layer!r}, "
            raise CannotCheck(f"nothing was copied: {where}{cause.message}")
    ours = [
        weight.path
        for index, weight in enumerate(outline.weights)
        if weight.trainable and not pairing.map.has_weight(index)
    ]
    theirs = [name for name, info in tensors.items() if info.trainable and not pairing.map.has_tensor(name)]
    if ours and theirs:
        raise CannotCheck(
            f"nothing was copied: {ours[0]} and {theirs[0]} do not affect the outputs, so they cannot be paired"
        )
