"""Bind weights in no known role: each to a tensor, to a stretch of one, or to several."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from parity.layers.dense import EinsumDense
from parity.layers.embedding import Embedding
from parity.layers.kernel import Kernel
from parity.layers.step import Step
from parity.matching import scores
from parity.matching.arrangement import squeezed
from parity.matching.binders.biases import added_biases
from parity.matching.binders.loose import rearrangements
from parity.matching.binders.pieces.cutting import Shape, adding_up, in_words, shares_of, sites_from, stretches
from parity.matching.binding import Binding, Scene
from parity.matching.links import Link, Slot, along, shape_after, then, whole
from parity.matching.sites import Site

Placed = list[tuple[Site, Link]]  # one way to place all of a Keras weight


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    """One of the step's weights is at the site. Its others may be at the sites nearby."""
    if not _slots(step, site, scene):
        return
    near: dict[tuple[str, int, int], tuple[Site, Slot]] = {}
    for other in sites_from(site, scene):
        for slot in _slots(step, other, scene):
            near.setdefault((slot.tensor, slot.size, slot.start), (other, slot))
    ways = _each_placed(step, list(step.weights.values()), list(near.values()), scene)
    for placed in itertools.islice(ways, scores.PLACES**2):
        sites = list(dict.fromkeys(other for other, _ in placed))
        if site in sites:
            yield Binding(sorted(sites, key=lambda other: other is not site), [link for _, link in placed])


def _each_placed(step: Step, weights: list[int], near: list[tuple[Site, Slot]], scene: Scene) -> Iterator[Placed]:
    """The ways to give each weight tensors of its own, the likeliest first."""
    ways = []
    for placed in itertools.islice(_places(weights[0], near, scene), scores.PLACES):
        site, names = placed[0][0], {link.slot.tensor for _, link in placed}
        if len(weights) == 1:
            rests: list[Placed] = [[]]
        elif isinstance(step, Kernel) and site.family is Embedding:
            rests = _bias_of_table(weights[1], placed, scene)
        else:
            others = [entry for entry in near if entry[1].tensor not in names]
            rests = list(itertools.islice(_each_placed(step, weights[1:], others, scene), scores.PLACES_OF_THE_REST))
        ways.append([placed + rest for rest in rests])
    return filter(None, itertools.chain(*itertools.zip_longest(*ways)))


def _slots(step: Step, site: Site, scene: Scene) -> list[Slot]:
    """What a step may take at a site. One stock layer stands for another only as a table does for a kernel."""
    families = (type(step), site.family)
    is_table = Embedding in families and all(issubclass(family, Embedding | Kernel) for family in families)
    in_roles = () if is_table or _has_no_layout(step, scene) else [slot.tensor for slot in site.slots.values()]
    used = (scene.sites.slot(value) for value in scene.sites.operands[site.op])
    slots = [*(slot for slot in used if slot and not slot.is_whole), *map(scene.sites.tensor_slot, site.tensors)]
    return [slot for slot in slots if slot.tensor not in in_roles and not scene.map.covers(slot.tensor)]


def _has_no_layout(step: Step, scene: Scene) -> bool:
    """Whether the step is raw code, or an einsum that is no matrix product."""
    is_einsum = isinstance(step, EinsumDense) and not step.rearrangement(scene.shape(step.weights["kernel"]))
    return is_einsum or not step.roles


def _places(weight: int, near: list[tuple[Site, Slot]], scene: Scene) -> Iterator[Placed]:
    """Where a weight fits: in a slot of its size, in a stretch of a larger one, or in several smaller ones."""
    shape, size = scene.shape(weight), scene.size(weight)
    ranks = {site: rank for rank, site in enumerate(dict.fromkeys(site for site, _ in near))}

    def unlikeliness(entry: tuple[Site, Slot]) -> tuple[bool, int, bool]:
        site, slot = entry
        return scene.tensors[slot.tensor].trainable != scene.weights[weight].trainable, ranks[site], slot.size != size

    near = sorted(near, key=unlikeliness)
    for position, (site, slot) in enumerate(near):
        is_kernel = site.holds_kernel(slot.tensor)
        if slot.size < size:
            yield from _in_several(weight, near[position:], scene, is_kernel=is_kernel)
            continue
        if slot.size == size:
            pieces = [(slot, "")] if scene.map.is_free(slot) else []
        elif any(other.tensor == slot.tensor and other.size == size for _, other in near):
            continue  # the code takes such pieces itself
        else:
            pieces = list(_pieces(slot, shape, scene))
        for piece, where in pieces:
            for pick, how in rearrangements(shape, piece.shape, kernel=is_kernel):
                yield [(site, Link(weight, pick, piece, how + where))]


def _cuts(larger: Shape, smaller: Shape) -> Iterator[tuple[int, int]]:
    """Each axis and length at which a stretch of the larger shape has the smaller one's sizes, in any order."""
    for axis, total in enumerate(larger):
        length, rest = divmod(total * math.prod(smaller), math.prod(larger))
        sizes = (*larger[:axis], length, *larger[axis + 1 :])
        if not rest and length < total and sorted(squeezed(sizes)) == sorted(squeezed(smaller)):
            yield axis, length


def _pieces(slot: Slot, shape: Shape, scene: Scene) -> Iterator[tuple[Slot, str]]:
    for axis, length in _cuts(slot.shape, shape):
        for positions in stretches(slot, axis, length, scene):
            yield slot.cut(axis, positions), f", {in_words('at', positions)} of axis {axis}"


def _in_several(weight: int, near: list[tuple[Site, Slot]], scene: Scene, *, is_kernel: bool) -> Iterator[Placed]:
    """The ways to share a weight among the first of the `near` slots and some after it."""
    if not scene.map.is_free(near[0][1]):
        return
    shape, free = scene.shape(weight), [(site, slot) for site, slot in near if scene.map.is_free(slot)]
    for axis, _ in _cuts(shape, near[0][1].shape):
        lengths = [dict(_cuts(shape, slot.shape)).get(axis, 0) for _, slot in free]
        chosen = adding_up(lengths, shape[axis])
        for shares in shares_of([lengths[n] for n in chosen], interleaved=False):
            layouts = []
            for (site, slot), share in zip((free[n] for n in chosen), shares, strict=True):
                part, where = along(axis, share), f"{in_words('from', share)} of axis {axis}"
                ways = rearrangements(shape_after(part, shape), slot.shape, kernel=is_kernel)
                layouts.append([(site, Link(weight, then(part, pick), slot, f"{where}, {how}")) for pick, how in ways])
            yield from map(list, zip(*layouts, strict=False))


def _bias_of_table(weight: int, kernel: Placed, scene: Scene) -> list[Placed]:
    """The bias of a dense layer on one-hot rows is added after the lookup, or else is part of every row."""
    site, rows = kernel[0][0], kernel[0][1].slot
    for added in added_biases(site, scene.size(weight), scene):
        if scene.map.is_free(added.slot):
            return [[(added.site, Link(weight, whole, added.slot, "as is"))]]
    link = Link(weight, lambda bias: np.broadcast_to(bias, rows.shape), rows, "added to each row", "to torch")
    return [[(site, link)]] if scene.shape(weight) == rows.shape[1:] else []
