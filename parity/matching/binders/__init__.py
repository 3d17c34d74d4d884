"""Propose the ways in which a Keras step's weights can lie at one PyTorch site.

There is a binder for each sort of layout, and a layer's family picks one by its base class. A binder yields
the bindings whose shapes fit, the likeliest first. The search then tries each on values.
"""

from collections.abc import Callable, Iterator
from typing import Any

from parity.layers.activation import PReLU
from parity.layers.convolution import DepthwiseConvolution
from parity.layers.dropout import Drawing, Dropout, Noise
from parity.layers.embedding import Embedding
from parity.layers.kernel import Kernel
from parity.layers.norms import Norm
from parity.layers.recurrent import Recurrent
from parity.layers.step import Step
from parity.matching.binders import cells, draws, kernels, loose, norms
from parity.matching.binding import Binding, Scene
from parity.matching.sites import Site

_BINDERS: dict[type[Step], Callable[[Any, Site, Scene], Iterator[Binding]]] = {
    Kernel: kernels.bindings,
    DepthwiseConvolution: kernels.depthwise,
    Norm: norms.bindings,
    Recurrent: cells.bindings,
    Embedding: loose.table,
    PReLU: loose.slopes,
    Dropout: draws.dropout,
    Noise: draws.noise,
    Step: loose.bindings,
}


def needs_binding(step: Step) -> bool:
    """Whether a step has anything to give to PyTorch: weights, or a random draw."""
    return bool(step.weights) or (isinstance(step, Drawing) and step.drawn is not None)


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    return next(_BINDERS[base] for base in type(step).__mro__ if base in _BINDERS)(step, site, scene)
