"""The ways to write one change to a graph into a PyTorch port's source, the most natural first."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from parity.program.edits import Expression
from parity.program.nodes import Ref
from parity.source.edits import flow, layout, names, settings, templates, torch_modules
from parity.source.edits.changes import ABSENT, OPERATORS, Argument, Change, Function, NewWeight, Result, bypass
from parity.source.edits.proposals import Way, ways_from
from parity.source.edits.settings import UNKNOWN, Setting
from parity.source.edits.text import NoEdit, Patch
from parity.source.edits.torch_places import Place, Places
from parity.torch_side import signatures

_GLOBAL_POOLS = {"mean": "AdaptiveAvgPool", "amax": "AdaptiveMaxPool"}


def ways_to_make(places: Places, change: Change) -> list[Way]:
    if isinstance(change, Function):
        return ways_from(partial(_other_function, places, change)) + ways_to_make(places, change.whole)
    if isinstance(change, Result):
        is_wrapped = change.value in change.expression.operands.values()
        return (_wrapped if is_wrapped else _replaced)(places, change.value, change.expression)
    if isinstance(change.new, Expression) and isinstance(change.old, Ref):
        value = places.wiring.plain(change.old.value)
        if change.new.code.startswith("torch.full_like(") and (tensor := places.graph.values[value].tensor):
            return _without_effect(places, change, tensor)
        return _operand(places, change, value, change.new)
    return ways_from(lambda: (torch_modules.set_argument if places.in_module(change.op) else _argument)(places, change))


def _without_effect(places: Places, change: Argument, tensor: str) -> list[Way]:
    """Leave out a bias or a scale. Where a module cannot be built without it, it stays at its first value."""
    op = places.ops[change.op]
    if change.path == ("bias",):
        found = ways_to_make(places, replace(change, new=None))
    else:
        is_applied = op.kind in ("add", "mul") and len(data := places.wiring.data(op)) == 1
        found = ways_to_make(places, bypass(op.outputs[0], data[0])) if is_applied else []
    is_norm = places.in_module(change.op) and "norm" in op.kind
    return found + ways_from(lambda: torch_modules.freeze(places, tensor) if is_norm else ())


def _argument(places: Places, change: Argument) -> Iterator[Way]:
    """Set a constant in raw code."""
    piece, key, new = places.piece(change.op), change.path[0], change.new
    if piece is None or isinstance(new, NewWeight):
        raise NoEdit
    base, given = places.at_place(Place(piece, change.op), Patch()), places.argument(change.op, change.path)
    if isinstance(new, Expression):
        yield from [_rewritten(places, Place(given, change.op), new)] if given else []
    elif new is ABSENT:
        yield replace(base, patch=layout.remove_keyword(piece, key))
    elif given:
        old = UNKNOWN if change.old is ABSENT else change.old
        yield from settings.at_argument(given, Setting(str(key), new, old), places.readers, base)
    elif piece.is_call and isinstance(key, str):
        yield from settings.in_call(piece, (), Setting(key, new), places.readers, base)


def _operand(places: Places, change: Argument, value: int, expression: Expression) -> list[Way]:
    """Give one operation an expression in the place of an operand."""
    index, is_wrapped = change.op, value in expression.operands.values()
    is_only_user = len(places.wiring.users(value)) == 1
    in_code = [partial(_rewriting, places, place, expression) for place in places.operands(index, change.path)]
    if not is_wrapped:  # a parameter that nothing else reads was given the wrong value by its caller
        in_code.reverse()
    here = ways_from(
        *in_code[:1], lambda: torch_modules.add_beside(places, index, value, expression, after=False), *in_code[1:]
    )
    # Where the value is made, the change reaches all that take it.
    takers = frozenset((value, user) for user in places.wiring.users(value))
    at_source = [
        replace(way, wanted_by=way.wanted_by | {(value, index)}, reaches=way.reaches | takers)
        for way in (_around_result(places, value, expression) if is_wrapped else [])
    ]
    # Padding belongs to the layer that takes it, and an activation or a factor to the one that it follows.
    return here + at_source if expression.code.startswith("F.pad") or not is_only_user else at_source + here


def _wrapped(places: Places, value: int, expression: Expression) -> list[Way]:
    """Put code around a value. The fix was tried on one step, so it may also be right for one user alone."""
    at_users = (partial(_rewriting, places, place, expression) for place in places.takers(value))
    return _around_result(places, value, expression) + ways_from(*at_users)


def _around_result(places: Places, value: int, expression: Expression) -> list[Way]:
    if (index := places.graph.values[value].op) is None:
        return []
    in_code = [partial(_rewriting, places, place, expression, value) for place in places.results(value)]
    in_placeholder = partial(torch_modules.fill_placeholder, places, value, expression)
    beside = partial(torch_modules.add_beside, places, index, value, expression, after=True)
    return ways_from(in_placeholder, *in_code[:1], beside, *in_code[1:])


def _replaced(places: Places, value: int, expression: Expression) -> list[Way]:
    """Compute a value by other code. An operation that only needs another argument or name keeps the rest."""
    index = places.graph.values[value].op
    assert index is not None
    op, name, constants = places.ops[index], *_plain_call(places, index, expression)
    small = [lambda: _same_function(places, index, constants)] if name == op.kind and constants else []
    if op.kind.startswith("adaptive_") and name in _GLOBAL_POOLS and places.in_module(index):
        other = _GLOBAL_POOLS[name] + re.findall(r"\dd", op.kind)[0]
        small.append(lambda: torch_modules.use_class(places, index, other))
    elif name in ("relu", "gelu") and not constants and places.in_module(index):  # as in a Transformer layer
        small.append(lambda: torch_modules.set_argument(places, Argument(index, ("activation",), UNKNOWN, name)))
    elif name and name != op.kind and not constants and not places.in_module(index):
        small.append(lambda: _other_alias(places, index, expression.code.partition("(")[0]))

    def in_code() -> Iterator[Way]:
        piece = places.piece(index)
        if piece and len(op.outputs) == 1 and (not places.in_module(index) or op.calls[0].module in (op.scope, None)):
            yield _rewritten(places, Place(piece, index), expression)

    def by_module() -> Iterator[Way]:
        return torch_modules.use_instead(places, index, expression)

    is_removal = expression.code in expression.operands
    return ways_from(*small, *([in_code, by_module] if is_removal else [by_module, in_code]))


def _plain_call(places: Places, index: int, expression: Expression) -> tuple[str, dict[str, Any]]:
    """The name and the other arguments, if the expression is one function of the operation's own data."""
    if list(expression.operands.values()) != places.wiring.data(places.ops[index])[:1]:
        return "", {}
    match templates.parsed(expression.code):
        case ast.Call(ast.Attribute(ast.Name("F" | "torch"), name), [ast.Name(), *rest], keywords):
            pass
        case ast.Call(ast.Attribute(ast.Name(first), name), rest, keywords) if first in expression.operands:
            pass
        case _:
            return "", {}
    parameters = signatures.parameters(signatures.function(name) or places.ops[index].call)[1:]
    if len(rest) > len(parameters):
        return "", {}
    given = {**dict(zip(parameters, rest, strict=False)), **{str(each.arg): each.value for each in keywords}}
    try:
        return name, {key: ast.literal_eval(node) for key, node in given.items()}
    except ValueError:
        return "", {}


