"""Compute the compiled loss on made-up outputs and targets, over the range that training may meet.

A probe must be something that the user could meet. So an output is made up only where the model's last step says what
it can be, and targets stay of the kind that the user's are.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parity.keras_side.capture import tensors_in
from parity.keras_side.layers import to_numpy
from parity.layers.kernel import Kernel
from parity.layers.stepped import SteppedPass
from parity.recording import seeded
from parity.recording.data import Array, LossProbe, Pass


@dataclass(frozen=True)
class _Range:
    name: str
    residual: float  # for numbers
    logit: float  # for classes: minus the log of the least probability


# The frameworks' own guards begin at a probability of 1e-7, or a logit of 16.
_RANGES = (
    _Range("middle", 3.0, 3.0),
    _Range("small", 0.03, 8.0),
    _Range("large", 100.0, 8.0),
    _Range("far", 1e4, 13.0),
)
_MOST_PROBES = 64  # to give every class its turn
_UNEVEN = -1  # the turn in which some classes are far more common, which shows what a weighted mean divides by


def record(
    model: Any, run: Pass, y: Any, y_pred: Any, change: Callable[[Any, Any], float], seed: int
) -> list[LossProbe]:
    """`change` gives the loss on other targets and outputs, less that on `y` and `y_pred`."""
    outputs, targets = tensors_in(y_pred), tensors_in(y)
    names = list(y_pred) if isinstance(y_pred, dict) else list(getattr(model, "output_names", None) or ())
    if isinstance(y, dict) and set(y) == set(names):
        targets = [y[name] for name in names]
    if len(outputs) != len(targets) or not all(output.dtype.is_floating and output.shape.rank for output in outputs):
        return []
    stepped, losses = SteppedPass.of(run), tf.nest.flatten(model.loss)
    heads = [_Head(stepped, n, *each, losses, seed) for n, each in enumerate(zip(outputs, targets))]
    # Half precision cannot hold the other ranges.
    ranges = _RANGES if all(output.dtype.size >= 4 for output in outputs) else _RANGES[:1]
    probes = []
    # One output at a time, so that a probe shows that output's loss and its weight alone.
    for position, head in enumerate(heads):
        for turn in (*range(min(max(len(ranges), head.turns), _MOST_PROBES)), *[_UNEVEN] * bool(head.turns)):
            size = ranges[turn if 0 <= turn < len(ranges) else 0]
            made = head.made_up(size, turn)
            swaps = {id(old): new for old, new in head.tensors(made)}
            try:
                value = change(*tf.nest.map_structure(lambda old, swaps=swaps: swaps.get(id(old), old), (y, y_pred)))
            except Exception:  # Keras does not take such values
                continue
            if math.isfinite(value):
                least = made.least_probability
                name = f"probabilities down to {least:.0e}" if least < 1 else f"{size.name} residuals"
                all_made = [made if each is head else _MadeUp(to_numpy(real)) for each, real in zip(heads, targets)]
                arrays = [m.output for m in all_made], [m.logits for m in all_made], [m.target for m in all_made]
                probes.append(LossProbe(name, *arrays, least, value, position))
    return probes


@dataclass
class _MadeUp:
    target: Array
    output: Array | None = None
    logits: Array | None = None
    least_probability: float = 1.0


class _Head:
    """One output and its target."""

    def __init__(self, run: SteppedPass, position: int, output: Any, target: Any, losses: list[Any], seed: int) -> None:
        self._real, self._seed, self._label = (output, target), seed, f"loss {position}"
        self._output, self._target = to_numpy(output), to_numpy(target)
        tensor, width = run.outputs[position], self._output.shape[-1]
        last = run.steps[run.flow.producer[tensor]] if tensor in run.flow.producer else None
        self._is_free = isinstance(last, Kernel)
        self._is_positive = bool(last and last.activation in ("relu", "softplus", "exponential"))
        self._activation = last.activation if last and last.activation in ("softmax", "sigmoid") else None
        if self._activation == "softmax" and not np.allclose(self._output.sum(-1), 1, atol=1e-2):
            self._activation = None  # it is over another axis
        known, is_whole = self._target[self._target == self._target], not (self._target % 1).any()
        self._is_aligned = self._target.size == self._output.size
        self._is_sparse = is_whole and width > 1 and self._target.size * width == self._output.size
        self._is_share = bool(((known >= 0) & (known <= 1)).all())
        self._is_label = self._is_share or bool(np.isin(known, (-1, 0, 1)).all())
        self._is_one_hot = self._is_aligned and self._is_share and width > 1 and self._sums_to_one()
        names = [str(getattr(loss, "name", loss)).lower() for loss in losses]
        # The stock losses on distances, by a part of their names. Any other may take labels for classes.
        on_numbers = all(any(word in name for word in ("error", "mse", "mae", "huber", "cosh")) for name in names)
        self._has_classes = bool(self._activation) or ((self._is_sparse or self._is_label) and not on_numbers)
        self._is_sparse &= self._has_classes
        self._on_numbers = on_numbers
        self._takes_zero = on_numbers and not any("percentage" in name for name in names)
        self._find_classes(losses)

    def _sums_to_one(self) -> bool:
        return bool(np.allclose(self._target.reshape(self._output.shape).sum(-1), 1))

    def _find_classes(self, losses: list[Any]) -> None:
        """Which places get a new class, and the classes in the order of their turns. Padding stays padding."""
        width, mask = self._output.shape[-1], getattr(self._real[0], "_keras_mask", None)
        self._places, self._classes, self.turns = np.zeros(0, int), np.zeros(0, int), 0
        if not (self._is_sparse or self._is_one_hot):
            return
        given = self._target.ravel() if self._is_sparse else self._target.reshape(-1, width).argmax(-1)
        is_real = (given >= 0) & (given < width)
        ignored = [loss.ignore_class for loss in losses if getattr(loss, "ignore_class", None) is not None]
        ignored += [c for loss in losses if (c := getattr(loss, "_fn_kwargs", {}).get("ignore_class")) is not None]
        classes = dict.fromkeys([*(ignored if self._is_sparse else ()), 0, width - 1, *range(width)])
        if mask is not None and mask.shape.num_elements() == given.size:
            is_real &= to_numpy(mask).ravel().astype(bool)
            for padding in {0, *ignored, *given[~is_real].tolist()} - set(given[is_real].tolist()):
                classes.pop(padding, None)
        self._places, self._classes = np.flatnonzero(is_real), np.array(list(classes))
        self.turns = math.ceil(len(classes) / max(len(self._places), 1))

    def made_up(self, size: _Range, turn: int) -> _MadeUp:
        noise, target = seeded.uniform(self._output.shape, self._seed, self._label), self._made_up_target(size, turn)
        if self._is_positive and not self._has_classes:
            return _MadeUp(target, self._rounded(self._output + np.abs(noise) * size.residual))
        if not (self._is_free or self._activation):
            return _MadeUp(target, least_probability=self._least(self._output) if self._has_classes else 1.0)
        if not self._has_classes:
            centre = np.nan_to_num(target.reshape(noise.shape)) if self._is_aligned else 0
            return _MadeUp(target, self._rounded(centre + noise * size.residual))
        is_softmax = self._activation == "softmax" or (not self._activation and (self._is_sparse or self._is_one_hot))
        reach = max((size.logit - math.log(noise.shape[-1])) / 2, 1) if is_softmax else size.logit
        logits = self._rounded(noise * reach)
        powers = np.exp(logits.astype(np.float64))
        shares = self._rounded(powers / (powers.sum(-1, keepdims=True) if is_softmax else 1 + powers))
        if self._activation:
            return _MadeUp(target, shares, logits, self._least(shares))
        return _MadeUp(target, logits, None, self._least(shares))

    def _made_up_target(self, size: _Range, turn: int) -> Array:
        target, count = self._target.copy(), len(self._places)
        if count:
            classes = self._classes[(np.arange(count) + turn * count) % len(self._classes)]
            if turn == _UNEVEN:
                classes = self._classes[-1 - (np.linspace(0, 1, count, False) ** 3 * len(self._classes)).astype(int)]
            if self._is_sparse:
                target.reshape(-1)[self._places] = classes
            else:  # each row is turned until its largest share is at its class
                rows = target.reshape(-1, self._output.shape[-1])
                columns = np.arange(rows.shape[1]) + (rows[self._places].argmax(-1) - classes)[:, None]
                rows[self._places] = np.take_along_axis(rows[self._places], columns % rows.shape[1], 1)
        elif self._has_classes and self._is_aligned and np.isin(target, (0, 1)).all():
            # Labels that are all ones may as well be of the kind that has -1 for the other class.
            is_flipped = (
                turn % 2
                and not (target.all() and self._activation is None)
                and getattr(self._real[0], "_keras_mask", None) is None
            )
            target = (1 - target.astype(int)).astype(target.dtype) if is_flipped else target
        elif self._is_aligned and target.dtype.kind == "f" and not (self._is_label or self._has_classes):
            # To a loss of the user's, a whole number among fractions may be a flag, or stand for a missing value.
            is_number = (target % 1 != 0) | self._on_numbers | (not (target % 1).any() and target.min() >= 0)
            target[is_number] *= 1 if size is _RANGES[0] else size.residual if size.residual > 1 else size.residual**2
            if size is _RANGES[2] and (self._takes_zero or (not self._on_numbers and target.min() < 0)):
                target.flat[::3] = 0  # either side's loss may take that for a missing value
        return target

    def tensors(self, made: _MadeUp) -> list[tuple[Any, Any]]:
        """Each real tensor with the one that replaces it, which carries the same mask and hidden logits."""
        output, target = self._real
        pairs = [(target, tf.constant(made.target, target.dtype))]
        if made.output is not None:
            pairs.append((output, new := tf.constant(made.output, output.dtype)))
            if made.logits is not None and getattr(output, "_keras_logits", None) is not None:
                new._keras_logits = tf.constant(made.logits, output._keras_logits.dtype)
            if (mask := getattr(output, "_keras_mask", None)) is not None:
                new._keras_mask = mask
        return pairs

    def _rounded(self, array: Array) -> Array:
        return array.astype(self._real[0].dtype.as_numpy_dtype).astype(self._output.dtype)

    @staticmethod
    def _least(shares: Array) -> float:
        inside = np.minimum(shares, 1 - shares)
        return float(inside[inside > 0].min(initial=1.0))
