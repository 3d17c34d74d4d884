"""Give an argument another value: where its literal is written, or else in the call itself."""

import ast
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from parity.source.edits import flow, layout, names, templates
from parity.source.edits.proposals import Way, ways_from
from parity.source.edits.text import NoEdit, Patch, Piece

UNKNOWN = object()  # in place of an argument's present value
_ARITHMETIC = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.USub, ast.Add, ast.Sub, ast.Mult, ast.Div)  # as in 1 / 255
_PER_AXIS = ("stride", "strides", "kernel_size", "padding", "dilation", "dilation_rate", "pool_size")


@dataclass(frozen=True)
class Setting:
    name: str
    new: Any
    old: Any = UNKNOWN


class Readers:
    """For each piece of code, the layers and operations whose arguments take their values from it."""

    def __init__(self, arguments: Callable[[], Iterable[tuple[Hashable, Piece]]]) -> None:
        self._arguments = arguments

    @cached_property
    def _by_piece(self) -> dict[Piece, set[Hashable]]:
        found = defaultdict(set)
        for reader, argument in self._arguments():
            for node in ast.walk(argument.node):
                for piece in flow.trail(argument.at(node)):
                    found[piece].add(reader)
        return found

    def of(self, trail: Sequence[Piece]) -> frozenset[Hashable]:
        """The readers of the trail's last piece. A global that other code reads too must not be changed."""
        for piece in trail[:-1]:
            variables = names.bindings(piece, piece.node.id) if isinstance(piece.node, ast.Name) else []
            is_global = variables and isinstance(variables[0].scope, ast.Module)
            if is_global and not all(use in self._by_piece for use in flow.uses(variables[0])):
                raise NoEdit
        return frozenset(self._by_piece.get(trail[-1], ()))


def in_call(call: Piece, parameters: Sequence[str], setting: Setting, readers: Readers, base: Way) -> Iterator[Way]:
    """The ways to set one argument. `base` says who asks for that, and whom a change to the call itself reaches."""
    if given := layout.argument(call, setting.name, parameters):
        yield from at_argument(given, setting, readers, base)
    else:
        # A parameter of the function around the call may hold the value, and only not be handed on.
        for name in _parameters_holding(call, setting):
            yield replace(base, patch=Patch([layout.add_keyword(call, setting.name, name)]))
        text, imports = templates.filled(call, templates.literal(_shortest(setting, None)))
        yield replace(base, patch=imports | {layout.add_keyword(call, setting.name, text)})


def _parameters_holding(call: Piece, setting: Setting) -> Iterator[str]:
    nodes = names.own_nodes(call.scope)
    read = {node.id for node in nodes if isinstance(node, ast.Name)}
    for node in (node for node in nodes if isinstance(node, ast.arg) and len(names.bindings(call, node.arg)) == 1):
        given = flow.passed(call.at(node)) if node.arg == setting.name or node.arg not in read else None
        if given and holds(given, setting.new):
            yield node.arg


def holds(given: Piece, value: Any) -> bool:
    """Whether an expression is known to have this value."""
    return _is_literal(flow.origin(given).node, value)


def at_argument(given: Piece, setting: Setting, readers: Readers, base: Way) -> Iterator[Way]:
    """The ways to change an argument that is given: where its literal is written, and then in its own place."""
    if setting.old == setting.new:
        yield base
        return
    yield from ways_from(lambda: _at_literal(given, setting, readers, base))
    yield replace(base, patch=assigned(given, setting), cited=given)


def _at_literal(given: Piece, setting: Setting, readers: Readers, base: Way) -> Iterator[Way]:
    if len(differing := _differing(given, setting)) == 1:
        given, setting = differing[0]
    trail = flow.trail(given)
    is_shared = any(piece.source.file in piece.source.files.shared for piece in trail)
    if len(trail) > 1 and not is_shared and _is_literal(trail[-1].node, setting.old):
        yield Way(assigned(trail[-1], setting), trail[-1], base.wanted_by, readers.of(trail))


def assigned(given: Piece, setting: Setting) -> Patch:
    """Write the new value in the place of an expression, but keep those of its items that stay the same."""
    if differing := _differing(given, setting):
        return Patch(each for item, part in differing for each in assigned(item, part))
    if isinstance(setting.new, slice):
        return Patch([given.replaced(templates.literal(setting.new))])
    return templates.rewritten(given, templates.literal(_shortest(setting, given.node)))


def _differing(given: Piece, setting: Setting) -> list[tuple[Piece, Setting]]:
    """The items of a tuple, a list or a slice that change, if it is written out and keeps its length."""
    node, old, new = given.node, setting.old, setting.new
    if isinstance(node, ast.Slice) and isinstance(old, slice) and isinstance(new, slice):
        nodes, old, new = [node.lower, node.upper, node.step], *([s.start, s.stop, s.step] for s in (old, new))
    else:
        nodes = getattr(node, "elts", [])
    if not (isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(nodes) == len(old) == len(new)):
        return []
    changed = [(item, Setting("", b, a)) for item, a, b in zip(nodes, old, new, strict=True) if a != b]
    return [(given.at(item), part) for item, part in changed] if all(item for item, _ in changed) else []


def _shortest(setting: Setting, node: Any) -> Any:
    """`stride=2` for (2, 2), unless the user has written a tuple there."""
    new = setting.new
    is_uniform = setting.name in _PER_AXIS and isinstance(new, tuple) and len(set(new)) == 1
    return new[0] if is_uniform and not isinstance(node, ast.Tuple | ast.List) else new


def _is_literal(node: Any, old: Any) -> bool:
    """Whether this is a constant, and the one that the argument really had."""
    is_arithmetic = isinstance(node, ast.BinOp) and all(isinstance(each, _ARITHMETIC) for each in ast.walk(node))
    try:
        value = eval(ast.unparse(node), {}) if is_arithmetic else ast.literal_eval(node)
    except (ValueError, TypeError, ArithmeticError):
        return False
    if isinstance(old, tuple):  # one number may stand for every axis
        return old == (tuple(value) if isinstance(value, tuple | list) else (value,) * len(old))
    return old is UNKNOWN or old == value
