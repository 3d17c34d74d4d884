"""Compare two sets of random outputs by their means and their spread. Each has a row for each draw."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.recording.data import Array
from parity.recording.seeded import rms

_STANDARD_ERRORS = 6.0  # which equal distributions pass about once in a million comparisons
_ROUNDING = 1e-4  # as a share of the outputs' size; a value that no draw reaches differs by this much at most


@dataclass(frozen=True)
class Statistic:
    name: str
    keras: float
    torch: float
    standard_errors: float

    @property
    def agrees(self) -> bool:
        return self.standard_errors <= _STANDARD_ERRORS


def compare(keras: Array, torch: Array, epsilon: float) -> Statistic:
    """The statistic that differs most."""
    keras, torch = keras.astype(np.float64), torch.astype(np.float64)
    least = max(_ROUNDING, 8 * epsilon) * rms(keras) + 1e-30
    spreads = [np.square(side - side.mean(0)).mean(1, keepdims=True) for side in (keras, torch)]
    found = _of_means("mean", keras, torch, least), _of_means("variance", spreads[0], spreads[1], least**2)
    return max(*found, *_pooled(keras, torch, least), key=lambda statistic: statistic.standard_errors)


def _pooled(keras: Array, torch: Array, least: float) -> Iterator[Statistic]:
    """Half of the draws show the direction in which the sides differ most, and the other half are tested along it.

    That adds up what is too faint in each value alone, and sees values that are drawn together on one side only.
    """
    half = len(keras) // 2
    shift = keras[:half].mean(0) - torch[:half].mean(0)
    direction = shift / (keras[:half].var(0) + torch[:half].var(0) + least**2)
    direction /= np.abs(direction).sum() + 1e-300
    in_keras, in_torch = ((side[half:] * direction).sum(1, keepdims=True) for side in (keras, torch))
    yield _of_means("mean", in_keras, in_torch, least)
    scale = np.sqrt(keras[:half].var(0) + torch[:half].var(0)) + 100 * least
    sides = [(side - (keras[:half].mean(0) + torch[:half].mean(0)) / 2) / scale for side in (keras, torch)]
    first, second = (np.einsum("ni,nj->ij", side[:half], side[:half]) / half for side in sides)
    in_keras, in_torch = (np.einsum("ni,ij,nj->n", side[half:], first - second, side[half:])[:, None] for side in sides)
    yield _of_means("covariance", in_keras, in_torch, _ROUNDING)


def _of_means(name: str, keras: Array, torch: Array, least: float) -> Statistic:
    error = np.sqrt(keras.var(0) / len(keras) + torch.var(0) / len(torch)) + least
    scores = np.nan_to_num(np.abs(keras.mean(0) - torch.mean(0)) / error, nan=math.inf)
    worst = int(scores.argmax())
    return Statistic(name, float(keras[:, worst].mean()), float(torch[:, worst].mean()), float(scores[worst]))
