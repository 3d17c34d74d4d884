"""The one place that decides what counts as rounding.

PyTorch runs a step in float32 and in float64. Their distance, plus half an epsilon of the result's
size, is the floor. Keras's distance from the float64 result is judged as a multiple of it, for the
whole tensor and for each channel. docs/method.md has the measurements behind the constants.

>>> exact = np.linspace(1, 2, 50)
>>> judge(exact.astype("float32"), [exact.astype("float32")], exact, Rounding()).agrees
True
>>> judge(exact + 1e-4, [exact.astype("float32")], exact, Rounding()).agrees
False
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parity.recording.data import Array
from parity.recording.seeded import rms

LIMIT = 10.0
EPSILON = float(np.finfo(np.float32).eps)
EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_CAP = 1e-3  # of the result's size; a floor above it is no evidence of anything
_MAGNIFIED = 100  # epsilons in a floor
_POOL = 32  # values in a channel; fewer give too uncertain a floor
_UNDERFLOW = 1e-30  # TensorFlow flushes tiny values to zero


@dataclass(frozen=True)
class Rounding:
    """How Keras may round worse than PyTorch does."""

    epsilon: float = EPSILON
    absolute: bool = False  # as in exp(x) - 1, whose error does not shrink with x
    length: int = 1  # of the longest sum
    pooled: int = 1  # values in an average, which TensorFlow adds up one after another

    @property
    def growth(self) -> float:
        """Errors of either sign grow with the root of the length. Equal terms all round one way."""
        return 1 + math.sqrt(self.length) / 32 + self.length / 8192


@dataclass(frozen=True)
class Distance:
    error: float  # the largest absolute one
    multiple: float
    conclusive: bool = True
    where: tuple[int, ...] | None = ()  # None for a projection
    keras: float = 0.0
    torch: float = 0.0
    magnified: bool = False  # the step magnifies rounding so much that Keras's rougher sums may explain the gap

    @property
    def agrees(self) -> bool:
        return self.multiple <= LIMIT

    def __str__(self) -> str:
        size = f"{self.multiple:,.0f}x the rounding floor" if self.multiple < 1e6 else "far beyond rounding"
        place = "in a signed sum of its values" if self.where is None else f"worst at {list(self.where)}"
        return f"{place}: keras {self.keras:.7g}, torch {self.torch:.7g}, {size}"


def judge(keras: Array, rounded: Sequence[Array], exact: Array, rounding: Rounding) -> Distance:
    """All in Keras's layout. With no `rounded` runs the floor is its least, so agreement then is certain."""
    if not keras.size:
        return Distance(0.0, 0.0)
    if keras.dtype.kind != "f":
        keras, exact = keras.astype(np.float64), exact.astype(np.float64)
    shape = keras.shape
    keras, exact, *rounded = (array.reshape(-1, shape[-1] if shape else 1) for array in (keras, exact, *rounded))
    gap, magnitude = np.abs(keras - exact), np.abs(exact)
    noises = [np.abs(run - exact) for run in rounded]
    usable = True
    if not (np.isfinite(gap.max()) and all(np.isfinite(noise.max()) for noise in noises)):
        # Where Keras has no number there is nothing to compare. Where only PyTorch has none, they differ.
        known = np.isfinite(keras)
        usable = bool(known.any())
        gap = np.where(known, np.nan_to_num(gap, nan=np.inf, posinf=np.inf), 0)
        magnitude, *noises = (np.where(known, np.nan_to_num(a, nan=0, posinf=0), 0) for a in (magnitude, *noises))
    least, size = rounding.epsilon * rounding.absolute + _UNDERFLOW, rms(magnitude)
    floor = max(map(rms, noises), default=0) * rounding.growth + _ideal(size, rounding) + least
    gaps, magnitudes, *channel_noises = _by_channel(gap, magnitude, *noises)
    floors = (
        np.max([np.zeros_like(gaps), *channel_noises], axis=0) * rounding.growth + _ideal(magnitudes, rounding) + least
    )
    multiple = max(rms(gap) / floor, float((gaps / floors).max()))
    worst = int(gap.argmax()) if multiple > LIMIT else 0
    conclusive = usable and floor <= max(_CAP, 4 * rounding.epsilon) * size + _UNDERFLOW
    where = tuple(map(int, np.unravel_index(worst, shape)))
    channel = int((gaps / floors).argmax())
    magnified = multiple < LIMIT**2 and floors[channel] - least > _MAGNIFIED * rounding.epsilon * magnitudes[channel]
    values = float(keras.flat[worst]), float(exact.flat[worst])
    return Distance(float(gaps.max()), multiple, conclusive, where, *values, bool(magnified))


def _ideal(size: "float | Array", rounding: Rounding) -> "float | Array":
    # A running sum of n equal terms can be off by n/4 epsilons, which has to stay within the limit.
    drift = min(rounding.pooled / 4 / LIMIT, _CAP / 4 / EPSILON) if rounding.pooled > 1 else 0.0
    return size * (rounding.epsilon / 2 + EPSILON * ((rounding.growth - 1) / 2 + drift))


def _by_channel(gap: Array, magnitude: Array, *noises: Array) -> list[Array]:
    """The largest of each in each channel. Channels with few values pool with those of a like size."""
    columns = [array.max(axis=0).astype(np.float64) for array in (gap, magnitude, *noises)]
    width, count = math.ceil(_POOL / len(gap)), gap.shape[1]
    if width == 1:
        return columns
    order, starts = np.argsort(columns[1]), np.arange(max(count // width, 1)) * width
    return [np.maximum.reduceat(column[order], starts) for column in columns]
