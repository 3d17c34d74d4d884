"""Seeded values for one input of a probe."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parity.keras_side.uses import Use
from parity.recording import seeded
from parity.recording.data import Array

MOST_IDS = 256  # a larger table is sampled
_LOW_IDS = 8  # special tokens come first
_MARKED_SHARE = 0.3


def fractions(shape: Sequence[int], seed: int, label: str) -> Array:
    return (seeded.uniform(shape, seed, label).astype(np.float64) + 1) / 2


def stretched(array: Array, shape: Sequence[int]) -> Array:
    """The array at another size, by nearest neighbours. Both ends of an axis are kept, so padding stays padding.

    >>> stretched(np.array([[7, 8, 0]]), (1, 5)).tolist()
    [[7, 7, 8, 0, 0]]
    """
    for axis, (old, new) in enumerate(zip(array.shape, shape)):
        if old != new:
            array = np.take(array, np.rint(np.linspace(0, old - 1, new)).astype(int), axis)
    return array


def blend(users: Array, shape: Sequence[int], seed: int, label: str) -> Array | None:
    """Rows between those of the user's, so that what holds of them all still does: a range, an order, a sum.

    None if that leaves equal values, since the frameworks send a gradient through a tie differently.
    """
    if users.ndim < 2 or len(users) < 2 or users.shape[1:] != tuple(shape[1:]) or not np.isfinite(users).all():
        return None
    rows, share = np.arange(shape[0]), fractions((shape[0],) + (1,) * (users.ndim - 1), seed, label)
    values = (share * users[rows % len(users)] + (1 - share) * users[(rows + 1) % len(users)]).astype(users.dtype)
    some = values[0].flat[:1024]
    return values if len(np.unique(some)) == len(some) and (users[0] != users[1]).flat[:1024].all() else None


def noise_like(users: Array, shape: Sequence[int], seed: int, label: str) -> Array:
    """Noise with the mean and the spread of the user's values. It stays within their range, as a port may assert."""
    noise, finite = seeded.noise(shape, seed, label), users[np.isfinite(users)].astype(np.float64)
    if not finite.size or finite.min() == finite.max():
        mean = finite.mean() if finite.size else 0.0
        values = noise * (abs(mean) or 1.0) + mean
        return np.abs(values) if finite.size and mean >= 0 else values
    low, width = finite.min(), np.ptp(finite)
    # Folding, unlike clipping, leaves no two values equal.
    return low + width - np.abs((noise * finite.std() + finite.mean() - low) % (2 * width) - width)


def marked(array: Array, use: Use, seed: int, label: str) -> Array:
    """Put each constant that the input is compared with into it, exactly. A position never becomes all filler."""
    marks = list(dict.fromkeys([*use.marks, *([] if use.filler is None else [use.filler])]))
    if not marks or not array.ndim:
        return array
    is_marked = fractions(array.shape, seed, f"{label} marks") < _MARKED_SHARE
    if use.filler is not None and array.ndim > 2:
        is_marked[..., -1] &= ~is_marked.all(axis=-1)
    array = array.copy()
    array[is_marked] = np.resize(marks, is_marked.sum())
    return array


def pool(use: Use) -> list[Any]:
    """The ids that a probe should hold, if any id may stand at any place of this input."""
    if use.vocabulary and (use.is_plain or not use.rows):
        return list(dict.fromkeys(use.vocabulary))
    return _telling(range(use.rows), use) if use.is_plain else []


def _telling(ids: range, use: Use) -> list[int]:
    """All of these ids, or of too many the first few, the last, and those around a constant."""
    marked = (int(mark) + offset for mark in use.marks if math.isfinite(mark) for offset in (0, -1, 1))
    return list(ids) if len(ids) <= MOST_IDS else [*(n for n in marked if n in ids), ids[-1], *ids[:_LOW_IDS]]


def ids(use: Use, count: int, unwanted: Any, seed: int, label: str, within: range | None = None) -> Array:
    """As much of the pool as fits, in a seeded order. The rest of the places get any ids of the table."""
    table = range(use.rows) if within is None else within
    wanted = pool(use) if within is None else _telling(within, use)
    if len(table) > MOST_IDS and not use.vocabulary:
        wanted += [table[n] for n in (fractions((count,), seed, f"{label} more") * len(table)).astype(int)]
    wanted = [value for value in wanted if value != unwanted] or wanted
    return np.resize(np.array(wanted, object), count)[np.argsort(fractions((count,), seed, label), kind="stable")]


def spanned(array: Array, use: Use, seed: int, label: str) -> Array:
    """Give each column that goes into a table the ids that all of its tables take. A sequence keeps its padding."""
    array = array.copy()
    columns = array.reshape(-1, array.shape[-1]) if array.ndim > 1 else array.reshape(-1, 1)
    groups: dict[range, list[int]] = {}
    for column in range(columns.shape[1]):
        if taken := [span.ids for span in use.spans if span.columns is None or column in span.columns]:
            groups.setdefault(range(max(r.start for r in taken), min(r.stop for r in taken)), []).append(column)
    for within, chosen in (item for item in groups.items() if item[0]):
        values, is_sequence = columns[:, chosen], len(chosen) > 1
        where = values != 0 if is_sequence else np.ones(values.shape, bool)
        values[where] = ids(use, int(where.sum()), 0 if is_sequence else None, seed, f"{label} {chosen[0]}", within)
        columns[:, chosen] = values
    return array


def texts(shape: Sequence[int], use: Use, longest: int, seed: int) -> Array:
    """Texts of known words and an unknown one. The first is longer than Keras keeps, and the last is one word.

    They have no capitals or punctuation: a port may be meant for text that is clean already.
    """
    lengths = np.linspace(max(use.tokens or longest, 4) + 2, 1, math.prod(shape)).astype(int)
    words = np.resize(np.array([*use.vocabulary[-1:], *use.vocabulary[:-1]], object), lengths.sum())
    parts = np.split(words[np.argsort(fractions(words.shape, seed, "words"))], np.cumsum(lengths)[:-1])
    return np.array([str(use.separator).join(part) for part in parts], object).reshape(shape)


def other_values(array: Array, index: int, seed: int) -> Array:
    """Whole values whose meaning is unknown. They stay the user's, unless they are all the same.

    Then they may be the full length of every row, so they go down to one, and not above what was given.
    """
    if not array.ndim or array.dtype.kind not in "biuf":
        return array
    if array.min() != array.max():
        is_sorted = array.size == len(array) and (np.diff(array.ravel().astype(np.float64)) <= 0).all()
        return array if is_sorted or array.ndim > 2 else np.roll(array, index, axis=0)
    top = max(int(array.max()), 1)
    low = int(top > 1)
    values = low + (fractions(array.shape, seed, f"choices {index}") * (top - low + 1)).astype(int)
    values = np.sort(values, axis=0)[::-1]
    values[0] = top if len(values) > 1 else values[0]
    return values.astype(array.dtype)
