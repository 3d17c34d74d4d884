"""Follow a value back to where it is written: through variables, parameters, attributes, and loops over lists."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from parity.program.nodes import Span
from parity.source.edits import layout, names
from parity.source.edits.text import FUNCTIONS, NoEdit, Piece

_MOST_STEPS = 16  # no person hands a setting on more often


def trail(piece: Piece) -> list[Piece]:
    """The piece, and then each expression that the one before takes its value from, as far as that is certain."""
    found = [piece]
    while len(found) < _MOST_STEPS and (before := step_back(found[-1])) and before not in found:
        found.append(before)
    return found


def origin(piece: Piece) -> Piece:
    """The furthest expression that a piece is known to take its value from, which may be the piece itself."""
    return trail(piece)[-1]


def step_back(piece: Piece) -> Piece | None:
    """The one expression that a variable, an attribute or an item takes its value from."""
    match piece.node:
        case ast.Name(name):
            found = names.bindings(piece, name)
            return _bound(found[0]) if len(found) == 1 else None
        case ast.Attribute(ast.Name("self"), name):
            found = attribute_targets(piece, piece.inside(ast.ClassDef), name)
            return _bound(found[0]) if len(found) == 1 else None
        case ast.Attribute(owner, name) if not names.qualified(piece):
            return _field(origin(piece.at(owner)), name)
        case ast.Subscript(container, index):
            return _item(origin(piece.at(container)), piece.at(index))
    return None


def attribute_targets(piece: Piece, cls: Any, name: str) -> list[Piece]:
    """Where a class assigns `self.name`, or else that name in its own body."""
    if cls is None:
        return []
    stored = [node for node in ast.walk(cls) if isinstance(getattr(node, "ctx", None), ast.Store)]
    found = [node for node in stored if isinstance(node, ast.Attribute) and ast.unparse(node) == f"self.{name}"]
    found = found or [node for node in names.own_nodes(cls) if node in stored and names.last_name(node) == name]
    return [piece.at(node) for node in found]


def _bound(target: Piece) -> Piece | None:
    """The value that a target or a parameter gets."""
    parent = target.parent
    if isinstance(target.node, ast.arg):
        return passed(target)
    if isinstance(parent, ast.Tuple | ast.List):
        return _unpacked(target.at(parent), parent.elts.index(target.node))
    if isinstance(parent, ast.For | ast.comprehension):
        return _current(target.at(parent.iter))
    is_assigned = isinstance(parent, ast.Assign | ast.AnnAssign) and parent.value
    return target.at(parent.value) if is_assigned else None


def _unpacked(targets: Piece, position: int) -> Piece | None:
    match getattr(targets.parent, "iter", None):
        case ast.Call(ast.Name("zip"), lists) if position < len(lists):
            return _current(targets.at(lists[position]))
        case ast.Call(ast.Name("enumerate"), [listed, *_]):
            return _current(targets.at(listed)) if position else None
    whole = _bound(targets)
    elements = _elements(whole) if whole else []
    return elements[position] if len(elements) == len(targets.node.elts) else None


def _elements(piece: Piece) -> list[Piece]:
    listed = origin(piece)
    elements = listed.node.elts if isinstance(listed.node, ast.Tuple | ast.List) else []
    return [] if any(isinstance(each, ast.Starred) for each in elements) else [listed.at(each) for each in elements]


def _current(listed: Piece) -> Piece | None:
    """The element of a list that a loop had reached."""
    elements, (turn, turns) = _elements(listed), listed.turn
    return elements[turn * len(elements) // turns] if elements and turns % len(elements) == 0 else None


def _item(container: Piece, index: Piece) -> Piece | None:
    try:
        key = ast.literal_eval(index.node)
    except ValueError:
        return _current(container) if isinstance(index.node, ast.Name) else None
    if isinstance(container.node, ast.Dict):
        pairs = zip(container.node.keys, container.node.values, strict=True)
        return next((container.at(v) for k, v in pairs if isinstance(k, ast.Constant) and k.value == key), None)
    elements = _elements(container)
    return elements[key] if isinstance(key, int) and -len(elements) <= key < len(elements) else None


def _field(made: Piece, name: str) -> Piece | None:
    """A setting of an object that holds nothing else, as `Config(eps=1e-3)` does."""
    if not made.is_call:
        return None
    cls = next(iter(names.bindings(made, names.last_name(made.node.func))), None)
    targets = attribute_targets(made, cls.node, name) if cls and isinstance(cls.node, ast.ClassDef) else []
    default = _bound(targets[0]) if len(targets) == 1 and not made.node.args else None
    return layout.argument(made, name, ()) or default


def passed(parameter: Piece) -> Piece | None:
    """The argument that a parameter got, or its default."""
    function = parameter.at(parameter.inside(*FUNCTIONS))
    signature, call = function.node.args, _caller(function)
    ordered = [*signature.posonlyargs, *signature.args]
    defaults = dict(zip(reversed(ordered), reversed(signature.defaults), strict=False))
    defaults |= dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))
    default = function.at(node) if (node := defaults.get(parameter.node)) else None
    if call is None:  # the function that a SPEC names is the outermost, and gets no arguments
        return default if function.calls and _runs_in(function.calls[-1], function) else None
    decorators = map(names.last_name, getattr(function.node, "decorator_list", ()))
    is_method = isinstance(function.parent, ast.ClassDef) and "staticmethod" not in decorators
    try:
        given = layout.argument(call, parameter.node.arg, [each.arg for each in ordered[is_method:]])
    except NoEdit:
        return None
    return given or (None if any(keyword.arg is None for keyword in call.node.keywords) else default)


def _caller(function: Piece) -> Piece | None:
    """The call that was running a function. If nobody saw that, it is the only call in the file, if there is one."""
    source, name = function.source, getattr(function.node, "name", "")
    name = getattr(function.parent, "name", name) if name == "__init__" else name
    if seen := tuple(dropwhile(lambda span: not _runs_in(span, function), function.calls)):
        call = source.files.find(tuple(dropwhile(lambda span: _runs_in(span, function), seen)), name)
        return replace(call, turn=function.turn) if call and call.is_call else None
    calls = [each for each in source.parents if isinstance(each, ast.Call) and names.last_name(each.func) == name]
    return replace(function, node=calls[0], calls=()) if name and len(calls) == 1 else None


def _runs_in(span: Span, function: Piece) -> bool:
    source, node = function.source, function.node
    return source.files.get(span.file) is source and node.lineno <= span.line <= node.end_lineno


def uses(variable: Piece) -> Iterator[Piece]:
    """Every place in the file that reads the variable which this target binds."""
    for node in variable.source.parents:
        is_read = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id == variable.node.id
        if is_read and variable in names.bindings(variable.at(node), node.id):
            yield variable.at(node)


def target_of(piece: Piece) -> Piece | None:
    """The variable that an expression's value is given to."""
    if isinstance(piece.node, ast.AugAssign):
        return piece.at(piece.node.target)
    is_assigned = isinstance(piece.parent, ast.Assign) and piece.parent.value is piece.node
    return piece.at(piece.parent.targets[0]) if is_assigned else None


def is_returned(piece: Piece) -> bool:
    """Whether its function returns this expression, at once or through a variable."""
    if isinstance(piece.parent, ast.Return | ast.Lambda):
        return True
    target, body = target_of(piece), piece.scope.body
    last = body[-1] if isinstance(body, list) else None
    if not (target and isinstance(last, ast.Return) and last.value and ast.unparse(last.value) == target.text):
        return False
    return not is_rebound(target, target.statement.end, piece.at(last).start)


def is_rebound(variable: Piece, start: int, end: int) -> bool:
    """Whether a variable gets another value between two positions. An assignment acts where its statement ends."""
    bound = names.bindings(variable, variable.text)
    return any(start < each.statement.end <= end for each in bound if isinstance(each.node, ast.Name))
