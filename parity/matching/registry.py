"""The layouts that users give for their own layers."""

from collections.abc import Callable, Mapping

from parity.matching.links import Pick, whole
from parity.recording.data import Array

REGISTERED: dict[str, dict[str, tuple[str, Pick]]] = {}


def register_layout(layer: type | str, weights: Mapping[str, str | tuple[str, Callable[[Array], Array]]]) -> None:
    """Say how a custom Keras layer's weights lie in PyTorch.

    `layer` is the class or its name. For each weight's name, give the PyTorch attribute that holds
    it, and if need be a NumPy function from Keras's layout to PyTorch's. The function may only move
    values, so that the copy works in both directions.

    >>> register_layout("Mirror", {"kernel": ("weight", lambda kernel: kernel[::-1].T), "offset": "bias"})
    """
    entries = {name: (entry, whole) if isinstance(entry, str) else entry for name, entry in weights.items()}
    REGISTERED[layer if isinstance(layer, str) else layer.__name__] = entries
