"""Raw code: the operations inside custom layers, and between layers."""

from __future__ import annotations

from parity.layers.step import Step
from parity.program import vocabulary

_ARITHMETIC = set(
    "add subtract multiply divide negative abs square sqrt rsqrt maximum minimum clip sum mean norm get_item".split()
)
_MAY_BE_IDLE = {"add", "subtract", "maximum", "minimum", "clip"}


class RawCode(Step):
    is_curved = True  # it may compute anything


class Code(RawCode):
    """A stretch of operations on data alone, or on weights that the layer has used before."""

    kinds = ("Ops",)

    @property
    def description(self) -> list[str]:
        return list(self.settings["ops"])

    @property
    def only_moves(self) -> bool:
        return vocabulary.MOVES.issuperset(self.description) and not any(map(vocabulary.pads_with_values, self.nodes))

    @property
    def may_end_idly(self) -> bool:
        computing = (kind for kind in reversed(self.description) if kind not in vocabulary.MOVES)
        return next(computing, None) in _MAY_BE_IDLE

    @property
    def is_arithmetic(self) -> bool:
        return (vocabulary.MOVES | _ARITHMETIC).issuperset(self.description)

    @property
    def activation(self) -> str | None:
        last = next(reversed(self.description), None)
        return last if last in ("softmax", "sigmoid") else None

    @property
    def saturates(self) -> bool:
        return any(name in " ".join(self.description).lower() for name in ("softmax", "sigmoid", "tanh", "attention"))

    @property
    def averages(self) -> bool:
        return not vocabulary.SUMS.isdisjoint(self.description)

    @property
    def stops_gradient(self) -> bool:
        return "stop_gradient" in self.description


class Custom(RawCode):
    """The operation in which a custom layer first brings some of its weights and its data together."""

    kinds = ("Custom",)
    may_be_constant = True

    @property
    def title(self) -> str:
        """The name of the layer's class."""
        return str(self.settings["class"])

    @property
    def table_rows(self) -> int | None:
        return self.settings.get("rows")
