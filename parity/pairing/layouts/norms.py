"""Normalisation layers, stock or written by hand. Each weight is copied as it is, so only the roles are in question."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from parity.pairing.binding import Binding, Problem, Scene
from parity.pairing.layouts.custom import rearrangements
from parity.pairing.layouts.operands import REORDERED, input_order, link_optional, ordered
from parity.pairing.links import Link
from parity.pairing.sites import Site
from parity.recording.data import Step

_ORDER_OF_USE = ("mean", "variance", "scale", "shift")


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    size = math.prod(scene.weights[next(iter(step.weights.values()))].shape)
    if site.kind == "norm" and all(slot.size == size for slot in site.slots.values()):
        yield from _stock(step, site, scene)
    elif site.kind == "other":
        yield from _hand_written(step, site, scene, size)


def _stock(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    order, name = input_order(step, site, scene), scene.sites.graph.ops[site.op].name
    binding = Binding([site], [], site.port, site.output)
    other_statistics = ("mean" in step.weights) != ("mean" in site.slots)
    if other_statistics or (step.kind == "RMSNormalization") != (name == "rms_norm"):
        binding.problems.append(Problem("layer-type", site=site))
    for role in _ORDER_OF_USE:
        if (
            not binding.problems
            or binding.problems[0].rule != "layer-type"
            or (role in step.weights and role in site.slots)
        ):
            link_optional(binding, step, role, site, site.slots.get(role), scene, order)
    shape = scene.weights[next(iter(step.weights.values()))].shape
    for pick, how in list(rearrangements(shape, next(iter(site.slots.values())).shape))[: 4 if len(shape) > 1 else 0]:
        yield replace(binding, links=[replace(link, pick=pick, how=how) for link in binding.links])
    yield binding


def _hand_written(step: Step, site: Site, scene: Scene, size: int) -> Iterator[Binding]:
    """The free tensors of the right size from here on, in the same module, in every assignment to the roles."""
    roles = [role for role in _ORDER_OF_USE if role in step.weights]
    found: dict[str, Site] = {}
    pending = [site]
    while pending and len(found) < len(roles):
        current = pending.pop(0)
        fitting = [
            n for n in current.tensors if scene.sites.tensor_slot(n).size == size and not scene.map.has_tensor(n)
        ]
        owner = next(iter(found), "".join(fitting[:1])).rpartition(".")[0]
        found |= {name: current for name in fitting if name.rpartition(".")[0] == owner}
        if fitting:
            pending += [later for later in scene.sites.after(current) if later.kind == "other"]
    if not found:
        return
    names, sites = list(found)[: len(roles)], list(dict.fromkeys(found.values()))
    order = input_order(step, site, scene) if site.port is not None else None
    options = sorted(
        itertools.permutations(roles, len(names)),
        key=lambda option: sum(
            scene.tensors[name].trainable != scene.weights[step.weights[role]].trainable
            for name, role in zip(names, option, strict=True)
        ),
    )
    for rooted, option in itertools.product((False, True)[: 1 + ("variance" in roles)], options):
        binding = Binding(sites, [], None, sites[-1].output, speculative=rooted and step.kind != "Normalization")
        for name, role in zip(names, option, strict=True):
            root = rooted and role == "variance"
            how = "square root" if root else "as is" if order is None else REORDERED
            binding.links.append(
                Link(step.weights[role], ordered(order), scene.sites.tensor_slot(name), how, rooted=root)
            )
        for role in set(roles) - set(option) & {"scale", "shift"}:
            link_optional(binding, step, role, site, None, scene)
        yield binding
