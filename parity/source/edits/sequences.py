"""Add a layer to a sequence of layers, or take one out. Both frameworks write sequences in the same ways."""

import ast
from collections.abc import Container

from parity.source.edits import layout, names, templates
from parity.source.edits.text import Patch, Piece


def put_beside(layer: Piece, code: str, *, after: bool, builders: Container[str] = ()) -> Patch | None:
    """None if the layer is in no sequence. `builders` are the functions that take layers as their arguments."""
    text, imports = templates.filled(layer, code)
    if _is_item(layer, builders):
        return imports | {layout.add_item(layer, text, after=after)}
    if _is_appended(layer):
        statement = f"{ast.unparse(layer.parent.func)}({text})"
        return imports | {layout.add_statement(layer.statement, statement, after=after)}
    return None


def taken_out(layer: Piece, builders: Container[str] = ()) -> Patch | None:
    """None if the layer is in no sequence."""
    if _is_item(layer, builders):
        return Patch([layout.remove_item(layer)])
    return Patch([layout.remove_statement(layer.statement)]) if _is_appended(layer) else None


def in_new_sequence(layer: Piece, code: str, sequence: str, *, after: bool) -> Patch:
    """Put both layers between the braces of `sequence`, for a layer that is in none yet."""
    both = f"layer, {code}" if after else f"{code}, layer"
    return templates.rewritten(layer, sequence.format(both), {"layer": layer})


def _is_item(layer: Piece, builders: Container[str]) -> bool:
    outer = layer.parent
    return isinstance(outer, ast.List) or (isinstance(outer, ast.Call) and names.last_name(outer.func) in builders)


def _is_appended(layer: Piece) -> bool:
    """Whether it is the argument of a statement such as `layers.append(...)` or `model.add(...)`."""
    match layer.statement.node:
        case ast.Expr(ast.Call(ast.Attribute(_, "append" | "add"), [only])):
            return only is layer.node
    return False
