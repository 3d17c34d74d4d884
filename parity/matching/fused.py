"""Split a linear operation that stands for several Keras layers, such as a fused query, key and value."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from parity.layers.dense import Dense
from parity.layers.moves import MOVES
from parity.matching.sites import Site, Sites
from parity.program.edits import Edit
from parity.program.graph import Graph, TracedValue
from parity.program.nodes import Ref
from parity.recording.data import Array
from parity.torch_side import stock
from parity.torch_side.evaluate import move


def splits(sites: Sites, keras_kernel_sizes: Iterable[int]) -> list[Edit]:
    """A split for each kernel of a size that Keras lacks, whose parts all have sizes that Keras has."""
    linear = [site for site in sites.all if site.family is Dense]
    wanted = Counter(keras_kernel_sizes)
    surplus = Counter(site.slots["kernel"].size for site in linear) - wanted
    edits: list[Edit] = []
    for site in linear:
        kernel = site.slots["kernel"]
        if kernel.size and surplus[kernel.size] and sites.graph.ops[site.op].kind in ("linear", "addmm"):
            groups = _column_groups(sites, site)
            if len(groups) > 1 and all(wanted[len(group) * kernel.shape[1]] for group in groups):
                edits.append(Split(site.op, groups))
    return edits


def _column_groups(sites: Sites, site: Site) -> list[Array]:
    """Which output columns go on together, found by sending their numbers through the reshapes that follow."""
    graph, shape = sites.graph, sites.graph.values[site.output].shape
    groups: dict[bytes, Array] = {}
    pending = [(site.output, np.broadcast_to(np.arange(shape[-1], dtype=np.int32), shape).copy())]
    while pending:
        value, columns = pending.pop()
        for op in (graph.ops[index] for index in sites.users.get(value, ())):
            if op.kind in MOVES and len(op.inputs) == 1:
                pending += [(output, move([(op, output)], columns)) for output in op.outputs]
            else:
                group = np.unique(columns)
                groups[group.tobytes()] = group
    found = sorted(groups.values(), key=lambda group: group[0])
    return found if sorted(column for group in found for column in group) == list(range(shape[-1])) else []


@dataclass(frozen=True, eq=False)
class Split(Edit):
    """Compute each group of output columns by a linear operation of its own, and join the results."""

    index: int
    groups: list[Array]

    def apply(self, graph: Graph) -> None:
        op = graph.ops[self.index]
        result = graph.values[op.outputs[0]]

        def add(
            kind: str, call: Callable[..., object] | None, shape: tuple[int, ...], *args: object, **named: object
        ) -> Ref:
            output = graph.add_value(TracedValue(shape, result.dtype))
            graph.add_op(op.beside(kind, args, named, [output], call))
            return Ref(output)

        def rows(source: Ref, group: Array) -> Ref:
            shape = (len(group), *graph.values[source.value].shape[1:])
            return add("index_select", stock.rows, shape, source, _positions(group))

        if op.kind == "addmm":
            bias, tap, kernel = op.args
            kernel = add("t", stock.transposed, graph.values[kernel.value].shape[::-1], kernel)
        else:
            bias, tap, kernel = (op.kwargs[name] for name in ("bias", "input", "weight"))
        data = graph.ops[graph.values[tap.value].op or 0].args[0]  # each part gets a tap of its own on this
        parts = [
            add(
                "linear",
                stock.linear,
                (*result.shape[:-1], len(group)),
                input=add("tap", None, graph.values[data.value].shape, data),
                weight=rows(kernel, group),
                bias=bias and rows(bias, group),
            )
            for group in self.groups
        ]
        order = _positions(np.argsort(np.concatenate(self.groups)))
        graph.ops[self.index] = op.beside("join", (parts, order), {}, op.outputs, stock.join)


def _positions(array: Array) -> Sequence[int]:
    """A range where they are adjacent, since an operation's lists are searched for operands whenever it runs."""
    return range(array[0], array[-1] + 1) if (np.diff(array) == 1).all() else array.tolist()
