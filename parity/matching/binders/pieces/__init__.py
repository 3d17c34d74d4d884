"""Bind weights that the two sides cut into other pieces, or bring to their data by other operations.

Fused, split and stacked weights are all one thing: along some axis, an array of one side is several arrays of the
other side, laid end to end. Where both sides have a kernel, that is done on (out, in, *window), and the biases
follow. Anywhere else, each weight may be any free tensor or stretch of one, with its axes in any order.

A piece often has no result of its own in PyTorch. So it is taken on trust, and what follows it decides.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from parity.layers.kernel import Kernel
from parity.layers.norms import Norm
from parity.layers.recurrent import Recurrent
from parity.layers.step import Step
from parity.matching import scores
from parity.matching.binders.pieces import anywhere, kernels, norms
from parity.matching.binding import Binding, Scene
from parity.matching.sites import Site


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    if not step.weights or isinstance(step, Recurrent):
        return
    kernel = step if isinstance(step, Kernel) and step.weights.keys() <= {"kernel", "bias"} else None
    pick = kernel.rearrangement(scene.shape(step.weights["kernel"])) if kernel else None
    if isinstance(step, Norm) and site.family is type(step):
        found = norms.bindings(step, site, scene)
    elif not (kernel and pick and issubclass(site.family, Kernel)):
        found = anywhere.bindings(step, site, scene)
    elif site.family.is_transposed == kernel.is_transposed:
        found = kernels.bindings(step, pick, site, scene)
    else:
        return
    yield from (replace(binding, is_guess=True) for binding in itertools.islice(found, scores.LOOSE_BINDINGS))
