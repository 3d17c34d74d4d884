"""Copy weights between two models: all of them, or none."""

from collections.abc import Mapping
from typing import Any

from parity.errors import CannotCheck
from parity.layers.stepped import SteppedPass
from parity.matching.connect import Connection, connect
from parity.matching.differences import ExtraOperand
from parity.recording.data import Array, Recording
from parity.rules import structure
from parity.torch_side.judging import judging
from parity.torch_side.model import TorchModel
from parity.torch_side.preparing import Prepare


def to_torch(recording: Recording, torch_model: Any, pins: Mapping[str, str], prepare: Prepare | None) -> None:
    model = TorchModel(torch_model, prepare)
    with judging(model.module):
        connection, probes = connect(recording, model, "keras", pins)
        require_whole(connection, probe := next(probes))
        _require_confirmed(connection, probe)
        copied, weights = connection.in_torch(recording.weight), connection.pairing.map
        names = (name for name in connection.model.tensors if weights.has_tensor(name) or name in weights.fills)
        values = [(name, copied(name)) for name in names]
        model.built(probe.input_arrays, connection.feed, in_place=True).assign(values)


def for_keras(recording: Recording, torch_model: Any, pins: Mapping[str, str], prepare: Prepare | None) -> list[Array]:
    """The values for each of Keras's weights."""
    model = TorchModel(torch_model, prepare)
    if model.is_lazy:
        raise CannotCheck("the PyTorch model has lazy modules without weights yet: call it once first")
    with judging(model.module):
        connection, probes = connect(recording, model, "torch", pins)
        require_whole(connection, probe := next(probes))
        _require_confirmed(connection, probe)
        _require_no_other_state(connection)
        return in_keras(connection)


def _require_confirmed(connection: Connection, probe: SteppedPass) -> None:
    """Where a weight's place does not follow from its layer, only equal values show that it is the right one."""
    pairing = connection.pairing
    if pairing.unconfirmed:
        raise CannotCheck(
            f"nothing was copied: the models differ at or after {probe.steps[pairing.unconfirmed[0]].layer!r}, so"
            " nothing shows where its weights belong: run a check, and mend what it finds"
        )


def _require_no_other_state(connection: Connection) -> None:
    """A saved buffer that Keras has no weight for may be why the models differ, and it would be lost."""
    pairing, model = connection.pairing, connection.model
    for site in pairing.sites.all if pairing.trouble else ():
        lost = [n for n in site.tensors if n not in model.unsaved and not pairing.map.covers(n)]
        if lost and site.is_bare:
            raise CannotCheck(f"nothing was copied: the models differ, and Keras has no weight for {lost[0]}")


def in_keras(connection: Connection) -> list[Array]:
    """Keras's weights when they hold PyTorch's. Raises `CannotCheck` if they cannot hold all that matters."""
    for name, neutral in connection.pairing.map.fills.items():
        if (connection.model.own(name) != neutral).any():
            raise CannotCheck(f"nothing was copied: {name} is not {neutral:g}, and Keras has no weight for it")
    if connection.unsettled:
        names = ", ".join(connection.outline.weights[index].path for index in connection.unsettled)
        raise CannotCheck(f"nothing was copied: the models agree only at the present values of {names}")
    return connection.in_keras()


def require_whole(connection: Connection, probe: SteppedPass, *, is_waived: bool = False) -> None:
    """Raise `CannotCheck` if some weight has no counterpart. Only an extra bias or scale can be waived."""
    pairing, outline, model = connection.pairing, connection.outline, connection.model
    for difference in pairing.differences:
        is_allowed = difference.allows_copy or (is_waived and isinstance(difference, ExtraOperand))
        if not is_allowed and not structure.is_harmless(difference, model):
            draft = structure.describe(difference, structure.Sides(pairing, probe, outline, model))
            where = "" if draft.step is None else f"at {probe.steps[draft.step].layer!r}, "
            raise CannotCheck(f"nothing was copied: {where}{draft.message}")
    keras = [w.path for index, w in enumerate(outline.weights) if w.trainable and not pairing.map.has_weight(index)]
    torch = [name for name, tensor in model.tensors.items() if tensor.trainable and not pairing.map.has_tensor(name)]
    if keras and torch:
        raise CannotCheck(
            f"nothing was copied: {keras[0]} and {torch[0]} do not affect the outputs, so they cannot be paired"
        )
