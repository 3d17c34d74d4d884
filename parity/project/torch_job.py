"""The PyTorch side of one pair: build the user's model, and compare it with a recording."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from parity.checks.engine import Outcome, compare
from parity.checks.options import Options
from parity.errors import CannotCheck
from parity.project.imports import collector_paused
from parity.project.pair import Pair
from parity.project.remote import LoadedModel, is_small
from parity.project.specs import Code, file_of, locate_code, locate_file, resolve
from parity.project.unsaved import in_place_of_files
from parity.project.user_code import UserCode, required_arguments
from parity.recording.data import Recording
from parity.source.edits.keras_port import KerasPort
from parity.source.edits.names import bindings
from parity.source.edits.offers import Checked, Port, for_port
from parity.source.edits.text import Files, Piece
from parity.source.edits.torch_port import TorchPort
from parity.torch_side import building, files
from parity.torch_side.origins import noting_origins
from parity.torch_side.settings import settings_kept


class TorchJob:
    def __init__(self, pair: Pair, scope: ExitStack) -> None:
        """Builds the model. The seed, the import path and whatever its code sets last until `scope` is closed."""
        assert pair.torch is not None
        self._pair, self._scope = pair, scope
        self._source = locate_code(pair.torch, pair.root)
        scope.enter_context(building.seeded(pair.seed))
        scope.enter_context(settings_kept())
        self._code = scope.enter_context(UserCode(pair.root))
        scope.enter_context(self._code.surroundings)
        self._files = scope.enter_context(in_place_of_files(pair.unsaved))
        with noting_origins():
            self._model = building.as_model(self._code.make_model(self._source, building.is_model), str(self._source))
        if pair.torch_weights:
            files.load_weights(self._model, locate_file(pair.torch_weights, pair.root))
        with noting_origins():
            self._loss, self._optimizer = self._training()
        prepare = self._named(pair.torch_inputs, "torch_inputs")
        self._prepare = _callable(self._code.get(prepare), prepare) if prepare else None
        if self._optimizer is not None:
            # The first stock optimizer imports as much again as PyTorch did, so make one while Keras is loading.
            with collector_paused(), suppress(Exception):  # the training check explains a failure
                self._optimizer(self._model.parameters())

    def weights_digest(self) -> bytes:
        return building.weights_digest(self._model)

    def compare(self, recording: Recording, parameters: int | None, progress: Callable[[str], None]) -> Outcome:
        pair = self._pair
        if is_small(recording.outline) and "OMP_NUM_THREADS" not in os.environ:
            # The other cores are the worker's. A file gets no more, since the thread count changes the rounding.
            self._scope.enter_context(building.half_the_threads())
        self._options = Options(
            weights=pair.whose_weights,
            torch_loss=self._loss,
            torch_optimizer=self._optimizer,
            torch_logits=pair.torch_logits,
            torch_inputs=self._prepare,
            mapping=dict(pair.mapping) or None,
            ignore=pair.ignore,
            name=pair.name,
            parameters=parameters,
        )
        return compare(recording, self._model, self._options, progress)

    def finished(self, outcome: Outcome, keras: LoadedModel | None) -> Checked:
        """The result of `compare`, with the lines and the edits for the side that is the port."""
        pair = self._pair
        port: Port
        named = (file_of(spec, pair.root) for spec in pair.keras_specs)
        keras_files = {os.path.realpath(file) for file in named if file} | (keras.files if keras else set())
        if pair.reference_side == "keras":
            port = TorchPort(self._model, self._options, Files(dict(pair.unsaved), keras_files))
        else:
            files = Files(dict(pair.unsaved), self._files)
            port = KerasPort(keras.made if keras else {}, files, _keras_code(pair, files))
        return replace(for_port(outcome, port), files=frozenset(keras_files | self._files))

    def _training(self) -> tuple[Any, Any]:
        pair = self._pair
        loss, optimizer = self._named(pair.torch_loss, "loss"), self._named(pair.torch_optimizer, "optimizer")
        if loss is None and optimizer is None and (pair.targets is None or pair.recorded):
            return None, None
        if loss is None or optimizer is None:
            missing = [name for name, given in (("loss", loss), ("optimizer", optimizer)) if given is None]
            wanted = [f"{name}() in the PyTorch file" if pair.twin else f"--torch-{name}" for name in missing]
            raise CannotCheck(f"The training check also needs {' and '.join(wanted)}.")
        return _callable(self._code.make(loss, _is_loss), loss), _callable(self._code.get(optimizer), optimizer)

    def _named(self, spec: str | None, name_in_twin: str) -> Code | None:
        if spec:
            return locate_code(spec, self._pair.root)
        return self._code.beside(self._source, name_in_twin) if self._pair.twin else None


def _keras_code(pair: Pair, files: Files) -> Piece | None:
    """The statement that defines what the pair's `keras` names."""
    code, file = resolve(pair.keras or "", pair.root), file_of(pair.keras or "", pair.root)
    if not (isinstance(code, Code) and file and (source := files.get(str(file))) and source.tree.body):
        return None
    found = bindings(source.piece(source.tree.body[0]), code.name.partition(".")[0])
    return found[-1].statement if found else None


def _is_loss(value: Any) -> bool:
    """A loss takes an output and a target. What takes nothing makes one."""
    if isinstance(value, type) or not callable(value):
        return False
    return building.is_model(value) or bool(required_arguments(value))


def _callable(value: Any, code: Code) -> Any:
    if not callable(value):
        raise CannotCheck(
            f"{code} gave {type(value).__name__}, which cannot be called. "
            "A loss is (output, target) -> scalar, an optimizer is (parameters) -> Optimizer, "
            "and torch_inputs is (inputs) -> arguments."
        )
    return value
