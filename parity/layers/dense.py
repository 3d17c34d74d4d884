"""Dense layers.

Dense        (in, out)               <->  Linear  (out, in)
EinsumDense  as its equation has it  <->  Linear  (out, in), each flattened
"""

from __future__ import annotations

import math
from functools import partial

from parity.layers.kernel import Kernel, Rearrange
from parity.layers.step import Shape
from parity.recording.data import Array


class Dense(Kernel):
    kinds = ("Dense",)
    operations = ("linear",)


class EinsumDense(Kernel):
    kinds = ("EinsumDense",)
    channel_axis = None

    def rearrangement(self, shape: Shape) -> Rearrange | None:
        return einsum_matrix(*self._terms, shape)

    def fan_in(self, shape: Shape) -> int:
        _, kernel, result = self._terms
        return math.prod(size for letter, size in zip(kernel, shape) if letter not in result)

    @property
    def _terms(self) -> tuple[str, str, str]:
        operands, result = self.settings["equation"].split("->")
        data, kernel = operands.split(",")
        return data, kernel, result


def einsum_matrix(data: str, kernel: str, result: str, shape: Shape) -> Rearrange | None:
    """The function that rearranges an einsum's kernel to (out, in), or None if the einsum is no matrix product.

    >>> import numpy as np
    >>> einsum_matrix("abc", "cde", "abde", (8, 2, 3))(np.zeros((8, 2, 3))).shape
    (6, 8)
    """
    outs = [kernel.index(letter) for letter in result if letter in kernel and letter not in data]
    ins = [kernel.index(letter) for letter in data if letter in kernel and letter not in result]
    if len(outs) + len(ins) != len(shape) or "." in kernel:
        return None
    return partial(_as_matrix, (*outs, *ins), math.prod(shape[axis] for axis in outs))


def _as_matrix(axes: tuple[int, ...], rows: int, array: Array) -> Array:
    return array.transpose(axes).reshape(rows, -1)
