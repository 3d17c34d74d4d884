"""Find the tables that each side computed for itself, such as sines of positions, and that differ only by rounding.

The rounding of an angle grows with the position, far past that of the step which adds the table. So the comparison
runs on Keras's table, and stays as sharp as it is elsewhere.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from parity.measure.floor import is_rounded_table
from parity.measure.plan import Plan
from parity.program.edits import Edit
from parity.program.graph import Graph, TracedValue
from parity.recording.data import Array
from parity.torch_side.arrays import to_tensor
from parity.torch_side.evaluate import CannotRun, Segment
from parity.torch_side.model import TorchModel


@dataclass(frozen=True, eq=False)
class ShareTable(Edit):
    """Put Keras's table in the place of a value."""

    value: int
    table: Array

    def apply(self, graph: Graph) -> None:
        if (own := graph.values[self.value]).shape == self.table.shape:
            graph.values[self.value] = TracedValue(
                own.shape, own.dtype, constant=to_tensor(self.table).to(graph.device)
            )


def shared(plan: Plan, model: TorchModel) -> Iterator[ShareTable]:
    graph, constants = plan.pairing.graph, plan.run.program.constants.values() if plan.run.program else ()
    tables = [table for table in constants if table.dtype.kind == "f" and table.squeeze().ndim > 1]
    sizes = {table.size for table in tables}
    for value in graph.consumers() if tables else ():
        described = graph.values[value]
        if described.varies or not described.floating or described.size not in sizes:
            continue
        if (own := _computed(plan, model, value)) is not None:
            alike = (table for table in tables if is_rounded_table(table, own))
            yield from [ShareTable(value, table.reshape(own.shape)) for table in alike][:1]


def _computed(plan: Plan, model: TorchModel, value: int) -> Array | None:
    """The array of a value, if no paired or trained tensor has a part in it."""
    graph = plan.pairing.graph
    segment = Segment.of(graph, [value])
    names = [name for start in segment.starts if (name := graph.values[start].tensor)]
    if any(plan.pairing.map.has_tensor(n) or n not in model.tensors or model.tensors[n].trainable for n in names):
        return None
    try:
        return segment.forward(lambda start: model.own(str(graph.values[start].tensor)))[0]
    except CannotRun:
        return None
