"""Find the user's code that made each layer, for a Keras model that is the port."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from parity.keras_side.capture.patches import replaced
from parity.keras_side.configuration import stock_type
from parity.keras_side.layers import Index
from parity.program.origins import Made, open_calls

Seen = dict  # by the id of each layer, in the order of their making: the layer, and the user's open calls

_LIBRARIES = ("keras", "tf_keras", "tensorflow")


@contextmanager
def noting_origins() -> Iterator[Seen]:
    """Remember where each layer that is built in here comes from."""
    seen: Seen = {}

    def noting(original: Any) -> Any:
        def init(layer: Any, *args: Any, **kwargs: Any) -> None:
            seen.setdefault(id(layer), (layer, open_calls(sys._getframe(), _is_library)))
            original(layer, *args, **kwargs)

        init.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]  # Keras reads it
        return init

    with ExitStack() as stack:
        for library in filter(None, map(sys.modules.get, ("keras", "tf_keras"))):
            stack.enter_context(replaced(library.layers.Layer, "__init__", noting(library.layers.Layer.__init__)))
        yield seen


def made(model: Any, seen: Seen | None = None) -> dict[str, Made]:
    """How each layer was built, by its path. One that nobody saw has no calls, and its order is that of its name."""
    index, found, seen = Index(model), {}, seen or {}
    orders = {key: order for order, key in enumerate(seen)}
    for layer in index.layers:
        if (path := index.paths[id(layer)]) not in found:
            stock = index.stock[id(layer)]
            cls = stock_type(stock.layer if stock else layer)
            parameters = tuple(inspect.signature(cls.__init__).parameters)[1:] if cls else ()
            calls = seen[id(layer)][1] if id(layer) in seen else ()
            number = layer.name.rpartition("_")[2]
            order = orders.get(id(layer), int(number) if number.isdecimal() else 0)
            found[path] = Made(type(layer).__name__, parameters, calls, order)
    return found


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
