"""Solve for a constant of PyTorch's code, where Keras does not show its own, as inside a stock layer."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from parity.recording.data import Array
from parity.rules.parting import candidates
from parity.rules.parting.alignment import Alignment
from parity.rules.parting.candidates import Candidate
from parity.torch_side.evaluate import CannotRun

_MOST_CONSTANTS = 6  # each costs up to two runs of the step for every iteration
_ITERATIONS = 8
_MOST_DIGITS = 8  # float32 holds no more
_NUDGE = 1e-6  # relative, for the slope
_SOLVED = 1e-2  # the share of the error that may be left


def constants(alignment: Alignment, suspects: list[int]) -> Iterator[Candidate]:
    """The best value for each constant in turn, with ever more digits."""
    ops = [(index, op) for index in suspects if alignment.is_editable(op := alignment.graph.ops[index])]
    found = [
        (partial(candidates.with_constant, index, op, path, old), old)
        for index, op in ops
        for path, old in candidates.constants_of(op)
        if candidates.takes_fractions(op, old)
    ]
    for with_number, old in found[:_MOST_CONSTANTS]:
        if (best := _solved(partial(_errors, alignment, with_number), old)) is not None:
            rounded = (float(f"{best:.{digits}g}") for digits in range(1, _MOST_DIGITS + 1))
            yield from map(with_number, dict.fromkeys(rounded))


def _errors(alignment: Alignment, with_number: Callable[[float], Candidate], number: float) -> Array:
    difference = alignment.difference
    replay = difference.replay.after(candidates.each_time(alignment, with_number(number)))
    (result,) = replay.segment(difference.value).forward(replay.given, precise=True)
    if result.size != difference.expected.size:
        raise CannotRun(f"the result has the shape {result.shape}")
    return (difference.anchor.arrangement.to_keras(result) - difference.expected).ravel()


def _solved(errors: Callable[[float], Array], number: float) -> float | None:
    """Gauss and Newton's method, in one unknown."""
    try:
        with np.errstate(all="ignore"):
            left = first = errors(number)
            for _ in range(_ITERATIONS):
                nudge = _NUDGE * (abs(number) or 1.0)
                slope = (errors(number + nudge) - left) / nudge
                if not np.isfinite(step := float(slope @ left / (slope @ slope))):
                    return None
                left = errors(number := number - step)
                if abs(step) < _NUDGE * abs(number):
                    break
    except CannotRun:
        return None
    return number if np.linalg.norm(left) < _SOLVED * np.linalg.norm(first) else None
