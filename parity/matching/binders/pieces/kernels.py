"""Bind kernels that one side has fused, by their units or by their inputs. The biases follow."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.layers.step import Step
from parity.matching import scores, siblings
from parity.matching.binders.operands import link_optional
from parity.matching.binders.pieces.cutting import (
    Shape,
    adding_up,
    along,
    cut,
    in_words,
    shares_of,
    sites_from,
    stretches,
    then,
)
from parity.matching.binding import Binding, Scene
from parity.matching.links import Link, Pick, shape_after, whole
from parity.matching.sites import Site
from parity.recording.data import Array

_UNITS, _INPUTS = range(2)  # the first axes of a kernel in PyTorch
_AXES = ("units", "inputs")


def bindings(step: Step, pick: Pick, site: Site, scene: Scene) -> Iterator[Binding]:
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
            piece = cut(slot, axis, share)
            binding.links.append(Link(each.weights["kernel"], pick, piece, f"as {in_words(_AXES[axis], share)}"))
            _with_biases(binding, each, [(site, None, share if axis == _UNITS else None)], scene)
        return binding

    heads = siblings.of_step(step, scene) if axis == _UNITS else []
    if len(heads) > 1:
        for stretch in stretches(slot, axis, length * len(heads), scene):
            yield placed(heads, np.split(stretch, len(heads)))
        each_head, rest = divmod(slot.shape[axis], len(heads))
        for stretch in stretches(slot, axis, length, scene) if each_head > length and not rest else ():
            if stretch[-1] < each_head:  # each head has a block of its own, with a stretch for each part
                yield placed(heads, [stretch + head * each_head for head in range(len(heads))])
    if len(heads) <= scores.SIBLINGS_IN_ANY_ORDER:
        yield from (placed([step], [stretch]) for stretch in stretches(slot, axis, length, scene))


def _over_kernels(step: Step, pick: Pick, shape: Shape, axis: int, site: Site, scene: Scene) -> Iterator[Binding]:
    """One Keras layer over several kernels: those that play the site's part, or else the next that fit."""
    free = _free_kernels(shape, axis, site, scene)
    alike = siblings.of_site(site, free, scene)
    parts = _filling(alike, shape, axis) or _filling(free, shape, axis)
    if parts[:1] != [site]:
        return
    ways = shares_of([part.slots["kernel"].shape[axis] for part in parts], interleaved=axis == _UNITS)
    is_many_heads = len(parts) > scores.SIBLINGS_IN_ANY_ORDER and set(parts) <= set(alike)
    for shares in itertools.islice(ways, 1 if is_many_heads else None):
        pairs = list(zip(parts, shares, strict=True))
        links = [
            Link(step.weights["kernel"], then(pick, along(axis, s)), part.slots["kernel"], in_words(_AXES[axis], s))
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
    for other in sites_from(site, scene):
        kernel = other.slots["kernel"] if other.family is site.family else None
        if kernel and _length(kernel.shape, shape, axis) and scene.map.is_free(kernel):
            free.setdefault((kernel.tensor, kernel.start), other)
    source = scene.sites.source_of(site)
    return sorted(free.values(), key=lambda other: axis == _UNITS and scene.sites.source_of(other) != source)


def _filling(sites: list[Site], shape: Shape, axis: int) -> list[Site]:
    return [sites[n] for n in adding_up([site.slots["kernel"].shape[axis] for site in sites], shape[axis])]


def _with_biases(
    binding: Binding, step: Step, rows: Sequence[tuple[Site, Array | None, Array | None]], scene: Scene
) -> Binding:
    """`rows` has each site with Keras's units and its own that correspond. None stands for all."""
    weight, biases = step.weights.get("bias"), []
    for site, keras, torch in rows:
        slot = site.slots.get("bias")
        if slot is None and (added := scene.sites.added_bias(site, site.slots["kernel"].shape[0])):
            binding.sites.append(added[0])
            slot = added[1]
        if slot is not None and torch is not None:
            slot = cut(slot.then(np.ravel), 0, torch)
        biases.append((site, keras, slot))
    is_sum = rows[0][1] is None and rows[0][2] is None  # the parts' results are added, so one bias serves them all
    present = [bias for bias in biases if bias[2] is not None]
    for turn, (site, keras, slot) in enumerate((present or biases[:1]) if is_sum else biases):
        if weight is None and slot is not None and (is_sum or not slot.is_whole) and len(rows) == 1:
            continue  # another of Keras's layers may have it
        if weight is None or slot is None:
            link_optional(binding, "bias", weight, slot, site, scene, can_supply=False)
            continue
        link = Link(weight, whole if keras is None else then(np.ravel, along(0, keras)), slot, "as is")
        if is_sum and turn:
            link = replace(link, how="zero; added on the way back", only="to keras")
        elif is_sum and not scene.map.is_free(slot):
            link = replace(link, how="added to another bias", only="to torch")
        binding.links.append(link)
    return binding
