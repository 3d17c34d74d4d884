"""Weights without a fixed layout: those of custom layers, embedding tables and PReLU slopes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import methodcaller

from parity.layers.activation import PReLU
from parity.layers.embedding import Embedding
from parity.layers.step import Step
from parity.matching import scores
from parity.matching.arrangement import permutations
from parity.matching.binding import Binding, Scene
from parity.matching.links import Link, Pick, whole
from parity.matching.registry import REGISTERED
from parity.matching.sites import Site


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    """Each weight may be any of the site's free tensors, with its axes in any order."""
    options = [list(_links(step, weight, site, scene)) for weight in step.weights.values()]
    for links in itertools.islice(itertools.product(*options), scores.LOOSE_BINDINGS):
        if len({link.slot.tensor for link in links}) == len(links):
            yield Binding([site], list(links), is_guess=True)


def table(step: Embedding, site: Site, scene: Scene) -> Iterator[Binding]:
    """An embedding is `nn.Embedding`, or a bare table that is indexed or added."""
    weight = step.weights["table"]
    if site.family is Embedding and site.slots["table"].shape == scene.shape(weight):
        yield Binding([site], [Link(weight, whole, site.slots["table"], "as is")], None, site.output)
    elif site.is_bare:
        shape = [n for n in scene.shape(weight) if n > 1]
        yield from (b for b in bindings(step, site, scene) if [n for n in b.links[0].slot.shape if n > 1] == shape)


def slopes(step: PReLU, site: Site, scene: Scene) -> Iterator[Binding]:
    is_stock = scene.op(site).kind in PReLU.operations
    for binding in bindings(step, site, scene) if site.is_bare else ():
        yield replace(binding, data=site.data, output=site.output) if is_stock else binding


def rearrangements(source: Sequence[int], target: Sequence[int], *, kernel: bool = False) -> Iterator[tuple[Pick, str]]:
    """Each order of the axes that gives the target's shape, and its name. A kernel tries (out, in, *window) first."""
    rank = len(source)
    options = permutations(tuple(source), tuple(target), exact=True) or permutations(tuple(source), tuple(target))[:1]
    usual = (rank - 1, rank - 2, *range(rank - 2)) if kernel else (rank - 1, *range(rank - 1)) if rank > 2 else None
    for axes in sorted(options, key=lambda axes: axes != usual):
        how = "as is" if list(axes) == sorted(axes) else "transposed" if rank == 2 else f"axes {axes}"
        yield methodcaller("transpose", axes), how


def _links(step: Step, weight: int, site: Site, scene: Scene) -> Iterator[Link]:
    registered = REGISTERED.get(step.title, {}).get(scene.weights[weight].name)
    kernel, shape = site.slots.get("kernel"), scene.shape(weight)
    for slot in (scene.sites.tensor_slot(name) for name in site.tensors if not scene.map.has_tensor(name)):
        if registered is None:
            is_kernel = kernel is not None and kernel.tensor == slot.tensor and not kernel.flipped
            for pick, how in rearrangements(shape, slot.shape, kernel=is_kernel):
                yield Link(weight, pick, slot, how)
        elif f".{slot.tensor}".endswith(f".{registered[0]}") and permutations(shape, (slot.size,)):
            yield Link(weight, registered[1], slot, "as registered")
