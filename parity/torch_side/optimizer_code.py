"""Keras's stock schedules and constraints as Python expressions, which a fix both prints and runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from parity import optim
from parity.recording.data import Array, Schedule

_CONSTRAINTS = {"MaxNorm": ("max_value",), "MinMaxNorm": ("min_value", "max_value", "rate"), "UnitNorm": ()}


@dataclass(frozen=True)
class Code:
    """An expression whose value is a function. It is our own text, into which a file gives only numbers."""

    text: str

    @cached_property
    def _function(self) -> Any:
        return eval(self.text, {"__builtins__": {"min": min}, "math": math, "parity": SimpleNamespace(optim=optim)})

    def __call__(self, argument: Any) -> Any:
        return self._function(argument)

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Recorded:
    """Rates that have no formula here. The user has to write the function, so this is never called tried."""

    schedule: Schedule

    def __call__(self, step: int) -> float:
        return float(np.interp(step, self.schedule.steps, self.schedule.rates))

    def __repr__(self) -> str:
        return "rate_at_step"


def rate(schedule: Schedule) -> float | Code | Recorded:
    if len(set(schedule.rates)) == 1:
        return float(f"{schedule.rates[0]:.6g}")
    formula = _formula(schedule.name, schedule.config) if schedule.config else None
    return Code(f"lambda step: {formula}") if formula else Recorded(schedule)


def _number(value: Any) -> str:
    return f"{float(value):.12g}"


def _formula(name: str, config: Mapping[str, Any]) -> str | None:
    if name == "PiecewiseConstantDecay":
        pieces = zip(config["values"], config["boundaries"], strict=False)
        return "".join(f"{_number(v)} if step <= {_number(b)} else " for v, b in pieces) + _number(config["values"][-1])
    given = {key: _number(value) for key, value in config.items() if not isinstance(value, list)}
    first, length = given.get("initial_learning_rate"), given.get("decay_steps")
    turns = f"(step {'//' if config.get('staircase') else '/'} {length})"
    try:
        if name == "ExponentialDecay":
            return f"{given['initial_learning_rate']} * {given['decay_rate']} ** {turns}"
        if name == "InverseTimeDecay":
            return f"{given['initial_learning_rate']} / (1 + {given['decay_rate']} * {turns})"
        if name == "PolynomialDecay" and not config.get("cycle"):
            last = given["end_learning_rate"]
            return f"{last} + ({first} - {last}) * (1 - min(step / {length}, 1)) ** {given['power']}"
        if name == "CosineDecay":
            peak, warm, alpha = given.get("warmup_target"), given.get("warmup_steps"), given["alpha"]
            share = f"(1 + math.cos(math.pi * min({f'(step - {warm})' if peak else 'step'} / {length}, 1))) / 2"
            falling = f"{peak or first} * " + (f"({alpha} + (1 - {alpha}) * {share})" if config["alpha"] else share)
            return f"{first} + ({peak} - {first}) * step / {warm} if step < {warm} else {falling}" if peak else falling
    except KeyError:  # a setting that is no plain number
        pass
    return None


def norm_numbers(shape: Sequence[int], config: Mapping[str, Any]) -> Array:
    """For each element of a Keras weight, the number of the norm that a constraint counts it in."""
    axes = np.ravel(range(len(shape)) if config.get("axis") is None else config["axis"]) % max(len(shape), 1)
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return np.broadcast_to(np.arange(1.0, math.prod(kept) + 1).reshape(kept), shape).copy()


def constant_dims(numbers: Array) -> tuple[int, ...]:
    """The axes along which those numbers stay the same, once they are laid out as PyTorch's tensor."""
    return tuple(dim for dim in range(numbers.ndim) if not np.ptp(numbers, axis=dim).any())


def constraint(name: str, config: Mapping[str, Any], dims: tuple[int, ...]) -> Code | None:
    """`dims` are the PyTorch axes that the norm is taken over."""
    if name == "NonNeg":
        return Code("parity.optim.NonNeg()")
    if name not in _CONSTRAINTS or not dims:
        return None
    arguments = [*(_number(config[key]) for key in _CONSTRAINTS[name]), f"dim={dims[0] if len(dims) == 1 else dims}"]
    return Code(f"parity.optim.{name}({', '.join(arguments)})")
