"""Choose other sizes for the axes that a Keras model leaves free.

Over the longer and the shorter size, each axis is both odd and even, and axes that were equal differ.

>>> next(longer([(2, 8, 8, 3)], [{(0, 1)}, {(0, 2)}])), next(shorter([(2, 8, 8, 3)], [{(0, 1)}, {(0, 2)}]))
([(2, 17, 16, 3)], [(2, 6, 7, 3)])
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Set, Tuple

from parity.keras_side.batch import Batch, Shapes

Extent = Set[Tuple[int, int]]  # the axes, each as (input, axis), that have to change together

_MOST_GROWTH = 64


def extents(batch: Batch, axes: Sequence[Sequence[int]]) -> list[Extent]:
    """Sort these axes of each input by what they measure. The batch axis is left out."""
    found: dict[tuple[int, int, int], Extent] = {}
    for index, (array, use) in enumerate(zip(batch.arrays, batch.uses)):
        sizes: list[int] = []
        for axis in (axis for axis in axes[index] if 0 < axis < array.ndim):
            turn = sizes.count(array.shape[axis]) if batch.roles[index] == "numbers" else 0  # a mask may be square
            found.setdefault((use.group, array.shape[axis], turn), set()).add((index, axis))
            sizes.append(array.shape[axis])
    return list(found.values())


def longer(shapes: Shapes, free: Sequence[Extent]) -> Iterator[Shapes]:
    """Shapes to try in turn. A model may need its axes to stay equal, or to stay multiples of something."""

    def grown(size: int, turn: int) -> int:
        return size + (min(size, _MOST_GROWTH) + 1) // 2 * 2 + (1 - turn % 2) + turn // 2 * 2

    return _options(shapes, free, grown, lambda size: 2 * size)


def shorter(shapes: Shapes, free: Sequence[Extent]) -> Iterator[Shapes]:
    def shrunk(size: int, turn: int) -> int:
        return max(size - 2 * max(size // 8, 1) + turn % 2, 1)

    return _options(shapes, free, shrunk, lambda size: max(size // 2, 1))


def _options(
    shapes: Shapes, free: Sequence[Extent], change: Callable[[int, int], int], scale: Callable[[int], int]
) -> Iterator[Shapes]:
    turns = {place: turn for turn, extent in enumerate(free) for place in extent}
    seen = [[tuple(shape) for shape in shapes]]
    for rule in (change, lambda size, _: change(size, 0), lambda size, _: scale(size)):
        option = [
            tuple(rule(n, turns[index, axis]) if (index, axis) in turns else n for axis, n in enumerate(shape))
            for index, shape in enumerate(shapes)
        ]
        if option not in seen:
            seen.append(option)
            yield option
