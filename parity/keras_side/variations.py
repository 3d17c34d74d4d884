"""Vary what the Keras model leaves free: ids and masks, the number of rows, each free axis, and a second call.

The model holds the middle probe's weights meanwhile. A variation that Keras itself rejects is left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.errors import CannotCheck
from parity.keras_side import sizes
from parity.keras_side.batch import Batch, Shapes
from parity.keras_side.calling import Caller
from parity.layers.stepped import SteppedPass
from parity.recording.data import Array, Leads, Pass, Variation

_MOST_VALUES = 32_000_000  # of a larger pass only the inputs and the outputs are kept
_MOST_INPUT_VALUES = 200_000  # of a probe that has to pass some length


@dataclass
class Variations:
    caller: Caller
    batch: Batch
    middle: Pass  # only its inputs and its outputs need values
    has_free_rows: bool
    is_stateful: bool

    def __iter__(self) -> Iterator[Pass]:
        batch, seed, shapes = self.batch, self.middle.seed + 100, [array.shape for array in self.batch.arrays]
        rows = shapes[0][0] if self.has_free_rows else None
        if self.is_stateful:
            yield from self._passes("state", "a second call", batch.with_numbers(seed))
        if batch.has_choices:
            arrays = batch.with_choices(rows and max(rows, batch.rows_for_choices), seed)
            yield from self._passes("choices", "other ids, masks and padding", arrays)
        if rows:
            count = 1 if rows > 1 else 3
            arrays = batch.with_shapes([(count, *shape[1:]) for shape in shapes], seed)
            if count == 1 and batch.roles.is_masked:  # so that one batch has no whole row
                arrays = [array[1:2] for array in batch.with_choices(3, seed)]
            yield from self._passes("rows", "a batch of one row" if count == 1 else "a batch of 3 rows", arrays)
        few, free = self._few_rows(2), self._free
        # Whole values of unknown meaning may be positions, which a shorter axis does not have.
        may_shrink = not any(role == "other" and array.ndim < 3 for role, array in zip(batch.roles.of, batch.arrays))
        for options in (*(sizes.shorter(few, free) if may_shrink else ()), sizes.longer(few, free)):
            yield from self._first_accepted(options, seed)

    def led_by(self, leads: Leads) -> Iterator[Pass]:
        """Probes whose inputs hold these marks, or pass this length."""
        batch, seed, shapes = self.batch, self.middle.seed + 200, self._few_rows(1)
        if leads.marks:
            marked = Batch(batch.arrays, [replace(use, marks=[*use.marks, *leads.marks]) for use in batch.uses])
            marked.roles = batch.roles
            rows = max(len(batch.arrays[0]), 3) if self.has_free_rows else None
            yield from self._passes("choices", "the values that PyTorch tests for", marked.with_choices(rows, seed))
        if leads.length:
            batch_axis = [{(index, 0) for index in range(len(shapes))}] * self.has_free_rows
            options = sizes.beyond(shapes, self._free or batch_axis, leads.length)
            yield from self._first_accepted((o for o in options if sum(map(math.prod, o)) < _MOST_INPUT_VALUES), seed)

    def resized(self, rows: int) -> Iterator[list[Array]]:
        """Inputs with this many rows in which every free axis is longer, and then some that Keras is surer to take."""
        shapes = [(rows, *shape[1:]) if self.has_free_rows else shape for shape in self._few_rows(1)]
        for option in (*sizes.longer(shapes, self._free), *([shapes] if self.has_free_rows else [])):
            yield self.batch.with_shapes(option, self.middle.seed)

    def _few_rows(self, most: int) -> Shapes:
        shapes = [array.shape for array in self.batch.arrays]
        return [(min(shape[0], most), *shape[1:]) for shape in shapes] if self.has_free_rows else shapes

    def _first_accepted(self, options: Iterable[Shapes], seed: int) -> list[Pass]:
        for shapes in options:
            words = f"inputs of the shape {' and '.join(map(str, shapes))}"
            if found := self._passes("sizes", words, self.batch.with_shapes(shapes, seed)):
                return found
        return []

    def _passes(self, varies: Variation, words: str, arrays: list[Array]) -> list[Pass]:
        """One pass on these inputs, or none if Keras rejects them."""
        middle, name = self.middle, f"probe with {words}"
        growth = max(new.size / old.size for new, old in zip(arrays, self.batch.arrays))
        try:
            with self.caller.state_kept():
                if varies == "state":
                    self.caller.outputs([middle.tensors[tensor] for tensor in middle.inputs])
                is_large = growth * sum(tensor.size for tensor in middle.tensors) > _MOST_VALUES
                run = (self.caller.unwatched if is_large else self.caller.watched)(name, "middle", arrays, middle.seed)
        except CannotCheck:
            return []
        run.varies, run.draws = varies, middle.draws
        steps = (step for step in SteppedPass.of(run).steps if step.inputs)
        is_whole = all(t.size for t in run.tensors) and all(s.takes(run.tensors[s.inputs[0]].shape) for s in steps)
        return [run] if is_whole and self._is_sound(arrays, [run.tensors[tensor] for tensor in run.outputs]) else []

    def _is_sound(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        """Whether Keras gave numbers, and as many rows as it was given. A reshape to a fixed size makes other rows."""
        before, rows = [self.middle.tensors[tensor] for tensor in self.middle.outputs], self.batch.arrays[0].shape[:1]
        return len(outputs) == len(before) and all(
            new.ndim == old.ndim
            and (old.shape[:1] != rows or new.shape[:1] == inputs[0].shape[:1])
            and (new.dtype.kind != "f" or np.isfinite(new).all() or not np.isfinite(old).all())
            for new, old in zip(outputs, before)
        )

    @cached_property
    def _free(self) -> list[sizes.Extent]:
        """Ids whose rows have a form keep their length, since stretching would break that form."""
        formed = {i for i, use in enumerate(self.batch.uses) if use.rows and self.batch.roles.of[i] == "other"}
        return [extent for extent in self._extents() if formed.isdisjoint(index for index, _ in extent)]

    def _extents(self) -> list[sizes.Extent]:
        assert self.middle.program is not None
        if (declared := self.middle.program.free_axes) is not None:
            return sizes.extents(self.batch, declared)
        shapes = self._few_rows(2)  # the last axis of an image or a sequence has its channels
        axes = [[a for a, size in enumerate(shape[: max(len(shape) - 1, 2)]) if size > 1] for shape in shapes]
        axes = [
            [*found, len(shape) - 1] if role != "numbers" and len(shape) > 2 else found
            for found, shape, role in zip(axes, shapes, self.batch.roles.of)
        ]
        return [extent for extent in sizes.extents(self.batch, axes) if self._follows(shapes, extent)]

    def _follows(self, shapes: Shapes, extent: sizes.Extent) -> bool:
        """Whether a subclassed model takes a much longer axis, and reads the middle of it too.

        One that picks a few columns takes any number of them, but is not meant to.
        """
        index, axis = min(extent, key=lambda place: self.batch.roles.of[place[0]] not in ("numbers", "ids"))
        for option in sizes.longer(shapes, [extent]):
            arrays = self.batch.with_shapes(option, 0)
            if self.batch.has_choices:
                arrays = Batch(arrays, self.batch.uses).with_choices(None, 0)
            changed = np.moveaxis(arrays[index].copy(), axis, 0)
            inner = slice(shapes[index][axis], -1)
            changed[inner] = changed[:1] if math.prod(changed[inner].shape) else changed[inner]
            try:
                first = self._outputs(arrays)
                second = self._outputs([*arrays[:index], np.moveaxis(changed, 0, axis), *arrays[index + 1 :]])
            except CannotCheck:
                continue
            return self._is_sound(arrays, first) and not all(map(np.array_equal, first, second))
        return False

    def _outputs(self, arrays: list[Array]) -> list[Array]:
        with self.caller.state_kept():
            return self.caller.outputs(arrays)
