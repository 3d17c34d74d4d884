"""What is known about each family of layers, one file for each.

A family is a subclass of `Step`. It names the Keras classes and the PyTorch operations that belong to it,
the roles of its weights and how they are laid out, its settings and how it rounds. Other code asks the
family, and never reads a layer's name. Every file here is found by itself, so there is nothing to register.
This package imports neither framework.

>>> family_of_kind("Conv2D").__name__, family_of_operation("conv2d").__name__
('Convolution', 'Convolution')
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from functools import lru_cache
from importlib import import_module

from parity.layers.step import Step


def family_of_kind(kind: str) -> type[Step]:
    """The family of a Keras class. One that no file names is a plain `Step`."""
    return _families("kinds").get(kind, Step)


def family_of_operation(kind: str) -> type[Step]:
    """The family of a PyTorch operation. One that no file names is a plain `Step`."""
    return _families("operations").get(kind, Step)


@lru_cache(maxsize=None)
def _families(names: str) -> dict[str, type[Step]]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return {name: family for family in _descendants(Step) for name in vars(family).get(names, ())}


def _descendants(family: type[Step]) -> Iterator[type[Step]]:
    for child in family.__subclasses__():
        yield child
        yield from _descendants(child)
