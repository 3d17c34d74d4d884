"""Bind norms that one side has fused."""

from collections.abc import Iterator

import numpy as np

from parity.layers.norms import Norm
from parity.matching.binders.pieces.cutting import adding_up, in_words, shares_of, sites_from, stretches
from parity.matching.binding import Binding, Scene
from parity.matching.links import Link, along, then, whole
from parity.matching.sites import Site


def bindings(step: Norm, site: Site, scene: Scene) -> Iterator[Binding]:
    """The norms after fused kernels are fused as those are. All of a norm's weights are cut alike."""
    size, roles = scene.size(next(iter(step.weights.values()))), step.weights.items()
    alike = [s for s in sites_from(site, scene) if s.family is site.family and s.slots.keys() == step.weights.keys()]
    if alike[:1] != [site]:
        return
    slot = next(iter(site.slots.values()))
    if len(slot.shape) == 1 and slot.size > size:
        for share in stretches(slot, 0, size, scene):
            how = f"as {in_words('units', share)}"
            yield Binding([site], [Link(weight, whole, site.slots[role].cut(0, share), how) for role, weight in roles])
    free = [other for other in alike if all(map(scene.map.is_free, other.slots.values()))]
    sizes = [next(iter(other.slots.values())).size for other in free]
    chosen = adding_up(sizes, size) if free[:1] == [site] else []
    for shares in shares_of([sizes[n] for n in chosen], interleaved=False):
        links = [
            Link(weight, then(np.ravel, along(0, share)), free[n].slots[role], in_words("units", share))
            for n, share in zip(chosen, shares, strict=True)
            for role, weight in roles
        ]
        yield Binding([free[n] for n in chosen], links)
