"""Step the compiled model's own optimizer on made-up weights and gradients.

The weights are widened to float64 meanwhile. In float32, a decay of 0.01 at a rate of 2e-5 moves a weight by about
one rounding error.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from parity.keras_side import optimizer as optimizers
from parity.keras_side import own_step, schedules
from parity.keras_side.capture import replaced
from parity.keras_side.layers import Index, backing, to_numpy
from parity.recording import seeded, stages
from parity.recording.data import Array, OptimizerProbe, Stage

Pulls = Callable[[], "tuple[float, dict[int, Any]]"]  # gives the weight penalty, and its gradient by weight

_CUSTOM_UPDATES = 24  # the long run of code that we cannot read, such as a lookahead
_MOST_UPDATES = 1000
_MOST_VALUES = 2_000_000_000  # weights times updates, in the long run


def record(
    index: Index, seed: int, data: Any, weights: list[int], still: list[int], pulls: Pulls
) -> OptimizerProbe | None:
    """None if the model's code accepts no such values. Changes the weights; the caller restores them."""
    model = index.model
    # A `train_step` of the user's may also change the weights, so it has to run, and it cannot in float64.
    is_stock = not own_step.has_own_step(model)
    for is_wide in (True, False) if is_stock else (False,):
        probe = OptimizerProbe("float64" if is_wide else index.precision, weights, still, _planned(index, is_stock))
        with suppress(Exception), ExitStack() as stack:
            for position in weights if is_wide else ():
                stack.enter_context(_widened(index.variables[position]))
            stack.enter_context(optimizers.from_the_start(model))
            _Run(index, seed, probe, pulls, None if is_stock else data).fill()
            return probe
    return None


def _planned(index: Index, has_stock_step: bool) -> list[Stage]:
    """The settings say how long it takes until each of them has acted."""
    parts = schedules.parts(optimizers.unwrapped(index.model.optimizer))
    steps, long, clips = 1, 0, False
    for settings in map(optimizers.settings, parts):
        steps = max(steps, settings.get("gradient_accumulation_steps", 1))
        clips = clips or any("clip" in name for name in settings)
        # By then the mean square has fallen one percent below its maximum.
        amsgrad = round(0.01 / max(1 - settings["beta_2"], 1e-6)) if settings.get("amsgrad") else 0
        custom = 0 if settings["is_stock"] and has_stock_step else _CUSTOM_UPDATES
        long = max(long, settings.get("ema_overwrite_frequency", 0), amsgrad, custom)
    most = min(_MOST_UPDATES, _MOST_VALUES // sum(weight.size for weight in index.weights)) // steps
    starts_at_zero = any(schedules.rate(part, 0) == 0 for part in parts)
    return stages.planned(steps, starts_at_zero=starts_at_zero, clips=clips, long=min(long, most))


@contextmanager
def _widened(variable: Any) -> Iterator[None]:
    """Give a variable float64 storage. It stays the same object, so the optimizer still knows it by name or by id."""
    stored = backing(variable)
    wide = tf.Variable(np.zeros(stored.shape))
    with ExitStack() as stack:
        stack.enter_context(replaced(stored, "_handle", wide.handle))
        stack.enter_context(replaced(stored, "_dtype", tf.float64))
        if not isinstance(variable, tf.Variable):
            stack.enter_context(replaced(variable, "_dtype", "float64"))
        yield


class _Run:
    """With `data`, each step goes through the model's `train_step`, whose gradients are replaced."""

    def __init__(self, index: Index, seed: int, probe: OptimizerProbe, pulls: Pulls, data: Any) -> None:
        self._index, self._seed, self._probe, self._pulls, self._data = index, seed, probe, pulls, data
        self._optimizer = optimizers.unwrapped(index.model.optimizer)
        self._variables = {position: index.variables[position] for position in probe.weights}

    def fill(self) -> None:
        """Give each stage its changes."""
        after: dict[int, Array] = {}
        for stage in self._probe.stages:
            before = after if stage.weights is None else self._set_weights(stage)
            for turn in range(stage.steps):
                self._step(self._pairs(stage, turn))
            if not stage.steps and hasattr(self._optimizer, "finalize_variable_values"):
                self._optimizer.finalize_variable_values(list(self._variables.values()))
            after = {n: seeded.sample(to_numpy(backing(v))).astype(np.float64) for n, v in self._variables.items()}
            stage.changes = [
                (after[n] - before[n]).astype(np.float32) if n in after else None
                for n in range(len(self._index.weights))
            ]

    def _set_weights(self, stage: Stage) -> dict[int, Array]:
        samples = {}
        for position, variable in self._variables.items():
            values = stages.weight(stage, variable.shape, self._seed, position)
            values = values.astype(backing(variable).dtype.as_numpy_dtype)
            backing(variable).assign(values, read_value=False)
            samples[position] = seeded.sample(values).astype(np.float64)
        return samples

    def _pairs(self, stage: Stage, turn: int) -> optimizers.Pairs:
        scale, pulls, pairs = getattr(self._optimizer, "loss_scale_factor", None) or 1, self._pulls()[1], []
        for position, variable in self._variables.items():
            values = stages.gradient(stage, turn, variable.shape, self._seed, position).astype(np.float64)
            values = values * (position not in self._probe.still) + (
                to_numpy(pulls[position]) if position in pulls else 0
            )
            pairs.append((tf.constant(values * scale, backing(variable).dtype), variable))
        return pairs

    def _step(self, pairs: optimizers.Pairs) -> None:
        if self._data is None:
            self._optimizer.apply_gradients(pairs)
            return
        waiting = {id(variable): gradient for gradient, variable in pairs}
        with optimizers.intercepted(self._optimizer, lambda real: [(waiting.pop(id(v), None), v) for _, v in real]):
            self._index.model.train_step(self._data)
        if waiting:
            raise ValueError("train_step skipped the update")
