"""Bind kernels that one side has fused, by their units or by their inputs. The biases follow."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity.layers.step import Step
from parity.matching import scores, siblings
from parity.matching.arrangement import squeezed
from parity.matching.binders.biases import added_biases
from parity.matching.binders.operands import link_optional
from parity.matching.binders.pieces.cutting import Shape, adding_up, in_words, shares_of, sites_from, stretches
from parity.matching.binding import Binding, Scene
from parity.matching.links import Link, Pick, Slot, along, shape_after, then, whole
from parity.matching.sites import Site
from parity.recording.data import Array

_UNITS, _INPUTS = range(2)  # the first axes of a kernel in PyTorch
_AXES = ("units", "inputs")


class _Units(NamedTuple):
    """Some of a Keras layer's units, and those of a site that they are. None stands for all."""

    site: Site
    keras: Array | None
    torch: Array | None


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
            piece = slot.cut(axis, share)
            binding.links.append(Link(each.weights["kernel"], pick, piece, f"as {in_words(_AXES[axis], share)}"))
            _link_biases(binding, each, [_Units(site, None, share if axis == _UNITS else None)], scene)
        return binding

    heads = siblings.of_step(step, scene) if axis == _UNITS else []
    if len(heads) > 1:
        for stretch in stretches(slot, axis, length * len(heads), scene):
            yield placed(heads, np.split(stretch, len(heads)))
        each_head, rest = divmod(slot.shape[axis], len(heads))
        if each_head > length and not rest:  # each head may have a block of its own, with a stretch for each part
            for stretch in (each for each in stretches(slot, axis, length, scene) if each[-1] < each_head):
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
        binding, units = Binding(list(parts), links), [_Units(p, s if axis == _UNITS else None, None) for p, s in pairs]
        _link_biases(binding, step, units, scene)
        yield binding


def _has_all_features(step: Step, site: Site, scene: Scene) -> bool:
    return site.data is not None and scene.sites.graph.values[site.data].size == scene.run.tensors[step.inputs[0]].size


def _length(shape: Shape, other: Shape, axis: int) -> int:
    """A kernel's length along an axis if it has the other's sizes elsewhere, and else 0."""
    rests = [(each[1 - axis], squeezed(each[2:])) for each in (shape, other)]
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


def _link_biases(binding: Binding, step: Step, parts: Sequence[_Units], scene: Scene) -> None:
    weight = step.weights.get("bias")
    is_sum = parts[0].keras is parts[0].torch is None  # the parts' results are added, so one bias serves them all
    biases = [(part, _own_bias(part)) for part in parts]
    if weight is not None:
        biases = [(part, slot or _added_bias(binding, part, scene, is_sum=is_sum)) for part, slot in biases]
    if is_sum:
        biases = [(part, slot) for part, slot in biases if slot] or biases[:1]
    for turn, (part, slot) in enumerate(biases):
        if weight is None and slot is not None and (is_sum or not slot.is_whole) and len(parts) == 1:
            continue  # another of Keras's layers may have it
        if weight is None or slot is None:
            link_optional(binding, "bias", weight, slot, part.site, scene, can_supply=False)
            continue
        link = Link(weight, whole if part.keras is None else then(np.ravel, along(0, part.keras)), slot, "as is")
        if is_sum and turn:
            link = link.as_second_bias(slot)
        elif not scene.map.is_free(slot):
            link = link.as_merged_bias()
        binding.links.append(link)


def _own_bias(part: _Units) -> Slot | None:
    slot = part.site.slots.get("bias")
    return slot if slot is None or part.torch is None else slot.then(np.ravel).cut(0, part.torch)


def _added_bias(binding: Binding, part: _Units, scene: Scene, *, is_sum: bool) -> Slot | None:
    """A bias that is added later, whose site joins the binding. In a sum, all the parts would find the same one."""
    for added in added_biases(part.site, part.site.slots["kernel"].shape[0], scene, part.torch):
        if added.site not in binding.sites:
            binding.sites.append(added.site)
        elif is_sum:
            continue
        return added.slot
    return None
