"""Bind weights that the two sides cut into other pieces, or bring to their data by other operations.

Fused, split and stacked weights are all one thing: along some axis, an array of one side is several arrays of the
other side, laid end to end. Where both sides have a kernel, that is done on (out, in, *window), and the biases
follow. Anywhere else, each weight may be any free tensor or stretch of one, with its axes in any order.

A piece often has no result of its own in PyTorch. So it is taken on trust, and what follows it decides.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.layers.embedding import Embedding
from parity.layers.kernel import Kernel
from parity.layers.recurrent import Recurrent
from parity.layers.step import Step
from parity.matching import scores, siblings
from parity.matching.binders.loose import rearrangements
from parity.matching.binders.operands import link_optional
from parity.matching.binding import Binding, Scene
from parity.matching.links import Link, Pick, Slot, shape_after, whole
from parity.matching.sites import Site
from parity.recording.data import Array

Shape = tuple[int, ...]
Placed = list[tuple[Site, Link]]  # one way to place all of a Keras weight

_UNITS, _INPUTS = range(2)  # the first axes of a kernel in PyTorch
_AXES = ("units", "inputs")


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    if not step.weights or isinstance(step, Recurrent):
        return
    kernel = step if isinstance(step, Kernel) and step.weights.keys() <= {"kernel", "bias"} else None
    pick = kernel.rearrangement(scene.shape(step.weights["kernel"])) if kernel else None
    if not (kernel and pick and issubclass(site.family, Kernel)):
        found = _anywhere(step, site, scene)
    elif site.family.is_transposed == kernel.is_transposed:
        found = _between_kernels(step, pick, site, scene)
    else:
        return
    yield from (replace(binding, is_guess=True) for binding in itertools.islice(found, scores.LOOSE_BINDINGS))


# Cutting along an axis.


def _along(axis: int, positions: Array) -> Pick:
    return lambda array: array.take(positions, axis)


def _stretches(slot: Slot, axis: int, length: int, scene: Scene) -> Iterator[Array]:
    """The free stretches of this length along a slot's axis that leave no useless gap, first to last."""
    taken = np.moveaxis(scene.map.taken(slot), axis, 0).reshape(slot.shape[axis], -1).any(axis=1)
    edges = [0, *(np.flatnonzero(np.diff(taken)) + 1).tolist(), len(taken)]
    starts = {*range(0, len(taken), length), *edges, *(edge - length for edge in edges)}
    for start in sorted(starts):
        if 0 <= start <= len(taken) - length and not taken[start : start + length].any():
            yield np.arange(start, start + length)


