"""Changes to a traced graph that let it be compared with Keras step by step.

An edit is kept as a function, so that it can be made again when the model is traced again.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from parity.pairing.sites import Site, Sites
from parity.recording.data import Array
from parity.torch_side import stock
from parity.torch_side.evaluate import move
from parity.torch_side.graph import MOVES, Graph, Op, Ref, Value

Edit = partial[None]  # its first argument is the operation that it changes, and its last the graph


def supply(index: int, argument: str, name: str, shape: tuple[int, ...], graph: Graph) -> None:
    """Give an operation the operand that it lacks, such as a bias."""
    graph.tensors[name] = graph.add_value(Value(shape, "float32", tensor=name))
    graph.ops[index] = graph.ops[index].with_arguments(**{argument: Ref(graph.tensors[name])})


def share_draw(index: int, name: str, rate: float | None, graph: Graph) -> None:
    """Replace a random draw by Keras's: a dropout mask, or noise when there is no rate."""
    op = graph.ops[index]
    graph.tensors[name] = drawn = graph.add_value(Value(graph.values[op.outputs[0]].shape, "float32", tensor=name))
    if rate is None:
        graph.ops[index] = passing(op, drawn)
    else:
        arguments = {"input": op.kwargs["input"], "keep": Ref(drawn), "p": rate}
        graph.ops[index] = Op("masked", stock.masked, (), arguments, op.outputs, op.place)


def skip_dropout(index: int, graph: Graph) -> None:
    graph.ops[index] = passing(graph.ops[index], graph.ops[index].inputs[0])


def passing(op: Op, value: int) -> Op:
    """In place of an operation, one that hands a value on unchanged."""
    return Op("port", stock.port, (Ref(value),), {}, op.outputs[:1], op.place)


def fused_splits(sites: Sites, keras_kernel_sizes: Iterable[int]) -> list[Edit]:
    """Split each linear operation that stands for several Keras layers, such as a fused query, key and value."""
    linear = [site for site in sites.all if site.kind == "linear"]
    surplus = Counter(site.slots["kernel"].size for site in linear)
    wanted = Counter(keras_kernel_sizes)
    surplus.subtract(wanted)
    edits: list[Edit] = []
    for site in linear:
        kernel = site.slots["kernel"]
        if surplus[kernel.size] > 0 and sites.graph.ops[site.op].name in ("linear", "addmm"):
            groups = _column_groups(sites, site)
            if len(groups) > 1 and all(wanted[len(group) * kernel.shape[1]] for group in groups):
                edits.append(partial(_split, site.op, groups))
    return edits


def _column_groups(sites: Sites, site: Site) -> list[Array]:
    """Which output columns go on together, found by sending their numbers through the reshapes that follow."""
    graph, shape = sites.graph, sites.graph.values[site.output].shape
    groups: dict[bytes, Array] = {}
    pending = [(site.output, np.broadcast_to(np.arange(shape[-1], dtype=np.int32), shape).copy())]
    while pending:
        value, columns = pending.pop()
        for op in (graph.ops[index] for index in sites.users.get(value, ())):
            if op.name in MOVES and len(op.inputs) == 1:
                pending += [(output, move([(op, output)], columns)) for output in op.outputs]
            else:
                group = np.unique(columns)
                groups[group.tobytes()] = group
    found = sorted(groups.values(), key=lambda group: group[0])
    return found if sorted(column for group in found for column in group) == list(range(shape[-1])) else []


def _split(index: int, groups: list[Array], graph: Graph) -> None:
    op = graph.ops[index]
    if op.name == "addmm":
        bias, data, kernel = op.args
    else:
        bias, data, kernel = (op.kwargs[name] for name in ("bias", "input", "weight"))

    def add(name: str, call: Callable[..., object], shape: tuple[int, ...], *args: object, **kwargs: object) -> Ref:
        output = graph.add_value(Value(shape, graph.values[op.outputs[0]].dtype))
        graph.add_op(Op(name, call, args, kwargs, [output], op.place, op.tracks_gradient))
        return Ref(output)

    def rows(source: Ref, group: Array) -> Ref:
        return add(
            "index_select", stock.rows, (len(group), *graph.values[source.value].shape[1:]), source, group.tolist()
        )

    if op.name == "addmm":
        kernel = add("t", stock.transposed, graph.values[kernel.value].shape[::-1], kernel)
    data, leading = graph.producer(data.value).args[0], graph.values[op.outputs[0]].shape[:-1]  # type: ignore[union-attr]
    parts = [
        add(
            "linear",
            stock.linear,
            (*leading, len(group)),
            input=add("port", stock.port, graph.values[data.value].shape, data),
            weight=rows(kernel, group),
            bias=bias and rows(bias, group),
        )
        for group in groups
    ]
    order = np.argsort(np.concatenate(groups)).tolist()
    graph.ops[index] = Op("join", stock.join, (parts, order), {}, op.outputs, op.place)
