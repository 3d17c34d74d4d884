"""Add and remove statements, list items and arguments, in the layout that the code around them has."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from parity.source.edits.text import NoEdit, Patch, Piece, Replacement, first_line

_CLOSING = re.compile(r"(\s*\))*")  # the parentheses around an expression are no part of its node
_REST_OF_LINE = re.compile(r"[ \t]*,?[ \t]*(?P<comment>#[^\r\n]*)?(\r\n?|\n|\Z)")


def indentation(piece: Piece) -> str:
    line = piece.source.lines[piece.node.lineno - 1]
    return line[: len(line) - len(line.lstrip())]


def starts_line(piece: Piece) -> bool:
    return piece.start == piece.source.starts[piece.node.lineno - 1] + len(indentation(piece))


def add_statement(beside: Piece, code: str, *, after: bool = False) -> Replacement:
    """New lines before or after a statement."""
    source, node = beside.source, beside.node
    if not starts_line(beside) or beside.text.startswith("elif"):
        raise NoEdit
    lines = "".join((line and indentation(beside) + line) + source.newline for line in code.split("\n"))
    offset = source.starts[node.end_lineno if after else first_line(node) - 1]
    is_unended = after and not source.text[:offset].endswith(("\n", "\r"))
    return Replacement(source, offset, offset, source.newline * is_unended + lines)


def remove_statement(statement: Piece) -> Replacement:
    blocks = (block for _, block in ast.iter_fields(statement.parent) if isinstance(block, list))
    is_alone = [statement.node] in blocks
    return (not is_alone and _without_line(statement)) or statement.replaced("pass")


def _without_line(piece: Piece) -> Replacement | None:
    """Remove something that has its lines to itself. A comment there stays."""
    source = piece.source
    rest = _REST_OF_LINE.match(source.text, piece.end)
    if not (rest and starts_line(piece)):
        return None
    if rest["comment"]:
        return Replacement(source, piece.start, rest.start("comment"), "")
    return Replacement(source, source.starts[piece.node.lineno - 1], rest.end(), "")


def rename_attribute(dotted: Piece, name: str) -> Replacement:
    """Change only the last name of `a.b.c`, so that another edit can change what comes before it."""
    return Replacement(dotted.source, dotted.end - len(dotted.node.attr), dotted.end, name)


def items(node: Any) -> list[Any]:
    """The arguments of a call or the items of a list, in the order of the text."""
    found = [*node.args, *node.keywords] if isinstance(node, ast.Call) else node.elts
    return sorted(found, key=lambda item: (item.lineno, item.col_offset))


def add_item(beside: Piece, text: str, *, after: bool) -> Replacement:
    """Another argument or list item. It gets a line of its own if its neighbour has one."""
    source, rest = beside.source, _REST_OF_LINE.match(beside.source.text, beside.end)
    if rest and starts_line(beside) and (not after or rest[0].lstrip().startswith(",")):
        offset = rest.end() if after else source.starts[beside.node.lineno - 1]
        return Replacement(source, offset, offset, f"{indentation(beside)}{text},{source.newline}")
    if not after:
        return Replacement(source, beside.start, beside.start, f"{text}, ")
    closing = _CLOSING.match(source.text, beside.end, beside.at(beside.parent).end - 1)
    offset = closing.end() if closing else beside.end
    return Replacement(source, offset, offset, f", {text}")


def remove_item(item: Piece) -> Replacement:
    if whole_line := _without_line(item):
        return whole_line
    source, siblings = item.source, [item.at(node) for node in items(item.parent)]
    if len(siblings) < 3 and isinstance(item.parent, ast.Tuple):  # what is left would be no tuple
        raise NoEdit
    if following := re.compile(r"[ \t]*,[ \t]*(?=[^\s#])").match(source.text, item.end):
        return Replacement(source, item.start, following.end(), "")
    before = re.compile(r",[ \t]*\Z").search(source.text, source.starts[item.node.lineno - 1], item.start)
    return Replacement(source, before.start() if before else item.start, item.end, "")


def argument(call: Piece, name: str, parameters: Sequence[str]) -> Piece | None:
    """What a call passes for a parameter, by keyword or by position. None if it leaves that to the default."""
    for keyword in call.node.keywords:
        if keyword.arg == name:
            return call.at(keyword.value)
    return positional(call, parameters.index(name)) if name in parameters else None


def positional(call: Piece, position: int) -> Piece | None:
    given = call.node.args[: position + 1]
    if any(isinstance(each, ast.Starred) for each in given):
        raise NoEdit
    return call.at(given[position]) if position < len(given) else None


def add_keyword(call: Piece, name: str, text: str) -> Replacement:
    if given := items(call.node):
        return add_item(call.at(given[-1]), f"{name}={text}", after=True)
    return Replacement(call.source, call.end - 1, call.end - 1, f"{name}={text}")


def remove_keyword(call: Piece, name: str) -> Patch:
    return Patch(remove_item(call.at(keyword)) for keyword in call.node.keywords if keyword.arg == name)
