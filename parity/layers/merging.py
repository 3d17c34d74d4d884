"""Layers that merge several inputs."""

from __future__ import annotations

from parity.layers.step import Step
from parity.program.nodes import Node, Ref


class Concatenation(Step):
    kinds = ("Concatenate",)
    operations = ("cat", "concat", "concatenate", "stack", "hstack")


class Elementwise(Step):
    kinds = ("Add", "Subtract", "Multiply", "Maximum", "Minimum")

    def as_operations(self) -> list[Node]:
        return _in_turn(self.kind.lower(), len(self.inputs))


class Average(Step):
    kinds = ("Average",)
    averages = True

    def as_operations(self) -> list[Node]:
        return [*_in_turn("add", len(self.inputs)), Node("divide", (Ref(0), len(self.inputs)), {}, [])]


def _in_turn(operation: str, inputs: int) -> list[Node]:
    return [Node(operation, (Ref(0), Ref(position)), {}, []) for position in range(1, inputs)]
