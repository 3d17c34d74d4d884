"""The layouts in which a PyTorch value can hold a Keras tensor.

>>> image = Arrangement((2, 5, 6, 3), channels_at(1, rank=4), (2, 3, 5, 6))
>>> image.to_keras(image.to_torch(np.zeros((2, 5, 6, 3)))).shape
(2, 5, 6, 3)
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from parity.matching import scores
from parity.recording.data import Array


@dataclass(frozen=True, eq=False)
class Arrangement:
    """The way from Keras's layout to PyTorch's: reorder the last axis, permute the axes, then merge or split them."""

    keras_shape: tuple[int, ...]
    axes: tuple[int, ...]
    torch_shape: tuple[int, ...]
    order: Array | None = None

    def to_torch(self, array: Array) -> Array:
        array = array if self.order is None else array[..., self.order]
        return array.transpose(self.axes).reshape(self.torch_shape)

    def to_keras(self, array: Array) -> Array:
        array = array.reshape([self.keras_shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes))
        return array if self.order is None else array[..., np.argsort(self.order)]

    @property
    def permutes(self) -> bool:
        return list(self.axes) != sorted(self.axes)

    def equals(self, other: "Arrangement") -> bool:
        shapes = [(each.keras_shape, each.axes, each.torch_shape) for each in (self, other)]
        return shapes[0] == shapes[1] and np.array_equal(np.asarray(self.order), np.asarray(other.order))


@dataclass(frozen=True)
class Anchor:
    """Says that a PyTorch value stands for this Keras tensor, in this layout."""

    tensor: int
    arrangement: Arrangement


def squeezed(shape: Iterable[int]) -> list[int]:
    """A shape without its axes of length one, which say nothing about the order of the values."""
    return [size for size in shape if size > 1]


def channels_at(position: int, rank: int) -> tuple[int, ...]:
    """The order of the axes that moves the last one to `position`. Flat data stays as it is."""
    return (*range(position), rank - 1, *range(position, rank - 1)) if rank > 2 else tuple(range(rank))


def channel_positions(rank: int) -> tuple[int, ...]:
    """Where PyTorch code puts the channels: after the batch, or in a video after the time axis too."""
    return (1, 2) if rank > 4 else (1,)


@lru_cache(maxsize=4096)
def permutations(source: tuple[int, ...], target: tuple[int, ...], *, exact: bool = False) -> list[tuple[int, ...]]:
    """The orders of `source`'s axes that can give `target`, the likeliest first. Unless `exact`, axes may regroup."""
    if math.prod(source) != math.prod(target) or 0 in source:
        return []
    rank, wanted = len(source), squeezed(target)
    usual = [tuple(range(rank)), *(channels_at(position, rank) for position in channel_positions(rank))]
    found: dict[tuple[int, ...], tuple[int, ...]] = {}
    for axes in itertools.chain(usual, itertools.permutations(range(rank)) if rank <= scores.PERMUTED_RANK else ()):
        shape = squeezed(source[axis] for axis in axes)
        if shape == wanted or (not exact and _regroups(shape, wanted)):
            found.setdefault(tuple(axis for axis in axes if source[axis] > 1), axes)
    # Where some order fits as it is, a reshape that happens to fit would only scramble the values.
    exactly = [axes for axes in found.values() if squeezed(source[axis] for axis in axes) == wanted]
    return exactly or list(found.values())


def _regroups(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether a reshape only merges and splits axes."""
    cuts = sorted({*itertools.accumulate(first, int.__mul__), *itertools.accumulate(second, int.__mul__)})
    return all(later % earlier == 0 for earlier, later in itertools.pairwise(cuts))
