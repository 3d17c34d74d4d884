"""The place in a PyTorch port where a layer of Keras's is lacking, which has no operation to point to."""

import ast

from parity.layers.kernel import Kernel
from parity.layers.moves import MOVES
from parity.layers.norms import Norm
from parity.measure.plan import Plan
from parity.rules.operations import is_of
from parity.source.edits import flow
from parity.source.edits.text import Piece
from parity.source.edits.torch_constructors import definition
from parity.source.edits.torch_places import Places


def gap(places: Places, plan: Plan, step: int) -> Piece | None:
    """A placeholder or a bare copy there, or else the code that should take the layer's result."""
    values = inputs(places, plan, step)
    if placeholder := next(filter(None, (places.placeholder(value) for value in values)), None):
        return placeholder
    behind = {op for value, region in plan.regions.items() if step in region for op in plan.segments[value].ops}
    if after := after_unread(places, plan, step):
        return after
    for value in values:
        taken = sorted(places.takers(value, alone=False), key=lambda place: (place.op not in behind, -place.depth))
        if copy := next(filter(None, (copied(place.piece) for place in taken)), None):
            return copy
        made, results = places.graph.producer(value), list(places.results(value))
        is_after_kernel = made and is_of(made, Kernel)
        if isinstance(plan.steps[step], Norm) and is_after_kernel and results:  # it is written around that layer
            return results[0].piece
        if taken:
            return taken[0].piece
        if value in map(places.wiring.plain, places.graph.outputs):
            return returned(places)
    return None


def after_unread(places: Places, plan: Plan, step: int) -> Piece | None:
    """The statement after a variable that nothing reads, if it holds what the step takes or is computed from that."""
    graph, wanted = places.graph, set(plan.steps[step].inputs)
    read = {value for op in graph.ops if op.kind != "tap" for value in map(places.wiring.plain, op.inputs)}
    read.update(map(places.wiring.plain, graph.outputs))
    for value in (op.outputs[0] for op in reversed(graph.ops) if op.kind != "tap" and read.isdisjoint(op.outputs)):
        near = [value] if value in plan.anchors else graph.between([value], plan.anchors)[1]
        if any(each in plan.anchors and plan.anchors[each].tensor in wanted for each in near):
            statements = [place.piece.statement for place in places.results(value)]
            for statement in (each for each in statements[-1:] if isinstance(each.node, ast.Assign)):
                block = getattr(statement.parent, "body", [])
                return statement.at(block[block.index(statement.node) + 1]) if statement.node in block[:-1] else None
    return None


def handed_on(places: Places, value: int) -> Piece | None:
    """The outermost place at which a value is an operand."""
    found = list(places.takers(value, alone=False))
    return max(found, key=lambda place: place.depth).piece if found else None


def returned(places: Places) -> Piece | None:
    """What the model's own `forward` returns, if it has one such statement."""
    forward = definition(type(places.constructors.modules[""]).forward, places.constructors.files)
    found = [node for node in ast.walk(forward.node) if isinstance(node, ast.Return)] if forward else []
    return forward.at(found[0]) if forward and len(found) == 1 else None


def inputs(places: Places, plan: Plan, step: int) -> list[int]:
    """The values that hold the step's input in some arrangement, the latest first."""
    tensors = plan.steps[step].inputs[:1]
    for tensor in tensors:  # this list and the next grow while they are read
        if (before := plan.flow.producer.get(tensor)) is not None and plan.steps[before].only_moves:
            tensors += plan.steps[before].inputs[:1]
    values = [places.wiring.plain(value) for value, anchor in plan.anchors.items() if anchor.tensor in tensors]
    for value in values:
        users = (places.ops[user] for user in places.wiring.users(value))
        values += [op.outputs[0] for op in users if op.kind in MOVES and op.kind != "tap" and len(op.inputs) == 1]
    return sorted(set(values), reverse=True)


def copied(variable: Piece) -> Piece | None:
    """The x of `h = x`."""
    source = flow.step_back(variable) if isinstance(variable.node, ast.Name) else None
    return source if source and isinstance(source.node, ast.Name) and source.scope is variable.scope else None
