"""Weights without a fixed layout: those of custom layers, embedding tables and PReLU slopes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import methodcaller

import numpy as np

from parity.layers.activation import PReLU
from parity.layers.embedding import Embedding
from parity.layers.recurrent import Recurrent
from parity.layers.step import Step
from parity.matching import scores
from parity.matching.arrangement import permutations, squeezed
from parity.matching.binders.operands import REORDERED, input_order, ordered
from parity.matching.binding import Binding, Scene
from parity.matching.links import Link, Pick, Slot, whole
from parity.matching.registry import REGISTERED
from parity.matching.sites import Site


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    """Each weight may be any of the site's free tensors, with its axes in any order."""
    options = [list(_links(step, weight, site, scene)) for weight in step.weights.values()]
    for links in itertools.islice(itertools.product(*options), scores.LOOSE_BINDINGS):
        if len({link.slot.tensor for link in links}) == len(links):
            yield from (Binding([site], [*links, *more], is_guess=True) for more in _second_biases(links, site))


def _second_biases(links: Sequence[Link], site: Site) -> list[list[Link]]:
    """A stock cell adds two biases. A custom one in Keras may have one for both, or else bring its second later."""
    first, second = site.slots.get("bias"), site.slots.get("second_bias")
    link = next((link for link in links if first and link.slot.tensor == first.tensor), None)
    if link is None or second is None:
        return [[]]
    return [[link.as_second_bias(replace(link.slot, tensor=second.tensor))], []]


def table(step: Embedding, site: Site, scene: Scene) -> Iterator[Binding]:
    """An embedding is `nn.Embedding`, or a bare table that is indexed or added."""
    weight = step.weights["table"]
    if site.family is Embedding and site.slots["table"].shape == scene.shape(weight):
        yield Binding([site], [Link(weight, whole, site.slots["table"], "as is")], None, site.output)
    elif site.is_bare:
        shape = squeezed(scene.shape(weight))
        yield from (each for each in bindings(step, site, scene) if squeezed(each.links[0].slot.shape) == shape)


def slopes(step: PReLU, site: Site, scene: Scene) -> Iterator[Binding]:
    if not site.is_bare:
        return
    is_stock = scene.op(site).kind in PReLU.operations
    for binding in bindings(step, site, scene):
        yield replace(binding, data=site.data, output=site.output) if is_stock else binding


def rearrangements(source: Sequence[int], target: Sequence[int], *, kernel: bool = False) -> Iterator[tuple[Pick, str]]:
    """Each order of the axes that gives the target's shape, and its name. A kernel tries (out, in, *window) first."""
    rank = len(source)
    options = permutations(tuple(source), tuple(target), exact=True) or permutations(tuple(source), tuple(target))[:1]
    usual = (rank - 1, rank - 2, *range(rank - 2)) if kernel else (rank - 1, *range(rank - 1)) if rank > 2 else None
    for axes in sorted(options, key=lambda axes: axes != usual):
        how = "as is" if list(axes) == sorted(axes) else "transposed" if rank == 2 else f"axes {axes}"
        yield methodcaller("transpose", axes), how


def _in_gate_orders(slot: Slot, site: Site) -> Iterator[tuple[Slot, str]]:
    """A stock cell's tensor with its gates in each order that Keras's code may have. Any other is left as it is."""
    yield slot, ""
    if not issubclass(site.family, Recurrent) or all(each.tensor != slot.tensor for each in site.slots.values()):
        return
    for gates in site.family.gate_orders:
        if list(gates) != sorted(gates):
            rows = np.arange(slot.shape[0]).reshape(len(gates), -1)[np.argsort(gates)].ravel()
            yield slot.then(methodcaller("take", rows, 0)), f", gates in the order {gates}"


def _links(step: Step, weight: int, site: Site, scene: Scene) -> Iterator[Link]:
    registered = REGISTERED.get(step.title, {}).get(scene.weights[weight].name)
    shape = scene.shape(weight)
    order = input_order(step, site, scene) if step.inputs else None
    for slot in (scene.sites.tensor_slot(name) for name in site.tensors if not scene.map.has_tensor(name)):
        if registered is None:
            if order is not None and len(order) == slot.size == max(shape, default=1) == math.prod(shape):
                yield Link(weight, ordered(order), slot, REORDERED)
            for pick, how in rearrangements(shape, slot.shape, kernel=site.holds_kernel(slot.tensor)):
                yield from (Link(weight, pick, each, how + gates) for each, gates in _in_gate_orders(slot, site))
        elif f".{slot.tensor}".endswith(f".{registered[0]}") and permutations(shape, (slot.size,)):
            yield Link(weight, registered[1], slot, "as registered")
