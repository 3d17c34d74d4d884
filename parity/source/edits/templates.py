"""Put the code of a fix in the place of an expression, with the user's own text for its operands.

>>> from parity.source.edits.text import Source, edited
>>> source = Source("port.py", b"from torch import nn\\ny = a + b")
>>> total = source.piece(source.tree.body[1].value)
>>> print(edited(rewritten(total, "F.relu(x * 2)", {"x": total}))["port.py"].decode())
from torch import nn
y = nn.functional.relu((a + b) * 2)
"""

import ast
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.source.edits import layout, names
from parity.source.edits.text import COMPREHENSIONS, NoEdit, Patch, Piece, Replacement

Operands = Mapping[str, Piece | str]  # a piece of the user's code, or the name of a variable

# A dotted name that is neither inside a string nor the keyword of an argument.
_NAME = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![\w.])(?P<name>(?P<first>[A-Za-z_]\w*)(?:\.\w+)*)(?![\w.]|=(?!=))')
_HOLE = "\0"  # marks where the user's own text stays; no source file has this character
_ENCLOSING = (ast.Call, ast.keyword, ast.List, ast.Tuple, ast.NamedExpr, ast.stmt, ast.Expression)


@dataclass(frozen=True)
class Verbatim:
    """Code that is written as it is where a constant would go, such as `self.training`."""

    code: str


