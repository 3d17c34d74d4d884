"""Weights without a fixed layout: embedding tables, PReLU slopes, and those of custom layers."""

import itertools
from collections.abc import Iterator, Sequence
from operator import methodcaller

from parity.pairing.align import permutations
from parity.pairing.binding import Binding, Scene
from parity.pairing.links import Link, Pick, whole
from parity.pairing.registry import REGISTERED
from parity.pairing.sites import Site
from parity.recording.data import Step

_MOST_OPTIONS = 24


def rearrangements(source: Sequence[int], target: Sequence[int], *, kernel: bool = False) -> Iterator[tuple[Pick, str]]:
    """Each order of the axes that gives the target's shape. A kernel tries (out, in, *window) first."""
    rank = len(source)
    options = permutations(tuple(source), tuple(target), exact=True) or permutations(tuple(source), tuple(target))[:1]
    usual = (rank - 1, rank - 2, *range(rank - 2)) if kernel else (rank - 1, *range(rank - 1)) if rank > 2 else None
    for axes in sorted(options, key=lambda axes: axes != usual):
        how = "as is" if list(axes) == sorted(axes) else "transposed" if rank == 2 else f"axes {axes}"
        yield methodcaller("transpose", axes), how


def table(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    """An embedding is `nn.Embedding`, or a bare table that is indexed or added."""
    weight = step.weights["table"]
    if site.kind == "embedding" and list(site.slots["table"].shape) == scene.weights[weight].shape:
        yield Binding([site], [Link(weight, whole, site.slots["table"], "as is")], None, site.output)
    elif site.kind == "other":
        shape = [n for n in scene.weights[weight].shape if n > 1]
        for binding in bindings(step, site, scene):
            if [n for n in binding.links[0].slot.shape if n > 1] == shape:
                yield binding


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    if step.kind == "PReLU" and site.kind != "other":
        return
    options = [list(_links(step, weight, site, scene)) for weight in step.weights.values()]
    is_prelu = step.kind == "PReLU" and scene.sites.graph.ops[site.op].name == "prelu"
    for links in itertools.islice(itertools.product(*options), _MOST_OPTIONS):
        if len({link.slot.tensor for link in links}) == len(links):
            yield Binding([site], list(links), *((site.port, site.output) if is_prelu else ()))


def _links(step: Step, weight: int, site: Site, scene: Scene) -> Iterator[Link]:
    described = scene.weights[weight]
    registered = REGISTERED.get(step.settings.get("class", ""), {}).get(described.name)
    kernel = site.slots.get("kernel")
    for name in site.tensors:
        slot = scene.sites.tensor_slot(name)
        if scene.map.has_tensor(name):
            continue
        if registered is None:
            is_kernel = kernel is not None and kernel.tensor == name and not kernel.flipped
            for pick, how in rearrangements(described.shape, slot.shape, kernel=is_kernel):
                yield Link(weight, pick, slot, how)
        elif f".{name}".endswith(f".{registered[0]}") and permutations(tuple(described.shape), (slot.size,)):
            yield Link(weight, registered[1], slot, "as registered")
