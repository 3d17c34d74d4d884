"""The one place that decides what counts as rounding.

PyTorch runs a step in float32 and in float64. Their distance, plus half an epsilon of the result's
size, is the floor. Keras's distance from the float64 result is judged as a multiple of it, for the
whole tensor and for each channel. Gradients, losses, updates and weights have floors of their own, below.
docs/method.md has the measurements behind the constants.

>>> exact = np.linspace(1, 2, 50)
>>> judge(exact.astype("float32"), [exact.astype("float32")], exact, Rounding()).agrees
True
>>> judge(exact + 1e-4, [exact.astype("float32")], exact, Rounding()).agrees
False
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.measure.sizes import peaks_and_sizes
from parity.recording.data import Array
from parity.recording.seeded import rms
from parity.torch_side.evaluate import Jitter

LIMIT = 10.0  # the multiple of a floor above which two results differ
EPSILON = float(np.finfo(np.float32).eps)
WIDE_EPSILON = 64 * float(np.finfo(np.float64).eps)  # for a few operations in float64
_HALF_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_HIGHEST_FLOOR = 1e-3  # as a share of a result's size; under a higher floor, agreement proves nothing
_MAGNIFIED = 100  # a step whose floor has this many epsilons magnifies rounding
_LEAST_CHANNEL_VALUES = 32  # fewer give too uncertain a floor, so such channels are judged in groups
_LONG_SUM = 256
_UNDERFLOW = 1e-30  # TensorFlow flushes tiny values to zero
_SETTLED = 3  # up to this multiple, measuring the floor more closely would change nothing
_JITTERS = 3  # the runs that measure it more closely
_TABLE_EPSILONS = 16  # a table that is computed ahead in float32, such as sines of positions, is off by several
_ANGLE_EPSILONS = 2  # an angle is rounded as a rate, and again as that rate times the position
_WHOLE_CALL = 4  # errors that pile up over many layers spread this much wider than those of one step
_FORMULA_EPSILONS = 4  # a formula in float64 starts from values that were recorded in float32
_GRADIENT_EPSILONS = 32  # a gradient passes through every later layer, and a sum over the batch
_LOSS_EPSILONS = 8
_OF_AN_UPDATE = 1e-5  # Keras rounds its optimizers' constants, and a norm's momentum, to float32
# The rounding unit between a half-precision gradient and its replay in float32, where other ReLUs are active.
LIFTED_EPSILON = 0.01


def epsilon_of(*precisions: str) -> float:
    """The rounding unit of the coarsest of these types. float64 is judged as float32 is."""
    return max(_HALF_EPSILONS.get(precision, EPSILON) for precision in precisions)


def is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def jitters(absolute: Container[int] = ()) -> list[Jitter]:
    """The runs that measure a floor more closely, by moving every value by about one rounding error."""
    return [Jitter(seed, absolute, _TABLE_EPSILONS) for seed in range(_JITTERS)]


@dataclass(frozen=True)
class Rounding:
    """How Keras may round worse than PyTorch does."""

    epsilon: float = EPSILON
    absolute: bool = False  # as in exp(x) - 1, whose error does not shrink with x
    length: int = 1  # of the longest sum
    pooled: int = 1  # values in an average, which TensorFlow adds up one after another

    @property
    def growth(self) -> float:
        """The factor by which a long sum raises the floor.

        Errors of either sign grow with the root of the length. Those of equal terms have one sign, and grow linearly.
        """
        return 1 + math.sqrt(self.length) / 32 + self.length / 8192


@dataclass(frozen=True)
class Distance:
    """How far apart two results are, and the two values where that is worst."""

    error: float  # the largest absolute one
    multiple: float  # of the floor
    conclusive: bool = True  # whether the floor is low enough for agreement to mean anything
    where: tuple[int, ...] | None = ()  # None for a projection
    keras: float = 0.0
    torch: float = 0.0
    magnified: bool = False  # the step magnifies rounding so much that Keras's rougher sums may explain the gap

    @property
    def agrees(self) -> bool:
        return self.multiple <= LIMIT

    @property
    def is_close_call(self) -> bool:
        """Whether a better measure of the floor could change the verdict. One float32 run can be lucky."""
        return _SETTLED < self.multiple < 1e3 * LIMIT

    def may_be_drift(self, rounding: Rounding) -> bool:
        """Whether Keras's long sums can explain the gap, if most of their terms are equal, as after a saturation."""
        return self.multiple < LIMIT**2 and rounding.length > _LONG_SUM

    def over_whole_call(self) -> "Distance":
        """The same distance, for results that every layer of a model has added its rounding to."""
        return replace(self, multiple=self.multiple / _WHOLE_CALL)

    def between(self, first: str, second: str) -> str:
        """The distance in words, with these names for the two sides."""
        size = f"{self.multiple:,.0f}x the rounding floor" if self.multiple < 1e6 else "far beyond rounding"
        place = "in a signed sum of its values" if self.where is None else f"worst at {list(self.where)}"
        return f"{place}: {first} {self.keras:.7g}, {second} {self.torch:.7g}, {size}"

    def __str__(self) -> str:
        return self.between("keras", "torch")


