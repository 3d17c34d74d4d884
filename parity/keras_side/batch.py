"""The user's first batch, with what each input stands for. The probes' inputs are made from it.

A probe has to be something that the user could meet, or it fails right ports. So each row keeps a real token, padding
is where the user's rows have it, and the padding id appears only as padding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parity.keras_side.uses import Use
from parity.recording import seeded
from parity.recording.data import Array

Shapes = Sequence[Sequence[int]]

_MOST_IDS = 256  # a larger table is sampled
_LOW_IDS = 8  # special tokens come first


class Batch:
    """Each input is "numbers", "ids", a padding "mask", the "lengths" of the rows, or "other" whole values."""

    def __init__(self, arrays: list[Array], uses: list[Use]) -> None:
        self.arrays, self.uses = arrays, uses
        self.roles = [_role(array, use, len(arrays)) for array, use in zip(arrays, uses)]
        self._real = {index: real for index in range(len(arrays)) if (real := self._own_real(index)) is not None}
        self._counted: dict[int, int] = {}  # for each input of lengths, the sequence whose real positions it counts
        for index in (index for index, role in enumerate(self.roles) if role == "other"):
            for other in (o for o in self._real if np.array_equal(arrays[index].ravel(), self._users_real(o).sum(1))):
                self.roles[index], self._counted[index] = "lengths", other

    @property
    def has_choices(self) -> bool:
        """Whether there are ids, masks or special values, which the usual probes leave as the user has them."""
        return any(role != "numbers" or use.marks or use.filler is not None for role, use in zip(self.roles, self.uses))

    @property
    def rows_for_choices(self) -> int:
        """How many rows it takes to hold every id, with half of the positions padded."""
        needs = (
            2 * len(self._pool(i, 0) or self.uses[i].vocabulary[:_MOST_IDS][::3]) / array[:1].size
            for i, array in enumerate(self.arrays)
            if array.ndim
        )
        return min(max(math.ceil(max(needs, default=0)), 3), _MOST_IDS)

    def with_numbers(self, seed: int, size: float | None = None, *, spread: bool = False) -> list[Array]:
        """Fresh numbers of this size, or else like the user's. Other inputs stay, unless two of them are equal."""
        arrays = [self._numbers(index, array, seed, size, spread) for index, array in enumerate(self.arrays)]
        for index, array in enumerate(arrays):
            is_repeat = any(np.array_equal(array, earlier) for earlier in arrays[:index])
            if is_repeat and self.roles[index] in ("ids", "other"):
                arrays[index] = self._chosen(index, array, self._users_real(index) if index in self._real else None, 0)
        return arrays

    def with_shapes(self, shapes: Shapes, seed: int) -> list[Array]:
        """Inputs like the user's, stretched or squeezed to these shapes."""
        arrays = [
            self._numbers(i, _stretched(a, shape), seed, None) for i, (a, shape) in enumerate(zip(self.arrays, shapes))
        ]
        for index, other in self._counted.items():
            real = _stretched(self._users_real(other), (shapes[other][0], shapes[other][self._position_axis(other)]))
            arrays[index] = real.sum(1).reshape(shapes[index]).astype(arrays[index].dtype)
        return arrays

    def with_choices(self, rows: int | None, seed: int) -> list[Array]:
        """Other ids, both padded and unpadded rows, and the constants that an input is compared with."""
        arrays = self.with_shapes([(rows, *a.shape[1:]) if rows else a.shape for a in self.arrays], seed)
        reals = {index: self._fresh_real(index, len(arrays[index]), seed) for index in self._real}
        for index, other in self._counted.items():
            arrays[index] = reals[other].sum(1).reshape(arrays[index].shape).astype(arrays[index].dtype)
        return [self._chosen(index, array, reals.get(index), seed) for index, array in enumerate(arrays)]

    # Padding. A `real` array is (rows, positions), and is True where there is no padding.

    def _position_axis(self, index: int) -> int:
        shape = self.arrays[index].shape
        return max(axis for axis, size in enumerate(shape) if size > 1) if self.roles[index] == "mask" else 1

    def _filler(self, index: int) -> Any:
        """Without a filler of Keras's own, 0 is the usual padding id, and a port may well treat it so."""
        use, array = self.uses[index], self.arrays[index]
        if self.roles[index] == "mask":
            return int(not array.any())
        return 0 if use.filler is None and self.roles[index] == "ids" and use.rows and use.is_plain else use.filler

    def _own_real(self, index: int) -> Array | None:
        """The real positions by one input's own values, or None if it is no sequence that can be padded."""
        array, role, filler = self.arrays[index], self.roles[index], self._filler(index)
        if filler is None or array.ndim < 2 + (role == "numbers") or array.shape[self._position_axis(index)] < 2:
            return None
        filled = np.moveaxis(array != filler, self._position_axis(index), 1)
        filled = filled.reshape(*filled.shape[:2], -1).any(-1)
        return np.logical_or.accumulate(filled, 1) & np.logical_or.accumulate(filled[:, ::-1], 1)[:, ::-1]

    def _leader(self, index: int) -> int:
        """The input that says where a group is padded: its mask, or one that Keras masks, or else its tokens."""
        group, shape = self.uses[index].group, self._real[index].shape
        members = (o for o, real in self._real.items() if self.uses[o].group == group and real.shape == shape)
        return max(members, key=lambda o: (self.roles[o] == "mask", self.uses[o].filler is not None, self.uses[o].rows))

    def _users_real(self, index: int) -> Array:
        real = self._real[self._leader(index)]
        return real | ~real.any(1, keepdims=True)

    def _fresh_real(self, index: int, rows: int, seed: int) -> Array:
        """The first row is whole and the last has one token. They are sorted, as a port that packs them may need."""
        users = self._users_real(index)
        count = users.shape[1]
        lengths = np.sort(1 + (_fractions((rows,), seed, f"lengths {self._leader(index)}") * (count - 1)).astype(int))
        lengths[0], lengths[-1] = (1, count) if rows > 2 else (lengths[0], count if rows > 1 else lengths[0])
        real = np.arange(count) < lengths[::-1, None]
        return real[:, ::-1] if users[:, -1].all() and not users[:, 0].all() else real

    # Values.

    def _numbers(self, index: int, given: Array, seed: int, size: float | None, spread: bool = False) -> Array:
        if self.roles[index] != "numbers":
            return given
        use, values = self.uses[index], seeded.noise(given.shape, seed, f"input {index}")
        whole = _whole_columns(self.arrays[index]) if use.is_index and given.ndim else np.array(False)
        if size is None or (use.rows and not whole.any()):
            values = _like(self.arrays[index], values)
        else:
            values *= size * (seeded.gains(given.shape[-1], seed, "input") if spread and given.ndim else 1)
        if whole.any() and whole.shape == given.shape[-1:]:  # ids in a matrix of floats
            values = np.where(whole, given, values)
        if index in self._real:
            values = np.where((given == use.filler).all(axis=-1, keepdims=True), given, values)
        return np.asarray(values, given.dtype)

    def _pool(self, index: int, seed: int) -> list[Any]:
        """The ids that a probe should hold, if any id may stand at any place of this input."""
        use = self.uses[index]
        if self.roles[index] != "ids" or use.separator is not None or (use.rows and not use.is_plain):
            return []
        if use.vocabulary or use.rows <= _MOST_IDS:
            return list(dict.fromkeys(use.vocabulary)) or list(range(use.rows))
        marked = (int(mark) + offset for mark in use.marks for offset in (-1, 0, 1) if 0 < mark < use.rows - 1)
        return [*range(_LOW_IDS), use.rows - 1, *marked]

    def _chosen(self, index: int, array: Array, real: Array | None, seed: int) -> Array:
        """One input with other values, and padded where it is not `real`."""
        role, use, filler, label = self.roles[index], self.uses[index], self._filler(index), f"choices {index}"
        where = np.ones(array.shape, bool)
        if real is not None:
            axis = self._position_axis(index)
            where = where & real.reshape([n if a in (0, axis) else 1 for a, n in enumerate(array.shape)])
        if use.separator is not None:
            return texts(array.shape, use, max(len(text.split()) for text in array.flat), seed)
        if role == "mask":
            return np.where(where, 1 - filler, filler).astype(array.dtype)
        if role == "numbers":
            array = _like(self.arrays[index], seeded.noise(array.shape, seed, label)) if real is not None else array
            return np.where(where, _marked(array, use, seed, label), filler or 0).astype(self.arrays[index].dtype)
        if pool := self._pool(index, seed):
            if real is not None and not self._has_real_filler(index):
                pool = [value for value in pool if value != filler] or pool
            if use.rows > _MOST_IDS and not use.vocabulary:
                more = _fractions((max(where.sum() - len(pool), 0),), seed, f"{label} more")
                pool += [n for n in (1 + more * (use.rows - 1)).astype(int).tolist() if n != filler]
            ids = np.resize(np.array(pool, array.dtype), where.sum())
            array = np.full(array.shape, pool[0] if real is None else filler, array.dtype)
            array[where] = ids[np.argsort(_fractions(ids.shape, seed, label), kind="stable")]
            return array
        if real is not None and role == "ids":
            return np.where(where, np.where(array == filler, array.max(), array), filler).astype(array.dtype)
        return array if role == "lengths" else _other_values(array, index, seed)

    def _has_real_filler(self, index: int) -> bool:
        """Whether the padding id also stands for something, as the first token type does."""
        is_filler = (self.arrays[index] == self._filler(index)).reshape(*self._real[index].shape, -1).any(-1)
        is_led = self._leader(index) != index
        return bool((is_filler & self._users_real(index)).any()) and (is_led or self.uses[index].filler is None)


