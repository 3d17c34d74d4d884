"""Call a module that the port builds and never calls, where Keras has a layer that the port lacks."""

import ast
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from parity.layers.moves import MOVES
from parity.layers.step import Step
from parity.measure.plan import Plan
from parity.source.edits import flow, templates
from parity.source.edits.changes import paths
from parity.source.edits.settings import Option, options
from parity.source.edits.text import Piece
from parity.source.edits.torch_constructors import parent_of
from parity.source.edits.torch_places import Place, Places
from parity.torch_side import signatures

_MOST_GUESSES = 6  # each costs a check


def calls(places: Places, plan: Plan, step: Step) -> list[Option]:
    """Each way to call a module with as many weights as the step has, on the value that Keras gives to the step."""
    wiring, size = places.wiring, sum(math.prod(plan.outline.weights[w].shape) for w in step.weights.values())
    found = []
    for value in _inputs(places, plan, step):
        users = ((user, path, given) for user in wiring.users(value) for path, given in paths(places.ops[user]))
        taken = [place for user, path, v in users if wiring.plain(v) == value for place in places.operands(user, path)]
        copies = [replace(place, piece=copy) for place in taken if (copy := _copied(place.piece))]
        for place in (*copies, *places.results(value), *taken):
            found += options(*(partial(_called, places, place, name) for name in _idle(places, place, size)))
    return list({option.patch: option for option in found}.values())[:_MOST_GUESSES]


def _inputs(places: Places, plan: Plan, step: Step) -> list[int]:
    """The values that hold the step's input in some arrangement, the latest first."""
    tensors = step.inputs[:1]
    for tensor in tensors:  # both lists grow
        if (before := plan.flow.producer.get(tensor)) is not None and plan.steps[before].only_moves:
            tensors += plan.steps[before].inputs[:1]
    values = [places.wiring.plain(value) for value, anchor in plan.anchors.items() if anchor.tensor in tensors]
    for value in values:
        users = (places.ops[user] for user in places.wiring.users(value))
        values += [op.outputs[0] for op in users if op.kind in MOVES and op.kind != "tap" and len(op.inputs) == 1]
    return sorted(set(values), reverse=True)


def _copied(variable: Piece) -> Piece | None:
    """The x of `h = x`."""
    source = flow.step_back(variable) if isinstance(variable.node, ast.Name) else None
    return source if source and isinstance(source.node, ast.Name) and source.scope is variable.scope else None


def _idle(places: Places, place: Place, size: int) -> Iterator[str]:
    """The attributes of the module at this place that hold a layer of this size which never runs."""
    owner, ran = places.ops[place.op].calls[place.depth].owner, {op.scope for op in places.ops}
    for name, module in places.constructors.modules.items():
        attribute, kind = name.rpartition(".")[2], type(module).__name__
        is_layer = signatures.stock_class(module) and "Dropout" not in kind and kind != "Identity"
        if is_layer and name not in ran and parent_of(name) == owner and attribute.isidentifier():
            tensors = (tensor for tensor in module.state_dict().values() if tensor.is_floating_point())
            yield from [attribute] * (sum(tensor.numel() for tensor in tensors) == size)


def _called(places: Places, place: Place, attribute: str) -> list[Option]:
    return [places.at_place(place, templates.rewritten(place.piece, f"self.{attribute}(x)", {"x": place.piece}))]
