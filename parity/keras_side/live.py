"""A recording made on demand from a Keras model in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.errors import CannotCheck
from parity.keras_side import blueprint
from parity.keras_side.batch import Batch
from parity.keras_side.calling import Caller
from parity.keras_side.capture.stand_ins import pointwise_without_strides
from parity.keras_side.inputs import Inputs, as_arrays, declared, given_names, make_up, take
from parity.keras_side.layers import backing, stock_class, to_numpy
from parity.keras_side.libraries import library_of
from parity.keras_side.probes import FAR, MIDDLE, SMALL, Coverage, ProbeWeights, Range, put_draws
from parity.keras_side.state import attributes_kept, model_kept, refresh, require_refreshed, running
from parity.keras_side.training import record_training, trains_without_targets
from parity.keras_side.uses import Use, uses_of
from parity.keras_side.variations import Variations
from parity.program.thresholds import KerasThresholds, branches_on_values, has_log, longest_bound, probe_sizes
from parity.recording.blueprint import Blueprint
from parity.recording.data import Array, Leads, Outline, Pass, Training

_FEW_ROWS = 16  # up to this many rows are never split into batches
_MOST_ROWS = 256
_STEPWISE_VALUES = 4_000_000  # activations of the batch that is compared step by step
_END_TO_END_VALUES = 32_000_000  # activations of each later batch, of which only the outputs are compared
_MOST_FAR_PROBES = 16
_MOST_AIMED_PROBES = 4  # for one size
# The sizes of further probes for a model that branches on its values. Some fall between its threshold and another.
_LADDER = [float(f"{size:.2g}") for size in np.geomspace(0.1, 30, 15)]
_CHEAP_PROBE_VALUES = 2_000_000  # a model with more values in a pass and its weights gets two far probes at most


class LiveRecording:
    """The model is changed only while a pass is being made, and is then put back."""

    def __init__(self, model: Any, inputs: Any = None, *, targets: Any = None, seed: int = 0) -> None:
        library_of(model)
        self.model, self._seed = model, seed
        require_refreshed(model)
        self._targets = None if targets is None else as_arrays(targets, "targets")
        self._inputs = (
            make_up(model, seed, lambda made: self._trial(made)[1]) if inputs is None else take(model, inputs)
        )
        self._caller = Caller(model, self._inputs)
        self._batch_rows = self._chunk_rows = self._inputs.rows
        self._fixed_rows = next((spec.shape[0] for spec in declared(model).values()), None)
        uses = self._survey() if self._needs_survey() else [Use(index) for index in range(len(self._inputs.arrays))]
        self._has_free_rows = self._inputs.divisible and not self._fixed_rows
        self._batch = Batch(self._inputs.part(0, self._batch_rows).arrays, uses)
        self._batch.arrays = self._arrays(0, self._batch_rows)
        self._unread = [self._middle()]  # made now, so that a model that cannot run is refused at once
        self._middle_ends = self._unread[0].with_ends_only()
        self.outline = Outline(
            name=model.name,
            seed=seed,
            precision=self._caller.index.precision,
            weights=self._caller.index.weights,
            input_names=self._inputs.shown_names,
            inputs_by_name=self._inputs.form == "dict",
            output_names=self._caller.output_names,
            outputs_by_name=self._caller.outputs_by_name,
            rows=self._inputs.rows,
            made_up_inputs=inputs is None,
            given_names=given_names(model),
        )

    def weight(self, index: int) -> Array:
        return to_numpy(backing(self._caller.index.variables[index]))

    def probes(self, drawn: Sequence[int] = ()) -> Iterator[Pass]:
        # No name may hold a pass once it is yielded, so that only one is in memory at a time.
        if drawn or not self._unread:
            self._unread = [self._middle(drawn)]
        self._middle_ends = self._unread[0].with_ends_only()
        middle = self._middle_ends
        yield self._unread.pop()
        yield self._probe(SMALL, self._seed + 1, drawn)
        values = sum(tensor.size for tensor in middle.tensors) + self.outline.size
        yield from self._covering(FAR, _MOST_FAR_PROBES if values < _CHEAP_PROBE_VALUES else 2, drawn)
        assert middle.program is not None
        nodes = list(middle.program.all_nodes())
        yield from self._aimed(probe_sizes(KerasThresholds(middle.program)(nodes), has_log(nodes)))
        if values < _CHEAP_PROBE_VALUES and branches_on_values(nodes):
            yield from self._aimed(_LADDER, most=1)
        lengths = Leads(length=longest_bound(nodes, middle.program.values))
        yield from self._varied(lambda variations: [*variations, *variations.led_by(lengths)])

    def aimed(self, leads: Leads) -> Iterator[Pass]:
        yield from self._aimed(leads.sizes)
        if leads.marks or leads.length:
            yield from self._varied(lambda variations: list(variations.led_by(leads)))

    def runs(self, weights: Sequence[Array] | None = None) -> Iterator[Pass]:
        with self.holding(weights):
            run = self._caller.watched("own", "data", self._batch.arrays, self._seed)
        with self.holding(weights):
            run.predicted = self._caller.outputs(self._batch.arrays)
        yield run
        del run
        for start in range(self._batch_rows, self._inputs.rows, self._chunk_rows):
            with self.holding(weights):
                rows = self._caller.unwatched(f"rows from {start}", "rows", self._arrays(start, self._chunk_rows), 0)
            yield rows

    def training(self, weights: Sequence[Array] | None = None) -> Training | None:
        if self._targets is None and not trains_without_targets(self.model):
            return None
        if self._targets is not None and self._targets.rows != self._inputs.rows:
            raise CannotCheck(f"there are {self._inputs.rows} rows of inputs, but {self._targets.rows} of targets")
        batch = replace(self._inputs, arrays=self._batch.arrays)
        with self.holding(weights), running(), pointwise_without_strides(self._caller.index.layers):
            tensors, targets = (
                self._caller.tensors(batch.arrays),
                self._targets and self._targets.part(0, self._batch_rows),
            )
            return record_training(self._caller.index, batch, tensors, targets, self.outline)

    def blueprint(self) -> Blueprint:
        rows = 2 if self._has_free_rows else None
        arrays = [array[:rows] for array in self._batch.arrays]
        with self._caller.state_kept():
            resized = self._variations(is_stateful=False).resized(len(arrays[0]) + 1)
            return blueprint.draw(self._caller, arrays, resized, self._targets)

    @contextmanager
    def holding(self, weights: Sequence[Array] | None) -> Iterator[None]:
        """Whatever happens to the model's state in here is undone, and it starts with these weights."""
        with self._caller.state_kept():
            if weights is not None:
                self.assign(weights)
            yield

    def assign(self, weights: Sequence[Array]) -> None:
        for variable, values in zip(self._caller.index.variables, weights):
            backing(variable).assign(np.asarray(values, backing(variable).dtype.as_numpy_dtype))
        refresh(self.model)

    # The inputs.

    def _needs_survey(self) -> bool:
        """A few rows of plain measurements need none, which saves a call."""
        is_plain = all(
            a.dtype.kind == "f" and not (a == np.rint(a)).all(axis=0).any()
            for a in self._inputs.part(0, _FEW_ROWS).arrays
            if a.ndim
        )
        is_masked = any(stock_class(layer) == "Masking" for layer in self.model._flatten_layers())
        return not (is_plain and declared(self.model)) or is_masked or self._inputs.rows > _FEW_ROWS

    def _survey(self) -> list[Use]:
        """A trial call builds the model, and shows what the inputs stand for and how many rows fit in memory."""
        sample = (
            self._inputs
            if self._inputs.rows <= _FEW_ROWS and not self._fixed_rows
            else self._inputs.part(0, self._fixed_rows or 2)
        )
        try:
            trial, uses = self._trial(sample)
        except CannotCheck:
            if sample is self._inputs or declared(self.model):
                raise
            self._inputs = replace(self._inputs, has_batch_axis=False)  # such as the nodes of a graph
            return self._trial(self._inputs)[1]
        if self._inputs.divisible and self._inputs.rows > _FEW_ROWS:
            per_row = sum(tensor.size for tensor in trial.tensors) // sample.rows
            self._batch_rows = self._fixed_rows or min(
                max(_STEPWISE_VALUES // per_row, 2), _MOST_ROWS, self._inputs.rows
            )
            self._chunk_rows = self._fixed_rows or max(_END_TO_END_VALUES // per_row, 2)
        return uses

    def _trial(self, inputs: Inputs) -> tuple[Pass, list[Use]]:
        caller = Caller(self.model, inputs)
        if not declared(self.model):  # a subclassed model may say it is built before its layers are
            with model_kept(self.model):
                caller.outputs(inputs.arrays)
        with caller.state_kept():
            run = caller.watched("trial", "data", inputs.arrays, self._seed)
        return run, uses_of(run, caller.index.layer_at)

    def _arrays(self, start: int, count: int) -> list[Array]:
        """Some of the user's rows. Ids that were given as whole floats become integers, as Keras takes either."""
        pairs = zip(self._inputs.part(start, count).arrays, self._batch.roles.of)
        return [a.astype(np.int64) if role == "ids" and a.dtype.kind == "f" else a for a, role in pairs]

    # The probes.

    def _middle(self, drawn: Sequence[int] = ()) -> Pass:
        return self._probe(MIDDLE, self._seed, drawn)

    def _aimed(self, sizes: Sequence[float], most: int = _MOST_AIMED_PROBES) -> Iterator[Pass]:
        for size in sizes:
            with suppress(CannotCheck):  # Keras itself may not take such values
                yield from self._covering(Range.aimed_at(size), most if size > 1 else 1, ())

    def _covering(self, target: Range, most: int, drawn: Sequence[int]) -> Iterator[Pass]:
        """Probes of one range, until every layer has gone far enough in both directions."""
        coverage = Coverage(target.reach)
        for turn in range(most):
            probe = [self._probe(target, self._seed + 2 + turn, drawn)]
            if target.signed and not all(np.isfinite(probe[0].tensors[n] * 1.0).all() for n in probe[0].outputs):
                target = replace(target, signed=False)  # the model takes the root or the logarithm of a weight
                probe = [self._probe(target, self._seed + 2 + turn, drawn)]
            yield coverage.noted(probe.pop())
            if coverage.is_complete:
                return

    def _probe(self, target: Range, seed: int, drawn: Sequence[int]) -> Pass:
        """If Keras rejects inputs of the probe's size, they are like the user's, and only the weights go that far."""
        if target is not MIDDLE:
            with suppress(CannotCheck):
                return self._probe_on(
                    self._batch.with_numbers(seed, target.size, spread=target.spread), target, seed, drawn
                )
        run = self._probe_on(self._batch.with_numbers(seed), target, seed, drawn)
        run.keeps_range = target is not MIDDLE
        return run

    def _probe_on(self, arrays: list[Array], target: Range, seed: int, drawn: Sequence[int]) -> Pass:
        numbers = [index for index, role in enumerate(self._batch.roles.of) if role == "numbers"]
        with model_kept(self.model), attributes_kept(self.model) as has_changed:
            weights = ProbeWeights(self._caller.index, target, seed, drawn)
            watched = partial(self._caller.watched, f"{target.name} probe", target.kind, arrays, seed)
            run = watched(weights.before_layer, numbers if target is MIDDLE else None)
            if weights.came_too_late(run):
                put_draws(self._caller.index, weights.draws, seed)
                run = watched(None, numbers if target is MIDDLE else None)
            self._sets_attributes = has_changed()
        run.draws, run.varies = weights.draws, "constants" if target.is_aimed else None
        return run

    def _varied(self, make: Callable[[Variations], list[Pass]]) -> list[Pass]:
        """Make some variations at once, while the model holds the middle probe's weights."""
        index, middle, program = self._caller.index, self._middle_ends, self._middle_ends.program
        assert program is not None
        is_stateful = (
            self._sets_attributes
            or any(getattr(layer, "stateful", False) for layer in index.layers)
            or any(node.kind != "add_loss" for node in program.effects)
        )
        with self._caller.state_kept():
            put_draws(index, middle.draws, middle.seed)
            return make(self._variations(is_stateful=is_stateful))

    def _variations(self, *, is_stateful: bool) -> Variations:
        batch = Batch(self._batch.arrays, uses_of(self._middle_ends, self._caller.index.layer_at))
        return Variations(self._caller, batch, self._middle_ends, self._has_free_rows, is_stateful)
