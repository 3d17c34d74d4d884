"""Which function translates which layer or operation. Every file in `stock/` and `operations/` is found by itself."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, TypeVar

from parity.program.calls import StockCall
from parity.program.nodes import Node

Function = TypeVar("Function", bound=Callable[..., Any])
Channels = int | Literal["same"] | None


@dataclass(frozen=True)
class Translator:
    write: Callable[..., Any]
    channels: Channels  # where PyTorch wants the operand's channels: at this axis, or where the result has them
    least_rank: int  # below this rank, that is no reason to move the channels of a model's input


_TRANSLATORS: dict[str, Translator] = {}


def writes(*kinds: str, channels: Channels = None, least_rank: int = 3) -> Callable[[Function], Function]:
    """Register a translator for these kinds of node. One string may name several, with spaces between them."""

    def register(function: Function) -> Function:
        _TRANSLATORS.update(dict.fromkeys(" ".join(kinds).split(), Translator(function, channels, least_rank)))
        return function

    return register


def translator_of(node: Node) -> Translator | None:
    if isinstance(node, StockCall) and node.kind == "Bidirectional" and "Conv" in node.config["layer"]["class_name"]:
        # Around a `ConvLSTM` it reads frames, and wants their channels where that layer does.
        return Translator(translators()[node.kind].write, channels=2, least_rank=3)
    return translators().get(node.kind)


@cache
def translators() -> dict[str, Translator]:
    for folder in ("stock", "operations"):
        package = import_module(f"{__package__}.{folder}")
        for module in pkgutil.iter_modules(package.__path__):
            import_module(f"{package.__name__}.{module.name}")
    return _TRANSLATORS