def literal(value: Any) -> str:
    """A constant as source code.

    >>> literal((np.int64(2), "same", -math.inf))
    '(2, "same", -float("inf"))'
    """
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Verbatim):
        return value.code
    if isinstance(value, tuple | list):
        inner = ", ".join(map(literal, value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'{"-" * (value < 0)}float("{abs(value)}")'
    if value is None or isinstance(value, bool | int | float) or type(value).__module__ == "torch":
        return repr(value)
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, slice):
        ends = ("" if end is None else literal(end) for end in (value.start, value.stop, value.step))
        return ":".join(ends).removesuffix(":")
    if value is Ellipsis:
        return "..."
    raise NoEdit


def parsed(code: str) -> Any:
    try:
        return ast.parse(code, mode="eval").body
    except SyntaxError as error:
        raise NoEdit from error


def filled(place: Piece, code: str, operands: Operands | None = None, kept: Piece | None = None) -> tuple[str, Patch]:
    """The code as it has to be written at this place, and the imports that it needs. A hole stands for `kept`."""
    imports: set[Replacement] = set()

    def fill(match: re.Match[str]) -> str:
        first, name = match["first"], match["name"]
        if operands and first in operands:
            text = operand = operands[first]
            if isinstance(operand, Piece):
                text = _HOLE if operand == kept else operand.text
                text = f"({text})" if _is_loose(operand, code, match.start()) else text
            return f"{text}{name.removeprefix(first)}"
        if first not in names.MODULES:
            return match[0]
        text, needed = names.spelled(place, name)
        imports.update(needed)
        return text

    return _NAME.sub(fill, code), Patch(imports)


def rewritten(piece: Piece, code: str, operands: Operands | None = None) -> Patch:
    """Replace an expression. An operand inside it is left untouched, so that another edit can change that."""
    uses = [match["first"] for match in _NAME.finditer(code)]
    operands, before = {name: operand for name, operand in (operands or {}).items() if name in uses}, set()
    if isinstance(piece.node, ast.AugAssign) or isinstance(piece.parent, ast.Expr) or is_target(piece):
        return _as_assignment(piece, code, operands)
    for name, operand in operands.items():
        if isinstance(operand, Piece) and uses.count(name) > 1 and not is_name(operand.node):
            operands[name], assignment = hoisted(operand, "y")  # or else it would be computed twice
            before.add(assignment)
    inside = (operand for operand in operands.values() if isinstance(operand, Piece) and piece.contains(operand))
    kept = max(inside, key=lambda operand: len(operand.text), default=None)
    text, imports = filled(piece, code, operands, kept)
    if needs_parentheses(piece, kept.node if kept and text == _HOLE else parsed(code)):
        text = f"({text})"
    if kept is None:
        return Patch([piece.replaced(text), *imports, *before])
    if text == _HOLE and isinstance(piece.parent, ast.Assign) and ast.unparse(piece.parent.targets[0]) == kept.text:
        return Patch([layout.remove_statement(piece.statement)])  # it would be `x = x`
    opening, _, closing = text.partition(_HOLE)
    ends = [(piece.start, kept.start, opening), (kept.end, piece.end, closing.replace(_HOLE, kept.text))]
    changed = (Replacement(piece.source, *end) for end in ends if piece.source.text[end[0] : end[1]] != end[2])
    return Patch([*changed, *imports, *before])


def hoisted(piece: Piece, name: str) -> tuple[str, Replacement]:
    """A new variable that gets this expression's value, just before its statement."""
    if not isinstance(piece.inside(ast.stmt, ast.Lambda, ast.IfExp, *COMPREHENSIONS), ast.stmt):
        raise NoEdit
    name, text = names.unused(piece, name), " ".join(line.strip() for line in piece.text.splitlines())
    return name, layout.add_statement(piece.statement, f"{name} = {ast.unparse(piece.node) if '#' in text else text}")


def needs_parentheses(piece: Piece, node: Any) -> bool:
    """Whether another expression would bind differently in the place of this one."""
    text = piece.source.text
    is_enclosed = text[piece.start - 1 : piece.start] == "(" and text[piece.end : piece.end + 1] == ")"
    return not is_enclosed and _binds_looser(node, piece.parent, piece.node)


def _binds_looser(node: Any, parent: Any, old: Any) -> bool:
    if isinstance(parent, _ENCLOSING) and getattr(parent, "func", None) is not old:
        return False
    if not isinstance(parent, ast.expr) or isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
        return False
    # Python's own printer knows the precedences.
    changed = {name: _exchanged(value, old, node) for name, value in ast.iter_fields(parent)}
    return f"({ast.unparse(node)})" in ast.unparse(type(parent)(**changed))


def _exchanged(field: Any, old: Any, new: Any) -> Any:
    """A field of a syntax tree's node, which is one node or a list of them, with one node in the place of another."""
    if isinstance(field, list):
        return [new if item is old else item for item in field]
    return new if field is old else field


def _is_loose(operand: Piece, code: str, column: int) -> bool:
    """Whether an operand needs parentheses at this place in the code."""
    tree = ast.Expression(parsed(code))
    uses = ((parent, node) for parent in ast.walk(tree) for node in ast.iter_child_nodes(parent))
    parent, use = next((p, node) for p, node in uses if isinstance(node, ast.Name) and node.col_offset == column)
    if not isinstance(parent, ast.Call | ast.List):
        try:
            parsed(operand.text)
        except NoEdit:  # it runs over several lines, inside brackets that are not its own
            return True
    return _binds_looser(operand.node, parent, use)


def is_name(node: Any) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and is_name(node.value))


def is_target(piece: Piece) -> bool:
    return isinstance(getattr(piece.node, "ctx", None), ast.Store)


def _as_assignment(piece: Piece, code: str, operands: Operands) -> Patch:
    """`x += y`, `x.relu_()` and the x of `x, y = ...` change a variable, so the new code has to assign it."""
    match piece.node:
        case ast.AugAssign(ast.Name() as target) | (ast.Name() as target):
            pass
        case ast.Call(ast.Attribute(ast.Name() as target)) if not names.qualified(piece.at(target)):
            pass
        case _:
            raise NoEdit
    if piece in operands.values():  # the statement stays, and its result is changed after it
        text, imports = filled(piece, code, {k: target.id if v == piece else v for k, v in operands.items()})
        return imports | {layout.add_statement(piece.statement, f"{target.id} = {text}", after=True)}
    if is_target(piece):
        raise NoEdit
    text, imports = filled(piece, code, operands)
    if text == target.id:
        return Patch([layout.remove_statement(piece.statement)])
    return imports | {piece.replaced(f"{target.id} = {text}")}
