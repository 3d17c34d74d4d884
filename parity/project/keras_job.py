"""The Keras side of one pair, inside the worker. Each method but `turn` and `close` is a stream of results."""

from __future__ import annotations

import gc
import logging
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity import frameworks
from parity.errors import CannotCheck
from parity.project.imports import collector_paused, silenced
from parity.project.pair import Pair
from parity.project.remote import LoadedModel, is_small
from parity.project.specs import Code, file_and_member, locate, locate_file
from parity.project.unsaved import in_place_of_files
from parity.project.user_code import UserCode
from parity.project.worker import SettingsChanged

if TYPE_CHECKING:
    from parity.keras_side.live import LiveRecording
    from parity.recording.blueprint import Blueprint
    from parity.recording.data import Array, Leads, Pass, Training


class KerasJob:
    _live: LiveRecording

    def __init__(self, pair: Pair, data: bytes) -> None:
        self._pair, self._data = pair, data
        self._code: UserCode | None = None
        self._settings: list[Any] | None = None
        self.takes_turns = False  # while this is set, the worker makes only the results that have been asked for

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Every result is made in here, where nothing that another pair has set can reach it."""
        defaults = import_keras()
        from parity.keras_side.direct_kernels import direct_kernels
        from parity.keras_side.settings import settings

        if settings() != (self._settings or defaults):
            raise SettingsChanged("Another pair has changed the global settings of Keras or TensorFlow.")
        if self._code is None:
            self._code = UserCode(self._pair.root)
        try:
            with self._code.surroundings, direct_kernels():
                yield
        finally:
            self._settings = settings()

    def load(self) -> Iterator[LoadedModel]:
        self.takes_turns = True  # so that no work is done ahead for a model that fails to load
        assert self._code is not None
        from parity.keras_side import origins

        is_port = self._pair.reference_side == "torch"
        noting: Any = origins.noting_origins() if is_port else nullcontext()
        with in_place_of_files(self._pair.unsaved) as files, noting as seen:
            self._live, parameters = _load_model(self._pair, self._code, pickle.loads(self._data))
        outline = self._live.outline
        small = is_small(outline)
        # A large model's passes take turns with their replay, so that the two peaks of memory never meet.
        # Passes on PyTorch's weights cannot be made ahead, as those weights are not known yet.
        self.takes_turns = not small or self._pair.whose_weights == "torch"
        weights = [self._live.weight(i) for i in range(len(outline.weights))] if small else None
        yield LoadedModel(outline, parameters, weights, files, origins.made(self._live.model, seen) if is_port else {})

    def weight(self, index: int) -> Iterator[Array]:
        yield self._live.weight(index)

    def probes(self, drawn: Sequence[int] = ()) -> Iterator[Pass]:
        yield from self._live.probes(drawn)

    def aimed(self, leads: Leads) -> Iterator[Pass]:
        yield from self._live.aimed(leads)

    def runs(self, weights: Sequence[Array] | None = None) -> Iterator[Pass]:
        yield from self._live.runs(weights)

    def training(self, weights: Sequence[Array] | None = None) -> Iterator[Training | None]:
        yield self._live.training(weights)

    def blueprint(self) -> Iterator[Blueprint]:
        yield self._live.blueprint()

    def save(self, weights: Sequence[Array], path: Path) -> Iterator[None]:
        from parity.keras_side import files

        with self._live.holding(weights):
            files.save(self._live.model, path)
        yield None

    def close(self) -> None:
        if self._code is not None:
            self._code.close()
        vars(self).pop("_live", None)
        if self.takes_turns:
            gc.collect()  # a model is full of cycles, and the next one may need its memory


@lru_cache(maxsize=None)
def import_keras() -> list[Any]:
    """Import the frameworks, and return their settings as they were before any model ran."""
    with collector_paused(), silenced():
        frameworks.require("tensorflow", "keras")
        for module in ("files", "live"):
            import_module(f"parity.keras_side.{module}")
    from parity.keras_side.settings import settings

    for library in ("tensorflow", "absl"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(keras|tf_keras|tensorflow)\b")
    return settings()


def _load_model(pair: Pair, code: UserCode, sent: dict[str, Any]) -> tuple[LiveRecording, int | None]:
    """The pair's model on its data, and the `PARAMETERS` of a twin. `sent` has the data that was read for it."""
    from parity.keras_side import as_port, building, files
    from parity.keras_side.inputs import declared
    from parity.keras_side.live import LiveRecording
    from parity.project.arrays import read_arrays
    from parity.project.columns import as_inputs, as_targets
    from parity.project.table import Table

    assert pair.keras is not None
    named = locate(pair.keras, pair.root)
    source = named if isinstance(named, Code) else locate_file(pair.keras, pair.root)
    weights = locate_file(pair.keras_weights, pair.root) if pair.keras_weights else None

    def from_twin(name: str) -> Code | None:
        return code.beside(source, name) if pair.twin and isinstance(source, Code) else None

    def data(spec: str | None, name: str) -> Any:
        found = locate(spec, pair.root) if spec else from_twin(name)
        if isinstance(found, Code):
            if (made := code.make(found, is_made=lambda value: False)) is None:
                raise CannotCheck(f"{found} gave None, not the {name}.")
            return made
        return sent[name] if name in sent else found and read_arrays(*file_and_member(found))

    building.start_afresh(pair.seed)
    inputs, targets = data(pair.inputs, "inputs"), data(pair.targets, "targets")
    if isinstance(source, Code):
        model = building.as_model(code.make_model(source, building.is_model), str(source))
    else:
        trains = targets is not None or pair.torch_loss is not None
        model = files.load_model(source, compiled=trains, weights_follow=weights is not None)
    inputs = as_inputs(inputs, model) if isinstance(inputs, Table) else inputs
    targets = as_targets(targets, model) if isinstance(targets, Table) else targets
    recording = as_port.recording if pair.reference_side == "torch" else LiveRecording
    if weights is not None:
        if not model.built or (inputs is not None and not declared(model)):
            model = recording(model, inputs, seed=pair.seed).model  # its first call makes the weights
        files.load_weights(model, weights)
    pinned = from_twin("PARAMETERS")
    return recording(model, inputs, targets=targets, seed=pair.seed), code.get(pinned) if pinned else None
