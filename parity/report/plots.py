"""Where the marks of the page's two plots go. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from parity.report.data import Curves, Layer

WIDTH, HEIGHT = 960, 230
LEFT, RIGHT, TOP, BOTTOM = 66, 944, 14, 196  # the area inside the axes
_MOST_X_TICKS, _MOST_Y_TICKS = 16, 6
_CROWDED = 60  # more layers get smaller marks

Tick = tuple[float, str]


@dataclass(frozen=True)
class ErrorPlot:
    marks: list[tuple[float, float, Layer]]
    radius: float
    floor: float
    limit: float | None
    x_ticks: list[Tick]
    y_ticks: list[Tick]


@dataclass(frozen=True)
class LossPlot:
    keras: list[tuple[float, float]]
    torch: list[tuple[float, float]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def errors(layers: Sequence[Layer], limit: float | None) -> ErrorPlot | None:
    """Each layer's multiple of the floor, on a log scale. Zero sits at the bottom; infinity and NaN at the top."""
    measured = [(index, layer.multiple, layer) for index, layer in enumerate(layers) if layer.multiple is not None]
    if not measured:
        return None
    largest = max([10.0, limit or 0.0, *(multiple for _, multiple, _ in measured if math.isfinite(multiple))])
    low, high = -1, math.floor(math.log10(largest)) + 1

    def y(multiple: float) -> float:
        decade = math.log10(max(multiple, 10.0**low)) if math.isfinite(multiple) else high
        return _scale(decade, low, high, BOTTOM, TOP)

    decades = range(0, high + 1, math.ceil(high / _MOST_Y_TICKS))
    return ErrorPlot(
        marks=[(_x(index, len(layers)), y(multiple), layer) for index, multiple, layer in measured],
        radius=4.5 if len(layers) <= _CROWDED else 2.5,
        floor=y(1.0),
        limit=y(limit) if limit else None,
        x_ticks=_x_ticks(len(layers)),
        y_ticks=[(_scale(n, low, high, BOTTOM, TOP), f"{10**n:,}" if n < 5 else f"1e{n}") for n in decades],
    )


def losses(curves: Curves) -> LossPlot | None:
    """Both sides' loss at each step, leaving out values that are not finite."""
    finite = [loss for loss in curves.keras + curves.torch if math.isfinite(loss)]
    if not finite:
        return None
    # A least range, so that two flat curves are not pulled apart by rounding.
    margin = max(0.08 * (max(finite) - min(finite)), 0.002 * max(map(abs, finite))) or 1.0
    low, high = min(finite) - margin, max(finite) + margin
    steps = max(len(curves.keras), len(curves.torch))

    def points(curve: Sequence[float]) -> list[tuple[float, float]]:
        shown = [(step, loss) for step, loss in enumerate(curve) if math.isfinite(loss)]
        return [(_x(step, steps), _scale(loss, low, high, BOTTOM, TOP)) for step, loss in shown]

    levels = [low + (high - low) * share for share in (0.1, 0.5, 0.9)]
    y_ticks = [(_scale(level, low, high, BOTTOM, TOP), f"{level:.4g}") for level in levels]
    return LossPlot(points(curves.keras), points(curves.torch), _x_ticks(steps), y_ticks)


def _x(index: int, count: int) -> float:
    return _scale(index + 0.5, 0, count, LEFT, RIGHT)


def _x_ticks(count: int) -> list[Tick]:
    stride = next(n * 10**power for power in range(9) for n in (1, 2, 5) if n * 10**power * _MOST_X_TICKS >= count)
    return [(_x(number - 1, count), str(number)) for number in range(stride, count + 1, stride)]


def _scale(value: float, low: float, high: float, start: float, end: float) -> float:
    return round(start + (value - low) / (high - low) * (end - start), 1)