def _shares(lengths: Sequence[int], *, interleaved: bool) -> Iterator[list[Array]]:
    """The ways to share an axis among parts: one after another in any order, or so within each of several heads.

    >>> [[part.tolist() for part in way] for way in _shares([2, 2], interleaved=True)][:3]
    [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [[2, 3], [0, 1]]]
    """
    common = math.gcd(*lengths) if interleaved else 1
    counts = [count for count in range(1, common + 1) if common % count == 0]
    for order in itertools.islice(itertools.permutations(range(len(lengths))), scores.LOOSE_BINDINGS):
        for heads in counts:
            ends = list(itertools.accumulate(lengths[part] // heads for part in order))
            blocks = np.split(np.arange(sum(lengths)).reshape(heads, -1), ends[:-1], axis=1)
            yield [blocks[order.index(part)].ravel() for part in range(len(lengths))]


def _adding_up(lengths: Sequence[int], total: int) -> list[int]:
    """The positions of the first lengths that add up to the total, or none if there are no such two or more."""
    chosen: list[int] = []
    for position, length in enumerate(lengths):
        if 0 < length <= total and (chosen or length < total):
            chosen.append(position)
            total -= length
    return chosen if not total and chosen[:1] == [0] else []


def _words(name: str, positions: Array) -> str:
    jumps = np.flatnonzero(np.diff(positions) > 1)
    return f"{name} {positions[0]} to {positions[-1]}" + (f", in runs of {jumps[0] + 1}" if jumps.size else "")


def _from(site: Site, scene: Scene) -> list[Site]:
    """A site, then those after it, and then those before it."""
    return sorted(scene.sites.all, key=lambda other: (other is not site, other.rank < site.rank, other.rank))


# Between two kernels.


def _between_kernels(step: Step, pick: Pick, site: Site, scene: Scene) -> Iterator[Binding]:
    shape = shape_after(pick, scene.shape(step.weights["kernel"]))
    for axis in (_UNITS, _INPUTS):
        length = _length(site.slots["kernel"].shape, shape, axis)
        # Layers that share their units out have the same data, unless each has a group of its channels.
        data = site.data if axis == _UNITS and _has_all_features(step, site, scene) else None
        if length > shape[axis]:
            yield from (replace(each, data=data) for each in _in_one_kernel(step, pick, shape, axis, site, scene))
        elif 0 < length < shape[axis]:
            yield from (replace(each, data=data) for each in _over_kernels(step, pick, shape, axis, site, scene))


def _in_one_kernel(step: Step, pick: Pick, shape: Shape, axis: int, site: Site, scene: Scene) -> Iterator[Binding]:
    """Several Keras layers in one kernel. Those that play one part are placed together first, as that is one choice."""
    slot, length = site.slots["kernel"], shape[axis]

    def placed(steps: list[Step], shares: Sequence[Array]) -> Binding:
        binding = Binding([site])
        for each, share in zip(steps, shares, strict=True):
            piece = replace(slot.then(_along(axis, share)), operand=None)
            binding.links.append(Link(each.weights["kernel"], pick, piece, f"as {_words(_AXES[axis], share)}"))
            _with_biases(binding, each, [(site, None, share if axis == _UNITS else None)], scene)
        return binding

    heads = siblings.of_step(step, scene) if axis == _UNITS else []
    if len(heads) > 1:
        for stretch in _stretches(slot, axis, length * len(heads), scene):
            yield placed(heads, np.split(stretch, len(heads)))
        each_head, rest = divmod(slot.shape[axis], len(heads))
        for stretch in _stretches(slot, axis, length, scene) if each_head > length and not rest else ():
            if stretch[-1] < each_head:  # each head has a block of its own, with a stretch for each part
                yield placed(heads, [stretch + head * each_head for head in range(len(heads))])
    if len(heads) <= scores.SIBLINGS_IN_ANY_ORDER:
        yield from (placed([step], [stretch]) for stretch in _stretches(slot, axis, length, scene))


def _over_kernels(step: Step, pick: Pick, shape: Shape, axis: int, site: Site, scene: Scene) -> Iterator[Binding]:
    """One Keras layer over several kernels: those that play the site's part, or else the next that fit."""
    free = _free_kernels(shape, axis, site, scene)
    alike = siblings.of_site(site, free, scene)
    parts = _filling(alike, shape, axis) or _filling(free, shape, axis)
    if parts[:1] != [site]:
        return
    ways = _shares([part.slots["kernel"].shape[axis] for part in parts], interleaved=axis == _UNITS)
    is_many_heads = len(parts) > scores.SIBLINGS_IN_ANY_ORDER and set(parts) <= set(alike)
    for shares in itertools.islice(ways, 1 if is_many_heads else None):
        pairs = list(zip(parts, shares, strict=True))
        links = [
            Link(step.weights["kernel"], _then(pick, _along(axis, s)), part.slots["kernel"], _words(_AXES[axis], s))
            for part, s in pairs
        ]
        rows = [(part, share if axis == _UNITS else None, None) for part, share in pairs]
        yield _with_biases(Binding(list(parts), links), step, rows, scene)


def _has_all_features(step: Step, site: Site, scene: Scene) -> bool:
    return site.data is not None and scene.sites.graph.values[site.data].size == scene.run.tensors[step.inputs[0]].size


def _length(shape: Shape, other: Shape, axis: int) -> int:
    """A kernel's length along an axis if it has the other's sizes elsewhere, and else 0."""
    rests = [(each[1 - axis], [n for n in each[2:] if n > 1]) for each in (shape, other)]
    return shape[axis] if rests[0] == rests[1] else 0


def _free_kernels(shape: Shape, axis: int, site: Site, scene: Scene) -> list[Site]:
    """The kernels that could be part of one of this shape. Those that read the same data as the site come first."""
    free: dict[tuple[str, int], Site] = {}
    for other in _from(site, scene):
        kernel = other.slots["kernel"] if other.family is site.family else None
        if kernel and _length(kernel.shape, shape, axis) and scene.map.is_free(kernel):
            free.setdefault((kernel.tensor, kernel.start), other)
    source = scene.sites.source_of(site)
    return sorted(free.values(), key=lambda other: axis == _UNITS and scene.sites.source_of(other) != source)


def _filling(sites: list[Site], shape: Shape, axis: int) -> list[Site]:
    return [sites[n] for n in _adding_up([site.slots["kernel"].shape[axis] for site in sites], shape[axis])]


def _then(first: Pick, second: Pick) -> Pick:
    return lambda array: second(first(array))


def _with_biases(
    binding: Binding, step: Step, rows: list[tuple[Site, Array | None, Array | None]], scene: Scene
) -> Binding:
    """`rows` has each site with Keras's units and its own that correspond. None stands for all."""
    weight, biases = step.weights.get("bias"), []
    for site, keras, torch in rows:
        slot = site.slots.get("bias")
        if slot is None and (added := scene.sites.added_bias(site, site.slots["kernel"].shape[0])):
            binding.sites.append(added[0])
            slot = added[1]
        if slot is not None and torch is not None:
            slot = replace(slot.then(np.ravel).then(_along(0, torch)), operand=None)
        biases.append((site, keras, slot))
    is_sum = rows[0][1] is None and rows[0][2] is None  # the parts' results are added, so one bias serves them all
    present = [bias for bias in biases if bias[2] is not None]
    for turn, (site, keras, slot) in enumerate((present or biases[:1]) if is_sum else biases):
        if weight is None and slot is not None and (is_sum or not slot.is_whole) and len(rows) == 1:
            continue  # another of Keras's layers may have it
        if weight is None or slot is None:
            link_optional(binding, "bias", weight, slot, site, scene, can_supply=False)
            continue
        link = Link(weight, whole if keras is None else _then(np.ravel, _along(0, keras)), slot, "as is")
        if is_sum and turn:
            link = replace(link, how="zero; added on the way back", only="to keras")
        elif is_sum and not scene.map.is_free(slot):
            link = replace(link, how="added to another bias", only="to torch")
        binding.links.append(link)
    return binding


# Anywhere else.


def _anywhere(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    """One of the step's weights is at the site. Its others may be at the sites nearby."""
    if not _slots(step, site, scene):
        return
    near: dict[tuple[str, int, int], tuple[Site, Slot]] = {}
    for other in _from(site, scene):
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
    is_table = any(issubclass(f, Embedding) for f in families) and all(
        issubclass(f, Embedding | Kernel) for f in families
    )
    in_roles = () if is_table or not step.roles else [slot.tensor for slot in site.slots.values()]
    used = (scene.sites.slot(value) for value in scene.sites.operands[site.op])
    slots = [*(slot for slot in used if slot and not slot.is_whole), *map(scene.sites.tensor_slot, site.tensors)]
    return [slot for slot in slots if slot.tensor not in in_roles and not scene.map.covers(slot.tensor)]


def _places(weight: int, near: list[tuple[Site, Slot]], scene: Scene) -> Iterator[Placed]:
    """Where a weight fits: in a slot of its size, in a stretch of a larger one, or in several smaller ones."""
    shape, size = scene.shape(weight), math.prod(scene.shape(weight))
    ranks = {site: rank for rank, site in enumerate(dict.fromkeys(site for site, _ in near))}

    def unlikeliness(entry: tuple[Site, Slot]) -> tuple[bool, int, bool]:
        site, slot = entry
        return scene.tensors[slot.tensor].trainable != scene.weights[weight].trainable, ranks[site], slot.size != size

    near = sorted(near, key=unlikeliness)
    for position, (site, slot) in enumerate(near):
        kernel = site.slots.get("kernel")
        is_kernel = kernel is not None and kernel.tensor == slot.tensor and not kernel.flipped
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
        if not rest and length < total and sorted(n for n in sizes if n > 1) == sorted(n for n in smaller if n > 1):
            yield axis, length


def _pieces(slot: Slot, shape: Shape, scene: Scene) -> Iterator[tuple[Slot, str]]:
    for axis, length in _cuts(slot.shape, shape):
        for positions in _stretches(slot, axis, length, scene):
            piece = replace(slot.then(_along(axis, positions)), operand=None)
            yield piece, f", {_words('at', positions)} of axis {axis}"


def _in_several(weight: int, near: list[tuple[Site, Slot]], scene: Scene, *, is_kernel: bool) -> Iterator[Placed]:
    shape, free = scene.shape(weight), [entry for entry in near if scene.map.is_free(entry[1])]
    for axis, _ in _cuts(shape, near[0][1].shape) if free[:1] == near[:1] else ():
        lengths = [dict(_cuts(shape, slot.shape)).get(axis, 0) for _, slot in free]
        chosen = _adding_up(lengths, shape[axis])
        for shares in _shares([lengths[n] for n in chosen], interleaved=False) if chosen else ():
            layouts = []
            for (site, slot), share in zip((free[n] for n in chosen), shares, strict=True):
                cut, where = _along(axis, share), f"{_words('from', share)} of axis {axis}"
                ways = rearrangements(shape_after(cut, shape), slot.shape, kernel=is_kernel)
                layouts.append([(site, Link(weight, _then(cut, pick), slot, f"{where}, {how}")) for pick, how in ways])
            yield from map(list, zip(*layouts, strict=False))


def _bias_of_table(weight: int, kernel: Placed, scene: Scene) -> list[Placed]:
    """The bias of a dense layer on one-hot rows is added after the lookup, or else is part of every row."""
    site, rows = kernel[0][0], kernel[0][1].slot
    if added := scene.sites.added_bias(site, math.prod(scene.shape(weight))):
        return [[(added[0], Link(weight, whole, added[1], "as is"))]]
    link = Link(weight, lambda bias: np.broadcast_to(bias, rows.shape), rows, "added to each row", "to torch")
    return [[(site, link)]] if scene.shape(weight) == rows.shape[1:] else []
