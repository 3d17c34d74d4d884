"""Choose other sizes for the axes that a Keras model leaves free.

Each axis gets the two remainders by four that are next to its own, so that it is odd and even, and so is what a stride
of two makes of it. Axes that were equal come to differ, and to be one odd and one even.

>>> shapes, free = [(2, 8, 8, 3)], [{(0, 1)}, {(0, 2)}]
>>> [next(options)[0] for options in (*shorter(shapes, free), longer(shapes, free))]
[(2, 7, 7, 3), (2, 6, 5, 3), (2, 17, 16, 3)]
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
            turn = sizes.count(array.shape[axis]) if batch.roles.of[index] == "numbers" else 0  # a mask may be square
            found.setdefault((use.group, array.shape[axis], turn), set()).add((index, axis))
            sizes.append(array.shape[axis])
    return list(found.values())


def longer(shapes: Shapes, free: Sequence[Extent]) -> Iterator[Shapes]:
    """Shapes to try in turn. A model may need its axes to stay equal, or to stay multiples of something."""

    def grown(size: int, turn: int) -> int:
        return size + (min(size, _MOST_GROWTH) + 3) // 4 * 4 + (1 - turn % 2) + turn // 2 * 4

    return _options(shapes, free, grown, lambda size, turn: (2 + turn % 2) * size)


def shorter(shapes: Shapes, free: Sequence[Extent]) -> Iterator[Iterator[Shapes]]:
    """The shapes to try in turn for one probe, and where there are several axes for a second."""

    def halved(size: int, turn: int) -> int:
        return size if turn % 2 else max(size // 2, 1)

    yield _options(shapes, free, lambda size, _: max(size - size // 16 * 4 - 1, 1), halved)
    if len(free) > 1:
        yield _options(shapes, free, lambda size, turn: max(size - size // 16 * 4 - 2 - turn % 2, 1), lambda n, _: n)


def beyond(shapes: Shapes, free: Sequence[Extent], length: int) -> Iterator[Shapes]:
    """Shapes whose free axes pass a length, if the usual longer ones may not."""
    if any(2 * shapes[index][axis] <= length + 1 for extent in free for index, axis in extent):
        yield from _options(
            shapes, free, lambda size, _: max(size, length + 3), lambda size, _: (length // size + 1) * size
        )


def _options(
    shapes: Shapes, free: Sequence[Extent], change: Callable[[int, int], int], scale: Callable[[int, int], int]
) -> Iterator[Shapes]:
    turns = {place: turn for turn, extent in enumerate(free) for place in extent}
    seen = [[tuple(shape) for shape in shapes]]
    for rule in (change, lambda size, _: change(size, 0), scale, lambda size, _: scale(size, 0)):
        option = [
            tuple(rule(n, turns[index, axis]) if (index, axis) in turns else n for axis, n in enumerate(shape))
            for index, shape in enumerate(shapes)
        ]
        if option not in seen:
            seen.append(option)
            yield option
