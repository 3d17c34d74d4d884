"""Tell whether a PyTorch value is a Keras tensor in another layout, and in which."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from parity.recording.data import Array, Pass, Step
from parity.recording.seeded import rms

SAME = 1e-3  # enough to recognise a value; whether it agrees is for the rounding floor to say
_SAMPLES = 96
_MOST_ORDERS = 8


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Keras's layout to PyTorch's: reorder the last axis, permute the axes, then merge or split them."""

    keras_shape: tuple[int, ...]
    axes: tuple[int, ...]
    torch_shape: tuple[int, ...]
    order: Array | None = None

    def to_torch(self, array: Array) -> Array:
        array = array if self.order is None else array[..., self.order]
        return array.transpose(self.axes).reshape(self.torch_shape)

    def to_keras(self, array: Array) -> Array:
        array = array.reshape([self.keras_shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes))
        return array if self.order is None else array[..., np.argsort(self.order)]


@dataclass(frozen=True)
class Anchor:
    """A PyTorch value stands for a Keras tensor."""

    tensor: int
    arrangement: Arrangement


def channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else tuple(range(rank))


def _regroups(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether a reshape only merges and splits axes."""
    cuts = sorted({*itertools.accumulate(first, int.__mul__), *itertools.accumulate(second, int.__mul__)})
    return all(later % earlier == 0 for earlier, later in itertools.pairwise(cuts))


@lru_cache(maxsize=4096)
def permutations(source: tuple[int, ...], target: tuple[int, ...], *, exact: bool = False) -> list[tuple[int, ...]]:
    """The orders of `source`'s axes that can give `target`, the likeliest first."""
    if math.prod(source) != math.prod(target) or 0 in source:
        return []
    rank, wanted = len(source), [n for n in target if n > 1]
    usual = [tuple(range(rank)), channels_first(rank)]
    found: dict[tuple[int, ...], tuple[int, ...]] = {}
    for axes in itertools.chain(usual, itertools.permutations(range(rank)) if rank < 6 else ()):
        shape = [source[axis] for axis in axes if source[axis] > 1]
        if shape == wanted or (not exact and _regroups(shape, wanted)):
            found.setdefault(tuple(axis for axis in axes if source[axis] > 1), axes)
    # Where some order fits as it is, a reshape that happens to fit would only scramble the values.
    exactly = [axes for axes in found.values() if [source[a] for a in axes if source[a] > 1] == wanted]
    return exactly or list(found.values())


def distance(first: Array, second: Array) -> float:
    """RMS distance, relative to the larger of the two."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    result = rms(first - second) / (max(rms(first), rms(second)) or 1.0)
    return result if math.isfinite(result) else math.inf


@lru_cache(maxsize=256)
def _positions(size: int) -> Array:
    return np.arange(size) if size <= _SAMPLES else np.arange(_SAMPLES) * 2654435761 % size


class Aligner:
    """Looks values up among the tensors of one pass."""

    def __init__(self, run: Pass, same: float = SAME) -> None:
        self._tensors, self.same = run.tensors, same
        self.orders, self.output_orders = _orders(run)
        self._by_size: dict[int, list[tuple[float, int]]] = defaultdict(list)
        for number in {*run.inputs, *(number for step in run.steps for number in step.outputs)}:
            tensor = run.tensors[number]
            if tensor.dtype.kind == "f" and 0 < (size := rms(tensor)) < math.inf:
                bisect.insort(self._by_size[tensor.size], (size, number))

    def arrangements(self, tensor: int, shape: tuple[int, ...]) -> Iterator[Arrangement]:
        source = self._tensors[tensor].shape
        for axes in permutations(source, shape):
            for order in (None, *self.orders.get(tensor, ())):
                yield Arrangement(source, axes, shape, order)

    def gap(self, tensor: int, arrangement: Arrangement, value: Array, *, sampled: bool = False) -> float:
        array = self._tensors[tensor]
        if not sampled:
            return distance(arrangement.to_torch(array), value)
        array = array if arrangement.order is None else array[..., arrangement.order]
        positions = _positions(array.size)
        return distance(array.transpose(arrangement.axes).flat[positions], value.flat[positions])

    def match(self, tensor: int, value: Array) -> Anchor | None:
        for arrangement in self.arrangements(tensor, value.shape):
            if self.gap(tensor, arrangement, value, sampled=True) < 10 * self.same:
                if value.size <= _SAMPLES:
                    close = self.gap(tensor, arrangement, value, sampled=True) < self.same
                else:
                    close = rms(arrangement.to_torch(self._tensors[tensor]) - value) < self.same * rms(value)
                if close:
                    return Anchor(tensor, arrangement)
        return None

    def find(self, value: Array) -> list[Anchor]:
        """The first Keras tensors that a value equals. Its size does not depend on the layout, so that is the index."""
        entries = self._by_size.get(value.size)
        if not entries or value.dtype.kind != "f":
            return []
        size = rms(value)
        low, high = (bisect.bisect(entries, (size * (1 + sign * self.same), -1)) for sign in (-1, 1))
        near = sorted(entries[low:high], key=lambda entry: (round(abs(entry[0] - size) / size, 6), entry[1]))
        return list(itertools.islice(filter(None, (self.match(tensor, value) for _, tensor in near)), 2))

    def nearest(self, tensor: int, value: Array, usual: tuple[int, ...], *, reordered: bool) -> Anchor | None:
        """The likeliest layout for a value that is known to differ. Failing a likeness, the usual one."""
        options, array = list(self.arrangements(tensor, value.shape)), self._tensors[tensor]
        if len(options) < 2:
            return Anchor(tensor, options[0]) if options else None
        plain = max(options, key=lambda o: (o.axes[: len(usual)] == usual, (o.order is not None) == reordered))
        likeness = {option: _likeness(array, option.to_keras(value)) for option in options}
        best, chance = max(options, key=likeness.__getitem__), max(0.25, 4 / math.sqrt(value.size))
        best = best if likeness[best] > max(likeness[plain], 0) + chance else plain
        return Anchor(tensor, best)


def _likeness(first: Array, second: Array) -> float:
    """Correlation, in Keras's layout. What all rows share is left out, as a few biases can agree by chance."""
    first, second = (np.nan_to_num(array.astype(np.float64)) for array in (first, second))
    first, second = (array - array.mean(0 if len(array) > 1 else None) for array in (first, second))
    return float(np.mean(first * second)) / (rms(first) * rms(second) or 1.0)


def _merged_orders(split: tuple[int, ...], merged: tuple[int, ...]) -> list[Array]:
    """When a last axis is several axes flattened: the other orders that they could have been flattened in."""
    kept = len(merged) - 1
    if kept < 1 or len(split) <= len(merged) or split[:kept] != merged[:kept] or math.prod(split[kept:]) != merged[-1]:
        return []
    grid = np.arange(merged[-1]).reshape([n for n in split[kept:] if n > 1])
    if grid.ndim < 2:
        return []
    usual = (grid.ndim - 1, *range(grid.ndim - 1))
    others = (axes for axes in itertools.permutations(range(grid.ndim)) if axes not in (usual, tuple(range(grid.ndim))))
    return [grid.transpose(axes).ravel() for axes in (usual, *others)][:_MOST_ORDERS]


def _keeps_order(step: Step, run: Pass) -> bool:
    mixes = "kernel" in step.weights or "table" in step.weights
    return not mixes and len(step.outputs) == 1 and run.tensors[step.outputs[0]].ndim > 0


def _orders(run: Pass) -> tuple[dict[int, list[Array]], dict[int, list[Array]]]:
    """Flatten gives H,W,C in Keras and C,H,W in PyTorch, and Reshape asks for them so.

    Returns the orders that each tensor's last axis may have, and those of them that a later Reshape asks for.
    """
    after: dict[int, list[Array]] = {}
    before: dict[int, list[Array]] = {}
    steps = [step for step in run.steps if _keeps_order(step, run)]
    for step in steps:
        shape, shapes = run.tensors[step.outputs[0]].shape, [run.tensors[n].shape for n in step.inputs]
        if step.settings.get("data_format") == "channels_first" and step.kind == "Flatten" and len(shapes[0]) > 2:
            shapes = [(shapes[0][0], *shapes[0][2:], shapes[0][1])]
        orders = _merged_orders(shapes[0], shape) if len(shapes) == 1 else []
        orders += [
            o for n, s in zip(step.inputs, shapes, strict=True) if s[-1:] == shape[-1:] for o in after.get(n, ())
        ]
        if not orders and any(n in after for n in step.inputs) and sum(s[-1] for s in shapes if s) == shape[-1]:
            starts = itertools.accumulate((s[-1] for s in shapes), initial=0)
            parts = [
                [start + order for order in (*after.get(n, ())[:1], np.arange(s[-1]))]
                for n, s, start in zip(step.inputs, shapes, starts, strict=False)
            ]
            orders = [np.concatenate(choice) for choice in itertools.islice(itertools.product(*parts), _MOST_ORDERS)]
        if orders:
            after.setdefault(step.outputs[0], orders[:_MOST_ORDERS])
    for step in reversed(steps):
        if len(step.inputs) == 1:
            source, shape = run.tensors[step.inputs[0]].shape, run.tensors[step.outputs[0]].shape
            orders = before.get(step.outputs[0], []) if source == shape else _merged_orders(shape, source)[:1]
            if orders:
                before[step.inputs[0]] = orders
    return {n: after.get(n, []) + before.get(n, []) for n in after | before}, before
