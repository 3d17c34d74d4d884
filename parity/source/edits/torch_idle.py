"""Where Keras has a layer that the port lacks, use what is idle: a module, a parameter or a placeholder."""

import ast
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from parity.layers.step import Step
from parity.measure.plan import Plan
from parity.program.calls import StockCall
from parity.rules.operations import runs_in, used_tensors
from parity.source.edits import templates, torch_gaps
from parity.source.edits.proposals import Way, ways_from
from parity.source.edits.text import Patch, Piece
from parity.source.edits.torch_constructors import parent_of
from parity.source.edits.torch_places import Place, Places
from parity.torch_side import signatures

_MOST_GUESSES = 6  # each costs a check


def calls(places: Places, plan: Plan, index: int) -> list[Way]:
    """Each way to call a module with as many weights as the step has, on the value that Keras gives to the step."""
    step, size = plan.steps[index], _size(plan, index)
    return _at_input(
        places, plan, index, lambda place: (f"self.{name}(x)" for name in _idle(places, place, step, size))
    )


def parameters(places: Places, plan: Plan, index: int, symbol: str) -> list[Way]:
    """The same for a parameter that nothing uses, and the operator that the step applies its weight with."""
    used, size = used_tensors(places.graph), _size(plan, index)
    every = places.constructors.modules[""].named_parameters()
    unused = [name.rpartition(".") for name, tensor in every if name not in used and tensor.numel() == size]

    def codes(place: Place) -> list[str]:
        return [f"x {symbol} self.{name}" for owner, _, name in unused if owner == _owner(places, place)]

    return _at_input(places, plan, index, codes)


def _size(plan: Plan, index: int) -> int:
    return sum(math.prod(plan.outline.weights[weight].shape) for weight in plan.steps[index].weights.values())


def _owner(places: Places, place: Place) -> str:
    """The module that is `self` at a place."""
    return places.ops[place.op].calls[place.depth].owner


def _at_input(places: Places, plan: Plan, index: int, codes: Callable[[Place], Iterable[str]]) -> list[Way]:
    """Each way to put code around the value that Keras gives to a step. `codes` has those that fit a place."""
    found = []
    for value in torch_gaps.inputs(places, plan, index):
        taken = list(places.takers(value))
        copies = [replace(place, piece=copy) for place in taken if (copy := torch_gaps.copied(place.piece))]
        for place in (*copies, *places.results(value), *taken):
            found += ways_from(*(partial(_around, places, place, code) for code in codes(place)))
    return list({way.patch: way for way in found}.values())[:_MOST_GUESSES]


def in_placeholder(places: Places, plan: Plan, index: int) -> Iterator[Way]:
    """Build the step's layer in the place of an `nn.Identity`, if one stock module is all that it takes."""
    from parity.translation.suggesting import code_for  # imported late, since a match never needs it

    call, program = next(iter(plan.steps[index].nodes), None), plan.run.program
    code = code_for(call, program, plan.outline.weights) if isinstance(call, StockCall) and program else None
    if code and re.fullmatch(r"nn\.\w+\((?:(?!, then ).)*\)", code):
        placeholders = filter(None, map(places.placeholder, torch_gaps.inputs(places, plan, index)))
        yield from (Way(templates.rewritten(each, code.replace("'", '"')), each) for each in placeholders)


def in_place_of_shared(places: Places, index: int) -> list[Way]:
    """Call an idle module in the place of one that runs twice. Modules tend to run in the order of their building."""
    name, modules = places.ops[index].scope, places.constructors.modules
    runs = ((n, depth) for n, op in enumerate(places.ops) for depth, call in enumerate(op.calls) if call.module == name)
    calls, found = list(dict.fromkeys(filter(None, (places.piece(*run) for run in runs)))), list[Way]()
    for other, module in modules.items():
        if type(module) is type(modules[name]) and parent_of(other) == parent_of(name) and _is_idle(places, other):
            is_earlier = list(modules).index(other) < list(modules).index(name)
            for call in calls if is_earlier else calls[::-1]:
                found += _renamed(call, name.rpartition(".")[2], other.rpartition(".")[2])
    return found[:_MOST_GUESSES]


def _renamed(call: Piece, old: str, new: str) -> Iterator[Way]:
    if call.is_call and ast.unparse(call.node.func) == f"self.{old}":
        yield Way(Patch([call.callee.replaced(f"self.{new}")]), call)


def _is_idle(places: Places, name: str) -> bool:
    return not any(runs_in(op, name) for op in places.ops)


def _idle(places: Places, place: Place, step: Step, size: int) -> Iterator[str]:
    """The attributes of the module at this place that hold a layer of this size which never runs."""
    owner = _owner(places, place)
    for name, module in places.constructors.modules.items():
        attribute, kind = name.rpartition(".")[2], type(module).__name__
        is_layer = (size or signatures.stock_class(module)) and kind != "Identity"
        fits = is_layer and ("Dropout" in kind) == bool(step.drop_rate and not size) and attribute.isidentifier()
        if fits and parent_of(name) == owner and _is_idle(places, name):
            tensors = (tensor for tensor in module.state_dict().values() if tensor.is_floating_point())
            if sum(tensor.numel() for tensor in tensors) == size:
                yield attribute


def _around(places: Places, place: Place, code: str) -> list[Way]:
    return [places.at_place(place, templates.rewritten(place.piece, code, {"x": place.piece}))]