def texts(shape: Sequence[int], use: Use, longest: int, seed: int) -> Array:
    """Texts of known words and an unknown one. The first is longer than Keras keeps, and the last is one word.

    They have no capitals or punctuation: a port may be meant for text that is clean already.
    """
    count, most = math.prod(shape), max(use.tokens or longest, 4) + 2
    lengths = np.linspace(most, 1, count).astype(int)
    pool = np.array([*use.vocabulary[-1:], *use.vocabulary[:-1]], object)
    words = np.resize(pool[: lengths.sum()], lengths.sum())[np.argsort(_fractions((lengths.sum(),), seed, "words"))]
    return np.array(
        [str(use.separator).join(part) for part in np.split(words, np.cumsum(lengths)[:-1])], object
    ).reshape(shape)


def _role(array: Array, use: Use, inputs: int) -> str:
    is_float = array.dtype.kind == "f"
    if (use.rows or use.vocabulary) and not (is_float and (use.is_numbers or not _whole_columns(array).all())):
        return "ids"
    is_binary = array.dtype.kind in "biuf" and bool(
        np.isin(array.flat[:64], (0, 1)).all() and np.isin(array, (0, 1)).all()
    )
    if is_float and (not is_binary or inputs == 1 or (use.is_numbers and array.min() == array.max())):
        return "numbers"
    return "mask" if is_binary and _is_padding(array) else "other"


