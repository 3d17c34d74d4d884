"""Bind normalisation layers, stock or written by hand."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from parity.layers.norms import ROLES_IN_ORDER_OF_USE, Norm
from parity.matching import scores
from parity.matching.binders.loose import rearrangements
from parity.matching.binders.operands import REORDERED, input_order, link_optional, ordered
from parity.matching.binding import Binding, Scene
from parity.matching.differences import OtherType
from parity.matching.links import Link
from parity.matching.sites import Site


def bindings(step: Norm, site: Site, scene: Scene) -> Iterator[Binding]:
    shape = scene.shape(next(iter(step.weights.values())))
    if issubclass(site.family, Norm) and all(slot.size == math.prod(shape) for slot in site.slots.values()):
        yield from _stock(step, site.family, site, scene, shape)
    elif site.is_bare:
        yield from _hand_written(step, site, scene, math.prod(shape))


def _stock(step: Norm, family: type[Norm], site: Site, scene: Scene, shape: tuple[int, ...]) -> Iterator[Binding]:
    order = input_order(step, site, scene)
    is_other = ("mean" in step.weights) != ("mean" in site.slots) or step.is_centred != family.is_centred
    binding = Binding([site], [], site.data, site.output, [OtherType(site=site)] if is_other else [])
    for role in ROLES_IN_ORDER_OF_USE:
        if not is_other or (role in step.weights and role in site.slots):
            link_optional(binding, role, step.weights.get(role), site.slots.get(role), site, scene, order)
    layouts = rearrangements(shape, next(iter(site.slots.values())).shape) if len(shape) > 1 else ()
    for pick, how in itertools.islice(layouts, scores.NORM_LAYOUTS):
        yield replace(binding, links=[replace(link, pick=pick, how=how) for link in binding.links])
    yield binding


def _hand_written(step: Norm, site: Site, scene: Scene, size: int) -> Iterator[Binding]:
    """Give the roles to the bare tensors from here on in every way, and the variance also as a deviation."""
    roles = [role for role in ROLES_IN_ORDER_OF_USE if role in step.weights]
    found = _free_tensors(site, scene, size, len(roles))
    if not found:
        return
    names, sites = list(found)[: len(roles)], list(dict.fromkeys(found.values()))
    order = input_order(step, site, scene) if site.data is not None else None

    def trained_otherwise(option: tuple[str, ...]) -> int:
        pairs = zip(names, option, strict=True)
        return sum(scene.tensors[name].trainable != scene.weights[step.weights[role]].trainable for name, role in pairs)

    options = sorted(itertools.permutations(roles, len(names)), key=trained_otherwise)
    for is_deviation, option in itertools.product((False, True) if "variance" in roles else (False,), options):
        binding = Binding(sites, [], None, sites[-1].output, speculative=is_deviation and not step.may_be_constant)
        for name, role in zip(names, option, strict=True):
            rooted = is_deviation and role == "variance"
            how = "square root" if rooted else "as is" if order is None else REORDERED
            slot = scene.sites.tensor_slot(name)
            binding.links.append(Link(step.weights[role], ordered(order), slot, how, rooted=rooted))
        for role in roles:
            if role not in option and role in ("scale", "shift"):
                link_optional(binding, role, step.weights[role], None, site, scene)
        yield binding


def _free_tensors(site: Site, scene: Scene, size: int, count: int) -> dict[str, Site]:
    """About `count` unpaired tensors of this size, all of one module, at this site and the bare ones after it."""
    found: dict[str, Site] = {}
    pending = [site]
    while pending and len(found) < count:
        current = pending.pop(0)
        free = [name for name in current.tensors if not scene.map.has_tensor(name)]
        fitting = [name for name in free if scene.sites.tensor_slot(name).size == size]
        module = next(iter(found), "".join(fitting[:1])).rpartition(".")[0]
        found |= {name: current for name in fitting if name.rpartition(".")[0] == module}
        if fitting:
            pending += [later for later in scene.sites.after(current) if later.is_bare]
    return found