def judge(keras: Array, rounded: Sequence[Array], exact: Array, rounding: Rounding) -> Distance:
    """Judge Keras's result against PyTorch's `exact` one, whose distance from the `rounded` ones is the floor.

    All are in Keras's layout. With no rounded runs the floor is the least that it can be.
    """
    if not keras.size:
        return Distance(0.0, 0.0)
    if keras.dtype.kind != "f":
        keras, exact = keras.astype(np.float64), exact.astype(np.float64)
    shape = keras.shape
    keras, exact, *rounded = (array.reshape(-1, shape[-1] if shape else 1) for array in (keras, exact, *rounded))
    errors, has_numbers = partial(_errors, keras, exact, rounded), True
    peaks, (gap, size, *noises) = peaks_and_sizes(errors, keras.shape)
    if not np.isfinite(peaks).all():
        errors, has_numbers = partial(_errors_where_known, keras, exact, rounded), bool(np.isfinite(keras).any())
        peaks, (gap, size, *noises) = peaks_and_sizes(errors, keras.shape)
    least = rounding.epsilon * rounding.absolute + _UNDERFLOW
    floor = max(noises, default=0) * rounding.growth + _ideal(size, rounding) + least
    gaps, magnitudes, *channel_noises = _grouped(list(peaks), len(keras))
    floors = (
        np.max([np.zeros_like(gaps), *channel_noises], axis=0) * rounding.growth + _ideal(magnitudes, rounding) + least
    )
    multiple = max(gap / floor, float((gaps / floors).max()))
    worst = int(np.abs(next(errors(slice(None)))).argmax()) if multiple > LIMIT else 0
    conclusive = has_numbers and floor <= max(_HIGHEST_FLOOR, 4 * rounding.epsilon) * size + _UNDERFLOW
    where = tuple(map(int, np.unravel_index(worst, shape)))
    magnified = multiple < LIMIT**2 and (floors - least > _MAGNIFIED * rounding.epsilon * magnitudes).any()
    values = float(keras.flat[worst]), float(exact.flat[worst])
    return Distance(float(gaps.max()), multiple, conclusive, where, *values, bool(magnified))


def loses_precision(keras: Array, rounded: Array, exact: Array, distance: Distance, rounding: Rounding) -> bool:
    """Whether the port is right only in float64, as with `x + 1e9 - 1e9`. Its floor then excuses nothing."""
    if distance.conclusive or not distance.agrees or rounding.epsilon > EPSILON or keras.dtype.kind != "f":
        return False
    return (
        rms(rounded - keras) > LIMIT * _HIGHEST_FLOOR * rms(keras)
        and judge(keras, [], exact, rounding).multiple < LIMIT**2
    )


def _ideal(size: "float | Array", rounding: Rounding) -> "float | Array":
    """The error that even the best computation of values of this size has."""
    return size * (rounding.epsilon / 2 + EPSILON * ((rounding.growth - 1) / 2 + _drift(rounding.pooled)))


def _drift(terms: int) -> float:
    """A running sum of n equal terms can be off by n/4 epsilons, which has to stay within the limit."""
    return min(terms / 4 / LIMIT, _HIGHEST_FLOOR / 4 / EPSILON) if terms > 1 else 0.0


def _errors(keras: Array, exact: Array, rounded: Sequence[Array], rows: slice) -> Iterator[Array]:
    """In these rows: Keras's gap from the exact result, that result, and the gap of each rounded run."""
    yield keras[rows] - exact[rows]
    yield exact[rows]
    yield from (run[rows] - exact[rows] for run in rounded)


def _errors_where_known(keras: Array, exact: Array, rounded: Sequence[Array], rows: slice) -> Iterator[Array]:
    """Where Keras has no number there is nothing to compare. Where only PyTorch has none, they differ."""
    for position, array in enumerate(_errors(keras, exact, rounded, rows)):
        yield np.where(np.isfinite(keras[rows]), np.where(np.isfinite(array), array, 0 if position else np.inf), 0)


