"""A constant factor, perhaps with an offset, that only one side applies."""

from collections.abc import Iterator

import numpy as np

from parity.program.edits import Expression
from parity.recording.data import Array
from parity.rules.difference import MOST_STARTS, StepDifference, tried_in_turn
from parity.rules.draft import Draft
from parity.rules.places import escaped, name_of

_NEGLIGIBLE = 1e-5  # a fitted factor this near to one, or an offset this small beside the values, is none
_DIGITS = 7, 9  # the shorter reads better, and the longer is exact in float32


@tried_in_turn
def factor(difference: StepDifference) -> Iterator[Draft]:
    """Fit a line to the result, and then a factor to each value that goes into it."""
    if difference.replay.run.kind == "small":  # there every smooth function is a straight line
        return
    expected, result = difference.expected.astype(np.float64), difference.result.astype(np.float64)
    slope, offset = _line(result, expected)
    offset = offset if abs(offset) > _NEGLIGIBLE * np.abs(expected).max() else 0.0
    yield from _scaled(difference, difference.value, "the result", slope, offset)
    for start in difference.starts[:MOST_STARTS]:
        without = difference.compute([difference.value], {start: np.zeros_like(difference.replay.given(start))})[0]
        rest = difference.anchor.arrangement.to_keras(without)
        name = name_of(difference.plan, difference.plan.anchors[start].tensor)
        yield from _scaled(difference, start, name, _line(result - rest, expected - rest)[0], 0.0)


def _line(x: Array, y: Array) -> tuple[float, float]:
    """The slope and the offset of the best line through the points, or zeros if there is none."""
    spread = float(((x - x.mean()) ** 2).sum())
    slope = float(((x - x.mean()) * (y - y.mean())).sum()) / spread if 0 < spread < np.inf else 0.0
    return (slope, float(y.mean() - slope * x.mean())) if np.isfinite(slope) else (0.0, 0.0)


def _scaled(difference: StepDifference, value: int, name: str, slope: float, offset: float) -> Iterator[Draft]:
    """Drafts that scale a value so, with ever more digits."""
    scales = abs(slope - 1) > _NEGLIGIBLE
    message = f"the two sides scale {name} differently: Keras has PyTorch's times {slope:.6g}"
    message += f", plus {offset:.6g}" if offset else ""
    wording = "use {}, where x is " + escaped(name)
    for digits in _DIGITS if slope and (scales or offset) else ():
        code = "x" + f" * {slope:.{digits}g}" * scales + f" {'+-'[offset < 0]} {abs(offset):.{digits}g}" * bool(offset)
        fix = difference.replacing(value, Expression(code, {"x": value}), wording)
        yield difference.draft("constant-factor", message, fix, f"{slope:.7g}", "1")
