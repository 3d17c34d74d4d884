"""A recording made on demand from a Keras model in this process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
import tensorflow as tf

from parity.errors import CannotCheck
from parity.keras_side.capture import Capture, tensors_in
from parity.keras_side.inputs import Inputs, as_arrays, declared, make_up, mask_value, tables_fed, take
from parity.keras_side.layers import Index, backing, library_of, to_numpy
from parity.keras_side.probes import FAR, MIDDLE, SMALL, Coverage, ProbeWeights, Range, probe_input
from parity.keras_side.state import model_kept, refresh, require_refreshed, running
from parity.keras_side.training import record_training, sketch_of
from parity.recording import seeded
from parity.recording.data import Array, Outline, Pass, PassKind, Sketch, Training

_FEW_ROWS = 16  # up to this many rows are never split into batches
_MOST_ROWS = 256
_STEPWISE_VALUES = 4_000_000  # activations of the batch that is compared step by step
_END_TO_END_VALUES = 32_000_000  # activations of each later batch, of which only the outputs are compared
_MOST_FAR_PROBES = 16
_CHEAP_PROBE_VALUES = 2_000_000  # a model with more values in a pass and its weights gets two far probes at most


class LiveRecording:
    """The model is changed only while a pass is being made, and is then put back."""

    def __init__(self, model: Any, inputs: Any = None, *, targets: Any = None, seed: int = 0) -> None:
        library_of(model)
        self.model, self._seed = model, seed
        require_refreshed(model)
        self._targets = None if targets is None else as_arrays(targets, "targets")
        self._inputs = make_up(model, seed, self._trial_pass) if inputs is None else take(model, inputs)
        self._batch_rows, self._chunk_rows = self._inputs.rows, self._inputs.rows
        self._ids: set[int] = set()
        fixed = next((spec.shape[0] for spec in declared(model).values()), None)
        whole = [a.dtype.kind == "f" and np.array_equal(a[:2], np.rint(a[:2])) for a in self._inputs.arrays if a.ndim]
        if not declared(model) or any(whole) or self._inputs.rows > _FEW_ROWS:
            self._find_ids_and_batch_sizes(fixed)
        self._index = Index(model)
        self._batch = self._with_integer_ids(self._inputs.part(0, self._batch_rows))
        self._first = self._probe(MIDDLE, seed, gradients=True)
        self.outline = Outline(
            name=model.name,
            seed=seed,
            precision=self._index.precision,
            weights=self._index.weights,
            input_names=self._inputs.shown_names,
            inputs_by_name=self._inputs.form == "dict",
            output_names=self._output_names,
            outputs_by_name=self._outputs_by_name,
            rows=self._inputs.rows,
            made_up_inputs=inputs is None,
        )

    def weight(self, index: int) -> Array:
        return to_numpy(backing(self._index.variables[index]))

    def probes(self, drawn: Sequence[int] = ()) -> Iterator[Pass]:
        # No name may hold a pass once it is yielded, so that only one is in memory at a time.
        first = None if drawn else self.__dict__.pop("_first", None)
        ready = [first or self._probe(MIDDLE, self._seed, drawn, gradients=True)]
        del first
        is_cheap = (
            sum(tensor.size for tensor in ready[0].tensors)
            + sum(v.shape.num_elements() for v in map(backing, self._index.variables))
            < _CHEAP_PROBE_VALUES
        )
        yield ready.pop()
        yield self._probe(SMALL, self._seed + 1, drawn)
        coverage = Coverage()
        for turn in range(_MOST_FAR_PROBES if is_cheap else 2):
            yield coverage.noted(self._probe(FAR, self._seed + 2 + turn, drawn))
            if coverage.is_complete:
                return

    def runs(self, weights: Sequence[Array] | None = None) -> Iterator[Pass]:
        with self.holding(weights):
            run = self._call("own", "data", self._batch, Capture(self._index, self._seed))
        run.predicted = self._predicted(self._batch, weights)
        yield run
        del run
        for start in range(self._batch_rows, self._inputs.rows, self._chunk_rows):
            inputs = self._with_integer_ids(self._inputs.part(start, self._chunk_rows))
            tensors, count = [*inputs.arrays, *self._predicted(inputs, weights)], len(inputs.arrays)
            yield Pass(f"rows from {start}", "rows", tensors, list(range(count)), list(range(count, len(tensors))))

    def training(self, weights: Sequence[Array] | None = None) -> Training | None:
        if self._targets is None:
            return None
        if self._targets.rows != self._inputs.rows:
            raise CannotCheck(f"there are {self._inputs.rows} rows of inputs, but {self._targets.rows} of targets")
        with self.holding(weights, changing=True), running():
            tensors, targets = self._tensors(self._batch), self._targets.part(0, self._batch_rows)
            return record_training(self._index, self._batch, tensors, targets, self.outline)

    @contextmanager
    def holding(self, weights: Sequence[Array] | None, *, changing: bool = False) -> Iterator[None]:
        """Whatever happens to the model's state in here is undone, and it starts with these weights."""
        with model_kept(self.model, everything=changing or weights is not None):
            if weights is not None:
                self.assign(weights)
            yield

    def assign(self, weights: Sequence[Array]) -> None:
        for variable, values in zip(self._index.variables, weights):
            backing(variable).assign(np.asarray(values, backing(variable).dtype.as_numpy_dtype))
        refresh(self.model)

    def _predict(self, inputs: Any) -> Any:
        """Make the call that `predict()` makes. A plain call would leave each layer to its own default mode."""
        if not hasattr(self.model, "predict_step"):  # a bare layer
            return self.model(inputs, training=False)
        if isinstance(inputs, list):  # Keras 2 would take a bare list for inputs, targets and weights
            return self.model.predict_step((inputs,))
        return self.model.predict_step(library_of(self.model).utils.pack_x_y_sample_weight(inputs))

    def _predicted(self, inputs: Inputs, weights: Sequence[Array] | None) -> list[Array]:
        """The outputs of a call that nothing watches."""
        with self.holding(weights), running():
            return list(map(to_numpy, tensors_in(self._predict(inputs.packed(self._tensors(inputs))))))

    def _find_ids_and_batch_sizes(self, fixed_rows: int | None) -> None:
        """A trial call builds the model, and shows which inputs are ids and how many rows fit in memory."""
        sample = self._inputs.part(0, fixed_rows or 2)
        trial = self._trial_pass(sample)
        self._ids = set(tables_fed(trial))
        if self._inputs.divisible and self._inputs.rows > _FEW_ROWS:
            per_row = sum(tensor.size for tensor in trial.tensors) // sample.rows
            self._batch_rows = fixed_rows or min(max(_STEPWISE_VALUES // per_row, 2), _MOST_ROWS, self._inputs.rows)
            self._chunk_rows = fixed_rows or max(_END_TO_END_VALUES // per_row, 2)

    def _trial_pass(self, inputs: Inputs) -> Pass:
        if not declared(self.model):  # a subclassed model may say it is built before its layers are
            with model_kept(self.model, everything=False), running():
                self._predict(inputs.packed(self._tensors(inputs)))
        with model_kept(self.model, everything=False):
            return self._call("trial", "data", inputs, Capture(Index(self.model), self._seed))

    def _with_integer_ids(self, inputs: Inputs) -> Inputs:
        """Turn ids that were given as whole floats into integers. Keras takes either."""
        arrays = list(inputs.arrays)
        for index in self._ids:
            if arrays[index].dtype.kind == "f" and np.array_equal(arrays[index], np.rint(arrays[index])):
                arrays[index] = arrays[index].astype(np.int64)
        return replace(inputs, arrays=arrays)

    def _tensors(self, inputs: Inputs) -> list[Any]:
        dtypes = [spec.dtype for spec in declared(self.model).values()] or [a.dtype for a in inputs.arrays]
        return [tf.cast(tf.constant(array), dtype) for array, dtype in zip(inputs.arrays, dtypes)]

    def _is_continuous(self, index: int) -> bool:
        """Whether an input is real-valued data, and so neither ids nor a mask. Only such inputs are probed."""
        array = self._batch.arrays[index]
        is_mask = len(self._batch.arrays) > 1 and array.dtype.kind == "f" and np.isin(array, (0, 1)).all()
        return array.dtype.kind == "f" and index not in self._ids and not is_mask

    def _probe(self, target: Range, seed: int, drawn: Sequence[int] = (), *, gradients: bool = False) -> Pass:
        filler = mask_value(self.model)
        arrays = [
            probe_input(array, target, seed, index, filler) if self._is_continuous(index) else array
            for index, array in enumerate(self._batch.arrays)
        ]
        with self.holding(None, changing=True):
            weights = ProbeWeights(self._index, target, seed, drawn)
            capture = Capture(self._index, seed, weights.before_layer)
            inputs, kind = replace(self._batch, arrays=arrays), cast(PassKind, target.name)
            run = self._call(f"{kind} probe", kind, inputs, capture, gradients=gradients)
        run.draws = weights.draws
        return run

    def _call(self, name: str, kind: PassKind, inputs: Inputs, capture: Capture, *, gradients: bool = False) -> Pass:
        with running():
            tensors = self._tensors(inputs)
            watched = [t if gradients and self._is_continuous(i) else None for i, t in enumerate(tensors)]
            with tf.GradientTape(watch_accessed_variables=gradients) as tape, capture.watching(tensors):
                tape.watch([tensor for tensor in watched if tensor is not None])
                result = self._predict(inputs.packed(tensors))
            outputs = tensors_in(result)
            if not outputs:
                raise CannotCheck("the Keras model returns no tensor")
            run = capture.result(name, kind, outputs)
            for number, array in zip(run.inputs, inputs.arrays):
                run.tensors[number] = array
            self._name_outputs(result, len(outputs))
            if gradients:
                self._differentiate(run, tape, outputs, watched)
        return run

    def _name_outputs(self, result: Any, count: int) -> None:
        self._outputs_by_name = isinstance(result, dict) and len(result) == count
        names = list(result) if self._outputs_by_name else list(getattr(self.model, "output_names", None) or [])
        self._output_names = [str(n) for n in names] if len(names) == count else [f"output {i}" for i in range(count)]

    def _differentiate(self, run: Pass, tape: Any, outputs: list[Any], inputs: list[Any]) -> None:
        pairs = zip(self._index.variables, self._index.weights)
        sources = [backing(variable) if weight.trainable else None for variable, weight in pairs] + inputs
        floating = {i: output for i, output in enumerate(outputs) if output.dtype.is_floating}
        cotangents = [tf.cast(seeded.cotangent(o.shape, run.seed, i), o.dtype) for i, o in floating.items()]
        wanted = {i: source for i, source in enumerate(sources) if source is not None}
        found = tape.gradient(list(floating.values()), wanted, cotangents) if floating and wanted else {}
        sketches: list[Sketch | None] = [None] * len(sources)
        for i, source in wanted.items():
            sketches[i] = sketch_of(found.pop(i, None), source)
        run.weight_gradients, run.input_gradients = sketches[: -len(inputs)], sketches[-len(inputs) :]
