"""Make the probes' inputs from the user's first batch.

A probe has to be something that the user could meet, or it fails right ports. So each row keeps a real token, padding
is where the user's rows have it, and the padding id appears only as padding.
"""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from parity.keras_side import filling
from parity.keras_side.roles import Roles, whole_columns
from parity.keras_side.uses import Use
from parity.recording import seeded
from parity.recording.data import Array

Shapes = Sequence[Sequence[int]]

_MOST_ROWS = 256


class Batch:
    def __init__(self, arrays: list[Array], uses: list[Use]) -> None:
        self.arrays, self.uses, self.roles = arrays, uses, Roles(arrays, uses)

    @property
    def has_choices(self) -> bool:
        """Whether there are ids, masks or special values, which the usual probes leave as the user has them."""
        pairs = zip(self.roles.of, self.uses)
        return any(role != "numbers" or use.marks or use.spans or use.filler is not None for role, use in pairs)

    @property
    def rows_for_choices(self) -> int:
        """How many rows it takes to hold every id, with half of the positions padded."""
        needs = [
            2 * len(filling.pool(use)) / array[:1].size for array, use in zip(self.arrays, self.uses) if array.ndim
        ]
        needs += [min(len(span.ids), filling.MOST_IDS) for use in self.uses if not use.is_plain for span in use.spans]
        return min(max(math.ceil(max(needs, default=0)), 3), _MOST_ROWS)

    def with_numbers(self, seed: int, size: float | None = None, *, spread: bool = False) -> list[Array]:
        """Fresh numbers of this size, or else like the user's. Other inputs stay, unless two of them are equal."""
        arrays = [self._numbers(index, array, seed, size, spread) for index, array in enumerate(self.arrays)]
        for index, array in enumerate(arrays):
            is_repeat = any(np.array_equal(array, earlier) for earlier in arrays[:index])
            if is_repeat and self.roles.of[index] in ("ids", "other"):
                real = self.roles.real(index) if index in self.roles.sequences else None
                arrays[index] = self._chosen(index, array, real, 0)
        return arrays

    def with_shapes(self, shapes: Shapes, seed: int) -> list[Array]:
        """Inputs like the user's, stretched or squeezed to these shapes."""
        pairs = enumerate(zip(self.arrays, shapes))
        arrays = [self._numbers(index, filling.stretched(array, shape), seed, None) for index, (array, shape) in pairs]
        for index, other in self.roles.counted.items():
            shape = shapes[other][0], shapes[other][self.roles.position_axis(other)]
            arrays[index] = _lengths(filling.stretched(self.roles.real(other), shape), arrays[index])
        return arrays

    def with_choices(self, rows: int | None, seed: int) -> list[Array]:
        """Other ids, both padded and unpadded rows, and the constants that an input is compared with."""
        arrays = self.with_shapes([(rows, *a.shape[1:]) if rows else a.shape for a in self.arrays], seed)
        reals = {index: self._fresh_real(index, len(arrays[index]), seed) for index in self.roles.sequences}
        for index, other in self.roles.counted.items():
            arrays[index] = _lengths(reals[other], arrays[index])
        return [self._chosen(index, array, reals.get(index), seed) for index, array in enumerate(arrays)]

    def _fresh_real(self, index: int, rows: int, seed: int) -> Array:
        """The first row is whole and the last has one token. They are sorted, as a port that packs them may need."""
        users, label = self.roles.real(index), f"lengths {self.roles.leader(index)}"
        count = users.shape[1]
        lengths = np.sort(1 + (filling.fractions((rows,), seed, label) * (count - 1)).astype(int))[::-1]
        lengths[0] = count if rows > 1 else lengths[0]
        lengths[-1] = 1 if rows > 2 else lengths[-1]
        real = np.arange(count) < lengths[:, None]
        return real[:, ::-1] if users[:, -1].all() and not users[:, 0].all() else real

    def _numbers(self, index: int, given: Array, seed: int, size: float | None, spread: bool = False) -> Array:
        if self.roles.of[index] != "numbers":
            return given
        users, use, label = self.arrays[index], self.uses[index], f"input {index}"
        whole = whole_columns(users) if use.is_index and given.ndim else np.array(False)
        if size is None or (use.rows and not whole.any()):
            values = filling.blend(users, given.shape, seed, label) if use.filler is None else None
            values = filling.noise_like(users, given.shape, seed, label) if values is None else values
        else:
            values = seeded.probe_input(given.shape, seed, index, size, spread=spread)
        if whole.any() and whole.shape == given.shape[-1:]:  # ids in a matrix of floats
            values = np.where(whole, given, values)
        if index in self.roles.sequences:
            values = np.where((given == use.filler).all(axis=-1, keepdims=True), given, values)
        return np.asarray(values, given.dtype)

    def _chosen(self, index: int, array: Array, real: Array | None, seed: int) -> Array:
        """One input with other values, and padded where it is not `real`."""
        role, use, filler, label = self.roles.of[index], self.uses[index], self.roles.fillers[index], f"choices {index}"
        where = np.ones(array.shape, bool)
        if real is not None:
            axis = self.roles.position_axis(index)
            where = where & real.reshape([n if a in (0, axis) else 1 for a, n in enumerate(array.shape)])
        if use.separator is not None:
            return filling.texts(array.shape, use, max(len(text.split()) for text in array.flat), seed)
        if role == "mask":
            if array.ndim > 2 and array.shape[-1] == array.shape[-2] > 1 and where[..., 0].all():
                where = np.tril(where)  # a square mask may differ for each query
            return np.where(where, 1 if filler == 0 else 0, filler).astype(array.dtype)
        if role == "numbers":
            array = array if real is None else filling.noise_like(self.arrays[index], array.shape, seed, label)
            array = (
                filling.marked(array, use, seed, label) if not use.rows else filling.spanned(array, use, seed, label)
            )
            return np.where(where, array, filler or 0).astype(self.arrays[index].dtype)
        if role == "ids" and filling.pool(use):
            unwanted = filler if real is not None and not self.roles.has_real_filler(index) else None
            chosen = np.full(array.shape, array.flat[0] if real is None else filler, array.dtype)
            chosen[where] = filling.ids(use, int(where.sum()), unwanted, seed, label)
            return chosen
        if role == "ids" and real is not None:
            return np.where(where, np.where(array == filler, array.max(), array), filler).astype(array.dtype)
        if role == "ids" and use.spans:
            return filling.spanned(array, use, seed, label)
        return array if role == "lengths" else filling.other_values(array, index, seed)


def _lengths(real: Array, like: Array) -> Array:
    return real.sum(1).reshape(like.shape).astype(like.dtype)
