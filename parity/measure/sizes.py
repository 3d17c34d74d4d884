"""Measure large arrays a band of rows at a time, so that they never have to be in memory whole.

>>> matrix = np.array([[3.0, -1.0], [-4.0, 0.0]])
>>> peaks, sizes = peaks_and_sizes(lambda rows: [matrix[rows]], matrix.shape)
>>> peaks.tolist(), round(sizes[0] ** 2, 6)
([[4.0, 1.0]], 6.5)
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from parity.recording.data import Array
from parity.recording.seeded import rms

_BAND = 2**18  # values; so few stay in the processor's cache while they are measured
_SIDE_BY_SIDE = 32  # rows; NumPy is slow on short ones, so it is given several as one


def peaks_and_sizes(bands: Callable[[slice], Iterable[Array]], shape: tuple[int, ...]) -> tuple[Array, list[float]]:
    """For each of several matrices: the largest absolute value in each column, and the RMS size.

    `bands` gives some rows of each. They all have this shape.
    """
    rows, columns = shape
    height = math.ceil(_BAND / columns / _SIDE_BY_SIDE) * _SIDE_BY_SIDE
    peaks, squares = [], []
    for start in range(0, rows, height):
        measured = [_measured(band) for band in bands(slice(start, start + height))]
        peaks.append([each for each, _ in measured])
        squares.append([each for _, each in measured])
    return np.max(peaks, axis=0), np.sqrt(np.sum(squares, axis=0) / (rows * columns)).tolist()


def _measured(band: Array) -> tuple[Array, float]:
    """The peak of each column, and the sum of all the squares."""
    rows, columns = band.shape
    together = math.gcd(rows, _SIDE_BY_SIDE) if band.flags.c_contiguous and rows > columns else 1
    wide = band.reshape(-1, together * columns)
    peaks = np.abs(np.array([wide.max(axis=0), wide.min(axis=0)], np.float64)).reshape(-1, columns).max(axis=0)
    size = rms(band) if peaks.any() else 0.0
    return peaks, size * size * band.size
