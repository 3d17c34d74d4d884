"""Cut an array along one axis, and list the ways to do so."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from parity.matching import scores
from parity.matching.binding import Scene
from parity.matching.links import Slot
from parity.matching.sites import Site
from parity.recording.data import Array

Shape = tuple[int, ...]


def stretches(slot: Slot, axis: int, length: int, scene: Scene) -> Iterator[Array]:
    """The free stretches of this length along a slot's axis that leave no useless gap, first to last."""
    taken: Any = np.moveaxis(scene.map.taken(slot), axis, 0).reshape(slot.shape[axis], -1).any(axis=1)
    edges = [0, *(np.flatnonzero(np.diff(taken)) + 1).tolist(), len(taken)]
    starts = {*range(0, len(taken), length), *edges, *(edge - length for edge in edges)}
    for start in sorted(starts):
        if 0 <= start <= len(taken) - length and not taken[start : start + length].any():
            yield np.arange(start, start + length)


def shares_of(lengths: Sequence[int], *, interleaved: bool) -> Iterator[list[Array]]:
    """The ways to share an axis among parts: one after another in any order, or so within each of several heads.

    >>> [[part.tolist() for part in way] for way in shares_of([2, 2], interleaved=True)][:3]
    [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [[2, 3], [0, 1]]]
    """
    if not lengths:
        return
    common = math.gcd(*lengths) if interleaved else 1
    counts = [count for count in range(1, common + 1) if common % count == 0]
    for order in itertools.islice(itertools.permutations(range(len(lengths))), scores.LOOSE_BINDINGS):
        for heads in counts:
            ends = list(itertools.accumulate(lengths[part] // heads for part in order))
            blocks = np.split(np.arange(sum(lengths)).reshape(heads, -1), ends[:-1], axis=1)
            yield [blocks[order.index(part)].ravel() for part in range(len(lengths))]


def adding_up(lengths: Sequence[int], total: int) -> list[int]:
    """The positions of the first lengths that add up to the total, or none if there are no such two or more."""
    chosen: list[int] = []
    for position, length in enumerate(lengths):
        if 0 < length <= total and (chosen or length < total):
            chosen.append(position)
            total -= length
    return chosen if not total and chosen[:1] == [0] else []


def in_words(name: str, positions: Array) -> str:
    jumps = np.flatnonzero(np.diff(positions) > 1)
    return f"{name} {positions[0]} to {positions[-1]}" + (f", in runs of {jumps[0] + 1}" if jumps.size else "")


def sites_from(site: Site, scene: Scene) -> list[Site]:
    """A site, then those after it, and then those before it."""
    return sorted(scene.sites.all, key=lambda other: (other is not site, other.rank < site.rank, other.rank))
