"""Layers that PyTorch calls, and whose result it then drops, as when the next line reads the wrong variable.

They are paired like any other. The one finding is then at the line that should have read the result.
"""

from dataclasses import dataclass

from parity.program.edits import Edit
from parity.program.graph import Graph


@dataclass(frozen=True)
class KeepLooseEnds(Edit):
    values: tuple[int, ...]

    def apply(self, graph: Graph) -> None:
        graph.loose_ends = self.values


def of(graph: Graph) -> tuple[int, ...]:
    """The results that nothing reads, and that a weight goes into on no way to an output."""
    live = set(graph.between(graph.outputs if graph.loss is None else [*graph.outputs, graph.loss])[0])
    read = {value for op in graph.ops for value in op.inputs}
    weighted: set[int] = set()
    for op in (op for index, op in enumerate(graph.ops) if index not in live):
        if any(value in weighted or graph.values[value].tensor for value in op.inputs):
            weighted.update(op.outputs[:1])
    return tuple(sorted(value for value in weighted - read if graph.values[value].varies))
