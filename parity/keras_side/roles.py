"""What each input stands for, and where its rows are padded. Both are read from the program and the user's values.

A `real` array is (rows, positions), and is True where there is no padding.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from parity.keras_side.uses import Use
from parity.recording.data import Array

# "lengths" count the real positions of a sequence, and "other" inputs hold whole values of unknown meaning.
Role = Literal["numbers", "ids", "mask", "lengths", "other"]

_BLOCKING = -1e3  # a mask that is added to scores has zeros, and numbers below this


class Roles:
    def __init__(self, arrays: list[Array], uses: list[Use]) -> None:
        self._arrays, self._uses = arrays, uses
        self.of = [_role(array, use, len(arrays)) for array, use in zip(arrays, uses)]
        self.fillers = [self._usual_filler(index) for index in range(len(arrays))]  # what a padded position holds
        self._real = {index: real for index in range(len(arrays)) if (real := self._own_real(index)) is not None}
        for index in (index for index in self._real if self.of[index] == "ids"):
            self._learn_filler(index)
        self.counted: dict[int, int] = {}  # for each input of lengths, the sequence whose real positions it counts
        for index in (index for index, role in enumerate(self.of) if role == "other"):
            for other in (o for o in self._real if np.array_equal(arrays[index].ravel(), self.real(o).sum(1))):
                self.of[index], self.counted[index] = "lengths", other

    @property
    def sequences(self) -> list[int]:
        """The inputs that can be padded."""
        return list(self._real)

    @property
    def is_masked(self) -> bool:
        """Whether Keras treats padding apart."""
        return any(self.of[index] == "mask" or self._uses[index].filler is not None for index in self._real)

    def position_axis(self, index: int) -> int:
        shape = self._arrays[index].shape
        return max(axis for axis, size in enumerate(shape) if size > 1) if self.of[index] == "mask" else 1

    def leader(self, index: int) -> int:
        """The input that says where a group is padded: its mask, or one that Keras masks, or else its tokens."""
        uses, shape = self._uses, self._real[index].shape
        members = (o for o, real in self._real.items() if uses[o].group == uses[index].group and real.shape == shape)
        return max(members, key=lambda o: (self.of[o] == "mask", uses[o].filler is not None, uses[o].rows))

    def real(self, index: int) -> Array:
        """The real positions in the user's rows."""
        real = self._real[self.leader(index)]
        return real | ~real.any(1, keepdims=True)

    def has_real_filler(self, index: int) -> bool:
        """Whether the padding id also stands for something, as the first token type does."""
        is_filler = (self._arrays[index] == self.fillers[index]).reshape(*self._real[index].shape, -1).any(-1)
        is_led = self.leader(index) != index
        return bool((is_filler & self.real(index)).any()) and (is_led or self._uses[index].filler is None)

    def _usual_filler(self, index: int) -> Any:
        """Without a filler of Keras's own, 0 is the usual padding id, and a port may well treat it so."""
        use, array = self._uses[index], self._arrays[index]
        if self.of[index] == "mask":
            return array.min() if array.min() < 0 else int(not array.any())
        return 0 if use.filler is None and self.of[index] == "ids" and use.rows and use.is_plain else use.filler

    def _learn_filler(self, index: int) -> None:
        """Where a mask shows the padding, the ids there show the padding id."""
        padded = np.unique(self._arrays[index][~self.real(index)])
        if len(padded) == 1 and self._uses[index].filler is None:
            self.fillers[index] = padded[0]

    def _own_real(self, index: int) -> Array | None:
        """The real positions by one input's own values, or None if it is no sequence that can be padded."""
        array, role, filler = self._arrays[index], self.of[index], self.fillers[index]
        if filler is None or role == "other" or array.ndim < 2 + (role == "numbers"):
            return None
        filled = np.moveaxis(array != filler, self.position_axis(index), 1)
        filled = filled.reshape(*filled.shape[:2], -1).any(-1)
        real = np.logical_or.accumulate(filled, 1) & np.logical_or.accumulate(filled[:, ::-1], 1)[:, ::-1]
        return real if real.shape[1] > 1 else None


def whole_columns(array: Array) -> Array:
    return np.asarray((array == np.rint(array)).reshape(-1, *array.shape[-1:]).all(axis=0))


def _role(array: Array, use: Use, inputs: int) -> Role:
    is_float = array.dtype.kind == "f"
    if (use.rows or use.vocabulary) and not (is_float and (use.is_numbers or not whole_columns(array).all())):
        # An id that every row holds once, such as the end of a text, gives the rows a form that a probe would break.
        has_form = (
            array.ndim == 2 and array.shape[1] > 1 and any(((array == n).sum(1) == 1).all() for n in use.marks if n)
        )
        return "other" if has_form else "ids"
    flags = _flags(array)
    if is_float and (flags is None or inputs == 1 or (use.is_numbers and array.min() == array.max())):
        return "numbers"
    return "mask" if flags is not None and _is_padding(flags) else "other"


def _flags(array: Array) -> Array | None:
    """An array of zeros and ones, or a mask that is added to scores, as booleans. None for any other."""
    if array.dtype.kind not in "biuf" or len(np.unique(array.flat[:256])) > 2:
        return None
    if array.min() < _BLOCKING and np.isin(array, (0, array.min())).all():
        return np.asarray(array == 0)
    return np.asarray(array != 0) if np.isin(array, (0, 1)).all() else None


def _is_padding(flags: Array) -> bool:
    """Whether each row is one run of ones at the same end, along the last axis that is longer than one."""
    if flags.ndim < 2 or flags[:1].size < 2:
        return False
    rows = flags.reshape(len(flags), -1, [n for n in flags.shape if n > 1][-1]).astype(int)
    steps = np.diff(rows)
    is_run = ((steps <= 0).all() and rows[..., 0].all()) or ((steps >= 0).all() and rows[..., -1].all())
    return bool((rows == rows[:, :1]).all() and (is_run or not rows.any()))
