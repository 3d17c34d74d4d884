"""Work out from PyTorch's code in which other orders it may hold the channels of a Keras tensor.

Where code takes one axis as several, as `pixel_shuffle`, `unfold` or the flattening of an outer product do, Keras's
code may take those in another order. The kernels before and after then hold their units in that order too.

>>> [order.tolist() for order in _orders((2, 3))]
[[0, 2, 4, 1, 3, 5]]
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from parity.layers.kernel import Kernel
from parity.layers.moves import PATCHES, RESHAPES
from parity.layers.stepped import SteppedPass
from parity.matching import scores
from parity.matching.arrangement import squeezed
from parity.matching.binding import Pairing
from parity.recording.data import Array


def by_width(pairing: Pairing, run: SteppedPass) -> dict[int, list[Array]]:
    """For each number of channels, the orders: for each of PyTorch's channels, its position among Keras's."""
    found: dict[int, dict[bytes, Array]] = defaultdict(dict)
    kernels = (step for step in run.steps if isinstance(step, Kernel))
    widths = {run.tensors[ends[0]].shape[-1] for step in kernels for ends in (step.inputs, step.outputs)}
    for factors in (factors for factors in _factors(pairing) if math.prod(factors) in widths):
        found[math.prod(factors)] |= {order.tobytes(): order for order in _orders(factors)}
    return {width: list(orders.values())[: scores.FLATTEN_ORDERS] for width, orders in found.items() if orders}


def _factors(pairing: Pairing) -> Iterator[tuple[int, ...]]:
    """The sizes into which an axis is taken apart, in the code that gives other values than Keras's."""
    graph = pairing.graph
    for op in (graph.ops[index] for index in pairing.behind_trouble()[0]):
        if op.kind not in RESHAPES and op.kind not in PATCHES:
            continue
        shapes = graph.values[op.inputs[0]].shape, graph.values[op.outputs[0]].shape
        if op.kind in RESHAPES:
            yield from _merged(*shapes)
            yield from _merged(*shapes[::-1])
        elif min(map(len, shapes)) > 2:
            few, many = sorted(shape[1] for shape in shapes)
            if many % few == 0:
                yield few, many // few


def _merged(split: tuple[int, ...], merged: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The runs of axes in `split` that are each one axis of `merged`, other than the first, which is the batch."""
    ends = [1, *itertools.accumulate(split, int.__mul__)]
    for start, end in itertools.pairwise(itertools.accumulate(merged, int.__mul__)):
        if start in ends and end in ends:
            yield tuple(squeezed(split[ends.index(start) : ends.index(end)]))


def _orders(factors: tuple[int, ...]) -> Iterator[Array]:
    others = itertools.islice(itertools.permutations(range(len(factors))), 1, scores.FLATTEN_ORDERS)
    for axes in others:
        yield np.arange(math.prod(factors)).reshape([factors[a] for a in axes]).transpose(np.argsort(axes)).ravel()
