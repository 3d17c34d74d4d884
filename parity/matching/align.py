"""Tell whether a PyTorch value is one of a pass's Keras tensors in another layout, and in which."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np

from parity.layers.stepped import SteppedPass
from parity.matching import flatten_orders, scores
from parity.matching.arrangement import Anchor, Arrangement, permutations
from parity.recording.data import Array
from parity.recording.seeded import rms


def distance(first: Array, second: Array) -> float:
    """The RMS distance, relative to the larger of the two."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    result = rms(first - second) / (max(rms(first), rms(second)) or 1.0)
    return result if math.isfinite(result) else math.inf


class Aligner:
    """Looks PyTorch values up among the tensors of one pass. Values closer than `same` count as equal."""

    def __init__(
        self, run: SteppedPass, same: float = scores.SAME, orders: Mapping[int, list[Array]] | None = None
    ) -> None:
        """`orders` are further orders that any tensor's channels may have, by their number."""
        self._tensors, self.same = run.tensors, same
        after, self.output_orders = flatten_orders.after_flattening(run), flatten_orders.before_reshaping(run)
        # By tensor, the other orders of its last axis. `output_orders` are those in which a kernel may produce it.
        self.orders = {n: after.get(n, []) + self.output_orders.get(n, []) for n in after | self.output_orders}
        self.flattened = set(self.orders)  # the tensors for which Keras's own steps suggest another order
        for number, tensor in enumerate(run.tensors):
            if orders and tensor.ndim > 1 and (further := orders.get(tensor.shape[-1])):
                for table in (self.orders, self.output_orders):
                    table[number] = list({o.tobytes(): o for o in (*table.get(number, ()), *further)}.values())
        # Neither the number of values nor their RMS depends on the layout, so the tensors are indexed by those.
        self._by_count: dict[int, list[tuple[float, int]]] = defaultdict(list)
        for number in {*run.inputs, *(number for step in run.steps for number in step.outputs)}:
            tensor = run.tensors[number]
            if tensor.dtype.kind == "f" and 0 < (size := rms(tensor)) < math.inf:
                bisect.insort(self._by_count[tensor.size], (size, number))

    def arrangements(self, tensor: int, shape: tuple[int, ...]) -> Iterator[Arrangement]:
        """The layouts that give a Keras tensor this shape, the likeliest first."""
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
        """The layout in which a value equals this tensor, if there is one."""
        for arrangement in self.arrangements(tensor, value.shape):
            gap = self.gap(tensor, arrangement, value, sampled=True)
            if value.size > scores.SAMPLES and gap < scores.SAME_IN_SAMPLES * self.same:
                gap = rms(arrangement.to_torch(self._tensors[tensor]) - value) / (rms(value) or math.nan)
            if gap < self.same and self._is_same_where_unmasked(tensor, arrangement, value):
                return Anchor(tensor, arrangement)
        return None

    def _is_same_where_unmasked(self, tensor: int, arrangement: Arrangement, value: Array) -> bool:
        """The huge numbers of a mask that is added to scores would hide any difference between the scores."""
        if value.dtype.kind != "f" or not value.min() < -scores.MASKED:
            return True
        keras = arrangement.to_torch(self._tensors[tensor])
        return distance(*(np.where(value < -scores.MASKED, 0, array) for array in (keras, value))) < self.same

    def find(self, value: Array) -> list[Anchor]:
        """The Keras tensors that a value equals. Two are enough, as only one can be what went into its operation."""
        entries = self._by_count.get(value.size)
        if not entries or value.dtype.kind != "f":
            return []
        size = rms(value)
        low, high = (bisect.bisect(entries, (size * (1 + sign * self.same), -1)) for sign in (-1, 1))
        near = sorted(entries[low:high], key=lambda entry: (round(abs(entry[0] - size) / size, 6), entry[1]))
        return list(itertools.islice(filter(None, (self.match(tensor, value) for _, tensor in near)), 2))

    def nearest(
        self, tensor: int, value: Array, usual: tuple[int, ...], *, reordered: bool, or_none: bool = False
    ) -> Anchor | None:
        """The likeliest layout for a value that is known to differ from the tensor.

        That is the one whose axes start as `usual` does, unless the values are clearly more alike in another.
        With `or_none` the sizes fit only by chance, if at all, so a layout needs values that are alike.
        """
        options, array = list(self.arrangements(tensor, value.shape)), self._tensors[tensor]
        if not options or (len(options) == 1 and not or_none):
            return Anchor(tensor, options[0]) if options else None
        plain = max(options, key=lambda o: (o.axes[: len(usual)] == usual, (o.order is not None) == reordered))
        likeness = {option: _likeness(array, option.to_keras(value)) for option in options}
        best = max(options, key=likeness.__getitem__)
        chance = max(scores.LEAST_LIKENESS, scores.CHANCE_LIKENESS / math.sqrt(value.size))
        if or_none:
            return Anchor(tensor, best) if likeness[best] > max(chance, scores.SURE_LIKENESS) else None
        return Anchor(tensor, best if likeness[best] > max(likeness[plain], 0) + chance else plain)


@lru_cache(maxsize=256)
def _positions(size: int) -> Array:
    """A few flat positions that are spread over an array. The large factor is a prime, so they do not repeat."""
    return np.arange(size) if size <= scores.SAMPLES else np.arange(scores.SAMPLES) * 2654435761 % size


def _likeness(first: Array, second: Array) -> float:
    """The correlation of two arrays. What all rows share is left out, as a few biases can agree by chance."""
    first, second = (np.nan_to_num(array.astype(np.float64)) for array in (first, second))
    first, second = (array - array.mean(0 if len(array) > 1 else None) for array in (first, second))
    return float(np.mean(first * second)) / (rms(first) * rms(second) or 1.0)