def _grouped(peaks: list[Array], rows: int) -> list[Array]:
    """Group channels that have few values with those of a like magnitude, which is the second of the `peaks`."""
    width = math.ceil(_LEAST_CHANNEL_VALUES / rows)
    if width == 1:
        return peaks
    order, starts = np.argsort(peaks[1]), np.arange(max(len(peaks[1]) // width, 1)) * width
    return [np.maximum.reduceat(each[order], starts) for each in peaks]


def equals_formula(recorded: Array, formula: Array, epsilon: float) -> bool:
    """Whether a result is what a formula gives that was worked out in float64 from recorded values."""
    rounding = Rounding(_FORMULA_EPSILONS * epsilon, absolute=True)
    return recorded.shape == formula.shape and judge(recorded, [], formula, rounding).agrees


def spares_some_positions(gaps: Array, size: float, epsilon: float) -> bool:
    """Whether some positions agree within rounding while others differ grossly, as real and padded ones do."""
    return bool(gaps.min() < 100 * epsilon * size and gaps.max() > 1e4 * gaps.min())


def is_copy(weight: Array, copy: Array, epsilon: float) -> bool:
    """Whether a tensor holds a weight's values, up to a change of type."""
    slack = epsilon * float(np.abs(weight).mean())
    return weight.size == copy.size and np.allclose(weight.ravel(), copy.ravel(), 4 * epsilon, slack)


def is_same_table(first: Array, second: Array, epsilon: float) -> bool:
    """Whether two tables that each side computed for itself differ only by their rounding."""
    return rms(first - second) <= LIMIT * _TABLE_EPSILONS * epsilon * rms(first)


def is_rounded_table(keras: Array, torch: Array) -> bool:
    """Whether two tables with a row for each position differ, but only as sines of angles in float32 do.

    The angle in row n is at most n, so that row may be off by about n epsilons.
    """
    keras, torch = keras.squeeze(), torch.squeeze()
    if keras.shape != torch.shape or np.abs(keras).max() > 1:
        return False
    gaps = np.abs(keras - torch).reshape(len(keras), -1).max(axis=1)
    allowed = EPSILON * (_TABLE_EPSILONS + _ANGLE_EPSILONS * np.arange(len(keras)))
    return bool(gaps.max() > _FORMULA_EPSILONS * EPSILON and (gaps <= allowed).all())


def gradient_floor(size: float, layer_size: float, noise: float, rows: int, epsilon: float, is_bias: bool) -> float:
    """The floor of a gradient of this RMS size, which sums over `rows` and has the measured `noise`.

    A gradient that should be exactly zero is all rounding error, which scales with `layer_size`: the size of
    the largest gradient in its layer. Keras adds a bias's gradient up in one running sum.
    """
    summing = _GRADIENT_EPSILONS + math.sqrt(rows) / 4 + max(rows / 256, _drift(rows) * is_bias)
    return noise + (EPSILON * summing + 2 * (epsilon - EPSILON)) * (size + layer_size / 4) + _UNDERFLOW


def is_zero_gradient(size: float, largest: float) -> bool:
    """Whether a gradient in float64 is zero in mathematics, beside the largest in the model."""
    return size < 1e-12 * largest


def is_gradient_noise(error: float, largest: float) -> bool:
    """Whether rounding can explain an error, beside the model's largest gradient. Other dropout masks give more."""
    return error <= _GRADIENT_EPSILONS * EPSILON * largest


def loss_floor(size: float, classes: int, noise: float, value: float, epsilon: float) -> float:
    """The floor of a loss whose terms add up to `size`, and whose `value` jitter moves by `noise`.

    Keras clips probabilities at about one epsilon, which moves a loss by that much for each class. Noise above
    `_HIGHEST_FLOOR` does not count: such a loss is itself at fault, as the log of a saturated probability is.
    """
    return (noise if noise <= _HIGHEST_FLOOR * abs(value) else 0.0) + epsilon * (_LOSS_EPSILONS * size + 2 * classes)


def update_floor(update: float, weight: float, slowest_decay: float, epsilon: float) -> float:
    """The floor of an optimizer's update, from its RMS size and that of the weight.

    The optimizer uses `1 - decay`, so the nearer a decay such as 0.999 is to one, the more its rounding matters.
    """
    relative = max(_OF_AN_UPDATE, epsilon, EPSILON / 8 / max(1 - slowest_decay, EPSILON))
    return relative * update + epsilon / 2 * weight + _UNDERFLOW


def rate_tolerance(rate: float, peak: float, step: int) -> float:
    """How far two learning rates may be apart. Keras raises a factor that is rounded to float32 to the step's power."""
    return LIMIT * _OF_AN_UPDATE * peak + step * EPSILON / 4 * rate


def guard_floor(size: float, least_probability: float) -> float:
    """What the usual guard against log(0), of 1e-7, adds to the floor of a loss on probabilities down to this one."""
    if least_probability > 0.5:
        return 0.0
    return size * 2 * EPSILON / (least_probability * -math.log(least_probability)) / LIMIT


def statistic_floor(update: float, statistic: float, epsilon: float) -> float:
    """The floor of a step's change to a running statistic, from the RMS sizes of its terms and of the statistic."""
    return _OF_AN_UPDATE * update + 2 * epsilon * statistic
