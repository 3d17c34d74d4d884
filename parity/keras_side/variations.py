"""Vary what the Keras model leaves free: ids and masks, the number of rows, each free axis, and a second call.

The model holds the middle probe's weights meanwhile. A variation that Keras itself rejects is left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parity.errors import CannotCheck
from parity.keras_side import sizes
from parity.keras_side.batch import Batch, Shapes
from parity.keras_side.calling import Caller
from parity.recording.data import Array, Pass, Variation

_MOST_VALUES = 32_000_000  # of a larger pass only the inputs and the outputs are kept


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
            yield from self._passes("rows", "a batch of one row" if count == 1 else "a batch of 3 rows", arrays)
            shapes = [(min(rows, 2), *shape[1:]) for shape in shapes]
        free = self._free_extents(shapes)
        # Whole values of unknown meaning may be positions, which a shorter axis does not have.
        may_shrink = not any(role == "other" and array.ndim < 3 for role, array in zip(batch.roles, batch.arrays))
        for options in (sizes.shorter(shapes, free) if may_shrink else (), sizes.longer(shapes, free)):
            yield from self._first_accepted(options, seed)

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
        is_whole = all(tensor.size for tensor in run.tensors)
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

    def _free_extents(self, shapes: Shapes) -> list[sizes.Extent]:
        assert self.middle.program is not None
        if (declared := self.middle.program.free_axes) is not None:
            return sizes.extents(self.batch, declared)
        axes = [[axis for axis, size in enumerate(shape) if size > 1] for shape in shapes]
        return [extent for extent in sizes.extents(self.batch, axes) if self._follows(shapes, extent)]

    def _follows(self, shapes: Shapes, extent: sizes.Extent) -> bool:
        """Whether a subclassed model takes a much longer axis, and reads the middle of it too.

        One that picks a few columns takes any number of them, but is not meant to.
        """
        index, axis = min(extent, key=lambda place: self.batch.roles[place[0]] not in ("numbers", "ids"))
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
