"""Find the PyTorch tensors that are constants of the code, such as a mask that is kept as a frozen parameter.

One with the shape of a weight beside it would be offered to that weight. Only the values can tell for sure, since a
port may also have frozen a weight by mistake.
"""

import math
from collections import Counter
from collections.abc import Mapping

from parity.layers.norms import Norm
from parity.matching.sites import Sites
from parity.recording.data import Outline
from parity.torch_side.model import TensorInfo


def possible(sites: Sites, tensors: Mapping[str, TensorInfo], outline: Outline) -> frozenset[str]:
    """The untrained tensors outside norms for which Keras has no untrained weight of their size."""
    sizes = {math.prod(weight.shape) for weight in outline.weights if not weight.trainable}
    names = (name for site in sites.all if not issubclass(site.family, Norm) for name in site.tensors)
    return frozenset(n for n in names if not tensors[n].trainable and math.prod(tensors[n].shape) not in sizes)


def likely(sites: Sites, tensors: Mapping[str, TensorInfo], outline: Outline) -> frozenset[str]:
    """Of those, the bare ones that Keras's weights of their size do not need, as there are enough trained tensors."""
    keras = Counter(math.prod(weight.shape) for weight in outline.weights)
    torch = Counter(math.prod(info.shape) for info in tensors.values() if info.trainable)
    in_layers = {slot.tensor for site in sites.all for slot in site.slots.values()}
    sizes = {name: math.prod(tensors[name].shape) for name in possible(sites, tensors, outline) - in_layers}
    return frozenset(name for name, size in sizes.items() if 0 < keras[size] <= torch[size])
