"""Read an optimizer's learning rate over the whole of training."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from parity.keras_side.layers import Index, backing
from parity.keras_side.optimizer import is_stock, unwrapped
from parity.recording.data import Schedule

_EVERY_STEP = 64  # up to here
_LATER = sorted({*np.geomspace(_EVERY_STEP, 100_000, 96).round().astype(int).tolist(), 300_000, 1_000_000})
_MOST_SEARCHED = 256  # further readings, to find the very steps at which the rate jumps
# What people call a schedule's length.
_TOTAL = re.compile(r"(total|max|train(ing)?|^num|^n)_?(steps?|iter\w*)$|^total$")


def parts(optimizer: Any) -> list[Any]:
    """The optimizers that have rates. A `MultiOptimizer` has none of its own."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def rate(optimizer: Any, step: int | None = None) -> float:
    """The learning rate at a step, by default the next one."""
    optimizer = parts(optimizer)[0]
    state, source = vars(optimizer), _source(optimizer)
    if _is_schedule(source) or _decay(optimizer):
        counter = backing(optimizer.iterations if state["_iterations"] is None else state["_iterations"])
        step = int(counter.read_value()) if step is None else step
        if _is_schedule(source):
            source = source(tf.constant(step, tf.float32 if "_hyper" in state else counter.dtype))
    value = float(np.asarray(source() if callable(source) else source))
    return value / (1 + _decay(optimizer) * (step or 0))


def of_model(index: Index) -> list[Schedule]:
    optimizer = unwrapped(index.model.optimizer)
    owner = getattr(optimizer, "_optimizer_map", lambda _: optimizer)
    owners = {n: owner(variable) for n, variable in enumerate(index.variables) if index.weights[n].trainable}
    return [_read(part, [n for n in owners if owners[n] is part]) for part in parts(optimizer)]


def _source(optimizer: Any) -> Any:
    state = vars(optimizer)
    return state["_hyper"]["learning_rate"] if "_hyper" in state else state["_learning_rate"]


def _decay(optimizer: Any) -> float:
    """A legacy optimizer's `decay`. Nadam keeps the decay of its momentum under the same name."""
    is_nadam = any(cls.__name__ == "Nadam" for cls in type(optimizer).__mro__)
    return 0 if is_nadam else vars(optimizer).get("_initial_decay", 0)


def _is_schedule(source: Any) -> bool:
    return any(cls.__name__ == "LearningRateSchedule" for cls in type(source).__mro__)


def _read(optimizer: Any, weights: list[int]) -> Schedule:
    source, decay = _source(optimizer), _decay(optimizer)
    if not (_is_schedule(source) or decay):
        return Schedule("constant", {}, weights, [0], [rate(optimizer, 0)], None)
    if not _is_schedule(source):  # a legacy optimizer's `decay`
        name, config = "InverseTimeDecay", {"initial_learning_rate": rate(optimizer, 0), "decay_steps": 1}
        config["decay_rate"] = float(decay)
    else:
        name, config = type(source).__name__, _numbers(source)
    named = _named_steps(config)
    rates = _sampled(optimizer, named)
    steps = sorted(rates)
    is_known = not _is_schedule(source) or (is_stock(type(source)) and not decay)
    return Schedule(name, config if is_known else {}, weights, steps, [rates[s] for s in steps], _end(rates, config))


def _numbers(schedule: Any) -> dict[str, Any]:
    """A schedule's numeric attributes. One of the user's need not have a `get_config`."""
    numbers = {}
    for name, value in vars(schedule).items():
        items = value if isinstance(value, (list, tuple, np.ndarray)) and np.ndim(value) else [value]
        if all(isinstance(item, (int, float, np.number)) for item in items):
            numbers[name.lstrip("_")] = np.asarray(value).tolist()
    return numbers


def _named_steps(config: dict[str, Any]) -> set[int]:
    counts = {int(n) for value in config.values() for n in np.ravel(value) if 1 < n < 2**30 and n == int(n)}
    return counts | {int(config.get("warmup_steps", 0) + config.get("decay_steps", 0))}


def _sampled(optimizer: Any, named: set[int]) -> dict[int, float]:
    """The rate by step. A table that ends, or a formula that stops being a number, is read as far as it goes."""

    @lru_cache(maxsize=None)
    def read(step: int) -> float:
        try:
            return rate(optimizer, step)
        except (tf.errors.OpError, LookupError, ArithmeticError, ValueError):
            return np.nan

    steps = sorted({*range(_EVERY_STEP), *_LATER, *(max(step + n, 0) for step in named for n in (-1, 0, 1))})
    budget = len(steps) + _MOST_SEARCHED
    for before, low, high, after in zip(steps, steps[1:], steps[2:], steps[3:]):
        # A rate that is flat on one side and has changed may have jumped.
        if read(low) != read(high) and (read(before) == read(low) or read(high) == read(after)):
            while high - low > 1 and read.cache_info().currsize < budget:
                middle = (low + high) // 2
                falls_first = abs(read(middle) - read(low)) > abs(read(high) - read(middle))
                low, high = (low, middle) if falls_first else (middle, high)
            steps = [*steps, low, high]
    return {step: read(step) for step in steps if np.isfinite(read(step))}


def _end(rates: dict[int, float], config: dict[str, Any]) -> int | None:
    """The length that a schedule names, or the step from which a rate that has come down stays as it is."""
    if totals := [int(value) for name, value in config.items() if _TOTAL.search(name) and np.ndim(value) == 0]:
        return max(totals)
    steps = sorted(rates)
    last = rates[steps[-1]]
    if last == max(rates.values()) or rates[steps[-2]] != last or "decay_rate" in config:
        return None
    end = steps[max(position for position, step in enumerate(steps) if rates[step] != last) + 1]
    is_named = "boundaries" in config or "decay_steps" in config
    return max(end, *_named_steps(config)) if is_named else end
