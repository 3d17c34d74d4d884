"""A factor and an offset, as a layer."""

from __future__ import annotations

from parity.layers.step import Step
from parity.program.nodes import Node, Ref


class Rescaling(Step):
    kinds = ("Rescaling",)

    def as_operations(self) -> list[Node]:
        scale, offset = self.settings.get("scale", 1), self.settings.get("offset", 0)
        parts = (("multiply", scale, 1), ("add", offset, 0))
        return [Node(kind, (Ref(0), number), {}, []) for kind, number, neutral in parts if number != neutral]
