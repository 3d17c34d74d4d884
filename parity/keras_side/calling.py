"""Call a Keras model as `predict()` does, with a capture watching or without."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from parity.errors import CannotCheck
from parity.keras_side import own_step
from parity.keras_side.capture import Capture, tensors_in
from parity.keras_side.capture.stand_ins import pointwise_without_strides
from parity.keras_side.inputs import Inputs, declared
from parity.keras_side.layers import Index, Stock, backing, to_numpy, to_tensor
from parity.keras_side.libraries import library_of
from parity.keras_side.state import attributes_kept, model_kept, running
from parity.keras_side.training import sketch_of
from parity.program.calls import Scope
from parity.recording import seeded
from parity.recording.data import Array, Pass, PassKind, Sketch, is_text


class Caller:
    """`form` says how the arrays are handed over. The caller of these methods puts the model's state back."""

    def __init__(self, model: Any, form: Inputs) -> None:
        self._model, self._form = model, form
        self._is_proven = False  # whether a capture is known not to change what the model computes
        self.output_names: list[str] = []  # as of the last watched call
        self.outputs_by_name = False

    @cached_property
    def index(self) -> Index:
        return Index(self._model)

    @contextmanager
    def state_kept(self) -> Iterator[None]:
        with model_kept(self._model), attributes_kept(self._model):
            yield

    def tensors(self, arrays: list[Array]) -> list[Any]:
        dtypes = [spec.dtype for spec in declared(self._model).values()] or [array.dtype for array in arrays]
        return [
            to_tensor(array) if is_text(array) else tf.cast(to_tensor(array), dtype)
            for array, dtype in zip(arrays, dtypes)
        ]

    def outputs(self, arrays: list[Array]) -> list[Array]:
        with running():
            return list(map(to_numpy, tensors_in(self.predict(self.tensors(arrays)))))

    def unwatched(self, name: str, kind: PassKind, arrays: list[Array], seed: int) -> Pass:
        """A pass that holds only the inputs and the outputs."""
        tensors, count = [*arrays, *self.outputs(arrays)], len(arrays)
        return Pass(name, kind, tensors, list(range(count)), list(range(count, len(tensors))), seed=seed)

    def watched(
        self, name: str, kind: PassKind, arrays: list[Array], seed: int,
        before_layer: Callable[[Stock, Any, bool], None] | None = None, gradients_of: Container[int] | None = None,
    ) -> Pass:  # fmt: skip
        """A pass with its program. With `gradients_of`, also the gradients of the weights and of those inputs."""

        def capture() -> Pass:
            return self._capture(name, kind, arrays, Capture(self.index, seed, before_layer), gradients_of)

        run, self._is_proven = capture() if self._is_proven else self._undisturbed(capture, arrays), True
        return run

    def _undisturbed(self, capture: Callable[[], Pass], arrays: list[Array]) -> Pass:
        """Code can tell a wrapped function from the real one, as by `act is tf.nn.relu`. Then watch only kernels."""
        try:
            run = capture()
        except CannotCheck:
            self.index.is_wrapped = False
            return capture()
        assert run.program is not None
        if not any(isinstance(node, Scope) and node.definition for node in run.program.all_nodes()):
            return run
        plain = self.outputs(arrays)
        if _gives(run, plain):
            return run
        self.index.is_wrapped = False
        if _gives(other := capture(), plain):
            return other
        self.index.is_wrapped = True  # no two calls are equal, as the model draws numbers or keeps state
        return run

    def train(self, tensors: list[Any]) -> Any:
        """The call that `fit()` makes."""
        return self._model(self._form.packed(tensors), training=True)

    def predict(self, tensors: list[Any]) -> Any:
        """A plain call would leave each layer to its own default mode."""
        inputs = self._form.packed(tensors)
        if not hasattr(self._model, "predict_step"):  # a bare layer
            return self._model(inputs, training=False)
        if own_step.only_trains(self._model):
            return own_step.forward(self._model, inputs)
        if isinstance(inputs, list):  # Keras 2 would take a bare list for inputs, targets and weights
            return self._model.predict_step((inputs,))
        return self._model.predict_step(library_of(self._model).utils.pack_x_y_sample_weight(inputs))

    def _capture(
        self, name: str, kind: PassKind, arrays: list[Array], capture: Capture, gradients_of: Container[int] | None
    ) -> Pass:
        with running(), pointwise_without_strides(self.index.layers if gradients_of is not None else ()):
            tensors = self.tensors(arrays)
            watched = [tensor if index in (gradients_of or ()) else None for index, tensor in enumerate(tensors)]
            with tf.GradientTape(watch_accessed_variables=gradients_of is not None) as tape, capture.watching(tensors):
                tape.watch([tensor for tensor in watched if tensor is not None])
                result = self.predict(tensors)
            outputs = tensors_in(result)
            if not outputs:
                raise CannotCheck("the Keras model returns no tensor")
            if any(output.dtype == tf.string for output in outputs):
                raise CannotCheck(
                    "the Keras model returns strings: check the model up to the numbers that they stand for"
                )
            run = capture.result(name, kind, outputs)
            for number, array in zip(run.inputs, arrays):
                run.tensors[number] = array
            self._name_outputs(result, len(outputs))
            if gradients_of is not None:
                self._differentiate(run, tape, outputs, watched)
        return run

    def _name_outputs(self, result: Any, count: int) -> None:
        self.outputs_by_name = isinstance(result, dict) and len(result) == count
        names = list(result) if self.outputs_by_name else list(getattr(self._model, "output_names", None) or [])
        self.output_names = [str(n) for n in names] if len(names) == count else [f"output {i}" for i in range(count)]

    def _differentiate(self, run: Pass, tape: Any, outputs: list[Any], inputs: list[Any]) -> None:
        pairs = zip(self.index.variables, self.index.weights)
        sources = [backing(variable) if weight.trainable else None for variable, weight in pairs] + inputs
        floating = {i: output for i, output in enumerate(outputs) if output.dtype.is_floating}
        cotangents = [tf.cast(seeded.cotangent(o.shape, run.seed, i), o.dtype) for i, o in floating.items()]
        wanted = {i: source for i, source in enumerate(sources) if source is not None}
        found = tape.gradient(list(floating.values()), wanted, cotangents) if floating and wanted else {}
        sketches: list[Sketch | None] = [None] * len(sources)
        for i, source in wanted.items():
            sketches[i] = sketch_of(found.pop(i, None), source)
        run.weight_gradients, run.input_gradients = sketches[: -len(inputs)], sketches[-len(inputs) :]


def _gives(run: Pass, outputs: list[Array]) -> bool:
    """Whether a pass has these outputs. A compiled function rounds otherwise than the same code run eagerly."""
    own = [run.tensors[tensor] for tensor in run.outputs]
    return [a.shape for a in own] == [a.shape for a in outputs] and all(
        np.allclose(a, b, 0, 1e-4 * seeded.rms(np.nan_to_num(b)), True)
        for a, b in zip(own, outputs)
        if a.dtype.kind in "biuf"
    )