def _same_function(places: Places, index: int, constants: dict[str, Any]) -> Iterator[Way]:
    op = places.ops[index]
    present = dict(zip(places.parameters(index), op.args, strict=False)) | op.kwargs
    differing = [(key, new) for key, new in constants.items() if present.get(key, ABSENT) != new]
    if len(differing) == 1:
        key, new = differing[0]
        yield from ways_to_make(places, Argument(index, (key,), present.get(key, ABSENT), new))


def _other_function(places: Places, change: Function) -> Iterator[Way]:
    """Change only the name or the operator, and keep the arguments as they are written."""
    index, piece = change.op, places.piece(change.op)
    if places.in_module(index):
        if "pool" in change.name and (cls := signatures.module_for(change.name)):
            yield from torch_modules.use_class(places, index, cls.__name__, change.added)
        return
    if piece is None:
        return
    if piece.is_call:
        function = piece.callee
        if places.is_method(piece) and signatures.is_method(change.name):
            patch = Patch([layout.rename_attribute(function, change.name)])
        elif not places.is_method(piece) and (prefix := signatures.prefix(change.call) or signatures.home(change.name)):
            patch = templates.rewritten(function, f"{prefix}.{change.name}")
        else:
            return
        patch |= {layout.add_keyword(piece, key, templates.literal(new)) for key, new in change.added.items()}
    elif change.name in OPERATORS and not change.added:
        given = {name: places.argument(index, (n,)) for n, name in enumerate("ab"[: len(places.ops[index].args)])}
        if OPERATORS[change.name].count("{") != len(given):
            return
        operands = {name: operand for name, operand in given.items() if operand}
        patch = templates.rewritten(piece, OPERATORS[change.name].format(*given), operands)
    else:
        return
    yield places.at_place(Place(piece, index), patch)


def _other_alias(places: Places, index: int, name: str) -> Iterator[Way]:
    """Change the function that a variable holds, as in `self.activation = F.relu`."""
    piece = places.piece(index)
    if piece and piece.is_call and name.startswith(("F.", "torch.")):
        trail = flow.trail(piece.callee)
        if len(trail) > 1 and names.qualified(trail[-1]) and len(layout.items(piece.node)) == 1:
            yield Way(templates.rewritten(trail[-1], name), piece, frozenset([index]), places.readers.of(trail))


def _rewriting(places: Places, place: Place, expression: Expression, own: int | None = None) -> list[Way]:
    """`_rewritten` in the form that `ways_from` takes."""
    return [_rewritten(places, place, expression, own)]


def _rewritten(places: Places, place: Place, expression: Expression, own: int | None = None) -> Way:
    """Write an expression at a place. `own` is the value that the code at that place has now."""
    piece, operands, naming = place.piece, {}, Patch()
    whole = piece if own is not None else places.piece(place.op, place.depth) or piece
    for name, value in expression.operands.items():
        operands[name], patch = (piece, Patch()) if value == own else places.written(value, piece, whole)
        naming |= patch
    return places.at_place(place, templates.rewritten(piece, expression.code, operands) | naming)
