"""Find a bias that PyTorch adds in an operation of its own, as in `x @ w + b`.

Before it gets its bias, a layer's result may be cut, joined with other results, or added to them. So the numbers of the
layer's units are sent the same way, with zeros for everything else, to see which element of the bias each unit meets.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from parity.layers.merging import Concatenation
from parity.layers.moves import MOVES
from parity.matching.binding import Scene
from parity.matching.links import Slot
from parity.matching.sites import Site, Sites
from parity.recording.data import Array
from parity.torch_side.evaluate import CannotRun, Segment

_ADDITIONS = {"add", "add_", "iadd", "radd"}
_KEEPING_UNITS = {*MOVES, *_ADDITIONS, *Concatenation.operations, "join"}


class AddedBias(NamedTuple):
    site: Site  # the addition
    slot: Slot  # with an element for each of the layer's units, in their order
    is_direct: bool  # whether the sum is just the layer's result with its bias


def added_biases(site: Site, size: int, scene: Scene, units: Array | None = None) -> list[AddedBias]:
    """The biases that reach all `size` units of a site's result, or else these `units`. Free ones come first."""
    sites, found = scene.sites, []
    for addition, way, is_direct in _additions(site, sites):
        if (slot := sites.slot(sites.operands[addition.op][0])) is None:
            continue
        if is_direct and slot.size == size:
            return [AddedBias(addition, slot if units is None else slot.then(np.ravel).cut(0, units), units is None)]
        met = _elements_met(site, size, addition, slot, way, sites)[slice(None) if units is None else units]
        if met.min() >= 0 and len(set(met)) == len(met):
            is_whole = np.array_equal(met, np.arange(slot.size))
            found.append(AddedBias(addition, slot if is_whole else slot.then(np.ravel).cut(0, met), False))
    return sorted(found, key=lambda bias: not scene.map.is_free(bias.slot))


def _additions(site: Site, sites: Sites) -> Iterator[tuple[Site, list[int], bool]]:
    """Each addition of a weight to a site's result, the values on the way to it, and whether that way only moves."""
    reached, moved = [site.output], {site.output}
    for value in reached:
        users = {index: sites.graph.ops[index] for index in sites.users.get(value, ())}
        if len(users) > 1 and any(op.kind not in MOVES for op in users.values()):
            continue  # a bias would reach only one of its uses
        for index, op in users.items():
            if op.kind in _ADDITIONS and len(sites.operands.get(index, ())) == 1:
                yield sites.at[index][0], reached[1:], value in moved
            if op.kind in _KEEPING_UNITS:
                reached += [output for output in op.outputs if output not in reached]
            if op.kind in MOVES and value in moved and len(users) == 1:
                moved.add(op.outputs[0])


def _elements_met(site: Site, size: int, addition: Site, bias: Slot, way: Container[int], sites: Sites) -> Array:
    """For each of a site's units, the flat position of the one element of the bias that it meets, or else -1."""
    graph, met = sites.graph, np.full(1 + size, -1)  # the units count from 1, so that 0 stands for everything else
    axis, shape = 1 if site.family.channels_first else -1, graph.values[site.output].shape
    if len(shape) < 2 or shape[axis] != size:
        return met[1:]

    def given(value: int) -> Array:
        array = np.zeros(graph.values[value].shape, np.float32)
        if value == site.output:
            np.moveaxis(array, axis, -1)[...] = np.arange(1, 1 + size)
        return array

    starts = {value for value in range(len(graph.values)) if value not in way}
    try:
        arrived = Segment.of(graph, [addition.output], starts).forward(given)[0].clip(0, size).astype(int)
    except CannotRun:
        return met[1:]
    elements = np.broadcast_to(np.arange(bias.size).reshape(bias.shape), arrived.shape)
    met[arrived] = elements
    met[arrived[met[arrived] != elements]] = -1
    return met[1:]