def _is_padding(array: Array) -> bool:
    """Whether each row is one run of ones at the same end, along the last axis that is longer than one."""
    if array.ndim < 2 or array[:1].size < 2:
        return False
    rows = array.reshape(len(array), -1, [n for n in array.shape if n > 1][-1]).astype(int)
    steps = np.diff(rows)
    is_run = ((steps <= 0).all() and rows[..., 0].all()) or ((steps >= 0).all() and rows[..., -1].all())
    return bool((rows == rows[:, :1]).all() and (is_run or not rows.any()))


def _whole_columns(array: Array) -> Array:
    return np.asarray((array == np.rint(array)).reshape(-1, *array.shape[-1:]).all(axis=0))


def _fractions(shape: Sequence[int], seed: int, label: str) -> Array:
    return (seeded.uniform(shape, seed, label).astype(np.float64) + 1) / 2


def _like(given: Array, noise: Array) -> Array:
    """Noise with the mean and the spread of the user's values. It stays within their range, as a port may assert."""
    finite = given[np.isfinite(given)].astype(np.float64)
    if not finite.size or finite.min() == finite.max():
        mean = finite.mean() if finite.size else 0.0
        values = noise * (abs(mean) or 1.0) + mean
        return np.abs(values) if finite.size and mean >= 0 else values
    low, width = finite.min(), np.ptp(finite)
    # Folding, unlike clipping, leaves no two values equal.
    return low + width - np.abs((noise * finite.std() + finite.mean() - low) % (2 * width) - width)


def _marked(array: Array, use: Use, seed: int, label: str) -> Array:
    """Put each constant that the input is compared with into it, exactly. A position never becomes all filler."""
    marks = list(dict.fromkeys([*use.marks, *([] if use.filler is None else [use.filler])]))
    if not marks or (use.is_index and use.rows) or not array.ndim:
        return array
    is_marked = _fractions(array.shape, seed, f"{label} marks") < 0.3
    if use.filler is not None and array.ndim > 2:
        is_marked[..., -1] &= ~is_marked.all(axis=-1)
    array = array.copy()
    array[is_marked] = np.resize(marks, is_marked.sum())
    return array


def _other_values(array: Array, index: int, seed: int) -> Array:
    """Whole values whose meaning is unknown. They stay the user's, unless they are all the same.

    Then they may be the full length of every row, so they go down to one, and not above what was given.
    """
    if not array.ndim or array.dtype.kind not in "biuf":
        return array
    if array.min() != array.max():
        return (
            array
            if (np.diff(array.astype(np.float64), axis=0) <= 0).all() and array.size == len(array)
            else np.roll(array, index, axis=0)
        )
    top = max(int(array.max()), 1)
    low = int(top > 1)
    values = np.sort(low + (_fractions(array.shape, seed, f"choices {index}") * (top - low + 1)).astype(int), axis=0)[
        ::-1
    ]
    values[0] = top if len(values) > 1 else values[0]
    return values.astype(array.dtype)


def _stretched(array: Array, shape: Sequence[int]) -> Array:
    """The array at another size, by nearest neighbours. Both ends of an axis are kept, so padding stays padding."""
    for axis, (old, new) in enumerate(zip(array.shape, shape)):
        if old != new:
            places = np.rint(np.linspace(0, old - 1, new)).astype(int) if axis or new > 1 else np.array([old - 1])
            array = np.take(array, places, axis)
    return array
