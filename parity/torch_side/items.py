"""A number that `item()` took from a tensor. A trace sees what it is compared with, as it does for the tensor."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor


class Item(float):
    source: Tensor | None = None

    @classmethod
    def of(cls, number: float, source: Tensor) -> "Item":
        item = cls(number)
        item.source = source
        return item

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (float(self),)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Item, Any], Any]:
    def method(self: Item, other: Any) -> Any:
        if self.source is not None and type(other) in (int, float):
            bool(compare(self.source, float(other)))  # only for the trace, since a tensor may round `other`
        return compare(float(self), other)

    return method


for _name in ("lt", "le", "gt", "ge"):
    setattr(Item, f"__{_name}__", _comparison(getattr(operator, _name)))
