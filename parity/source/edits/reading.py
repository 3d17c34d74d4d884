"""Find the calls that built an object by reading the source, where nobody watched it being built."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from parity.program.nodes import Span
from parity.program.origins import Made
from parity.source.edits import flow, layout, names
from parity.source.edits.text import Files, NoEdit, Piece

_DEEPEST = 12  # calls within calls that are followed, which also ends a recursion


def given_as(files: Files, calls: tuple[Span, ...], parameter: str) -> Piece | None:
    """The expression that the user's call of `parity.check` has for a parameter."""
    call = files.find(calls)
    if call is None or not call.is_call:
        return None
    try:
        return layout.argument(replace(call, calls=()), parameter, ("keras_model", "torch_model"))
    except NoEdit:
        return None


def constructors(roots: Sequence[Piece], kind: str, *, into_classes: bool = False) -> list[Piece]:
    """The calls of one class that these expressions are made from, in the order in which they are put together."""
    seen: set[object] = set()
    calls = (call for root in roots for call in _calls(root, seen, into_classes))
    return [call for call in calls if names.last_name(call.node.func) == kind or _alias_of(call) == kind]


def paired(calls: Sequence[Piece], count: int) -> Sequence[Piece]:
    """The call that built each of so many objects, or nothing if that cannot be told."""
    return calls if len(calls) == count else list(calls) * count if len(calls) == 1 else ()


def _alias_of(call: Piece) -> str:
    return (names.qualified(call.callee) or "").rpartition(".")[2]


def _calls(piece: Piece, seen: set[object], into_classes: bool) -> Iterator[Piece]:
    if (piece, piece.calls) in seen or len(piece.calls) > _DEEPEST:
        return
    seen.add((piece, piece.calls))
    node = piece.node
    parts = [piece.at(child) for child in ast.iter_child_nodes(node)]
    if isinstance(node, ast.Name):
        parts = list(_values(piece)) if isinstance(node.ctx, ast.Load) else []
    elif isinstance(node, ast.Call):  # in `Dense(8)(x)`, what made x comes first
        parts = [*parts[1:], parts[0], *_results(piece, into_classes)]
    for part in parts:
        yield from _calls(part, seen, into_classes)
    if isinstance(node, ast.Call):
        yield replace(piece, calls=(piece.span, *piece.calls))


def _values(use: Piece) -> Iterator[Piece]:
    """What a variable was given before this use, and what was added to it, as by `append`."""
    targets = [each for each in names.bindings(use, use.node.id) if isinstance(each.node, ast.Name)]
    if not targets:
        yield from filter(None, [flow.step_back(use)])
        return
    scope = targets[0].scope
    limit = use.statement.start if scope is use.scope else len(use.source.text)
    earlier = [target for target in targets if target.start < limit]
    anew = [t.start for t in earlier if t.statement.parent is scope and isinstance(t.parent, ast.Assign)]
    first = max(anew, default=0)
    for piece in map(use.at, names.own_nodes(scope)):
        if isinstance(piece.node, ast.Name) and piece.node.id == use.node.id and first <= piece.start < limit:
            yield from given_to(piece)


def given_to(holder: Piece) -> Iterator[Piece]:
    """What a mention of a variable or an attribute puts into it."""
    parent, statement = holder.parent, holder.statement.node
    if isinstance(holder.node.ctx, ast.Store) or isinstance(getattr(parent, "ctx", None), ast.Store):
        value = getattr(statement, "value", None)
        if isinstance(parent, ast.Tuple) and isinstance(value, ast.Tuple) and len(parent.elts) == len(value.elts):
            value = value.elts[parent.elts.index(holder.node)]
        yield from [holder.at(value)] if value else []
    elif isinstance(statement, ast.Expr) and getattr(statement.value, "func", None) is parent:
        yield from map(holder.at, getattr(statement.value, "args", ()))


def _results(call: Piece, into_classes: bool) -> Iterator[Piece]:
    """What the user's own function returns, or all that the user's own class does."""
    definition = _definition(call.callee)
    if definition is None:
        return
    inner = replace(definition, calls=(call.span, *call.calls))
    if isinstance(inner.node, ast.FunctionDef):
        yield from (inner.at(node) for node in names.own_nodes(inner.node) if isinstance(node, ast.Return))
    elif isinstance(inner.node, ast.ClassDef) and into_classes:
        yield inner


def _definition(callee: Piece) -> Piece | None:
    node: Any = callee.node
    if imported := names.qualified(callee):
        module, _, name = imported.rpartition(".")
        source = callee.source.files.get(getattr(sys.modules.get(module), "__file__", None) or "")
        body = source.tree.body if source else []
        return next((source.piece(each) for each in body if source and getattr(each, "name", "") == name), None)
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self" and (cls := callee.inside(ast.ClassDef)):
        return next((callee.at(each) for each in cls.body if getattr(each, "name", "") == node.attr), None)
    found = names.bindings(callee, node.id) if isinstance(node, ast.Name) else []
    return found[-1] if found else None


def turns(made: Mapping[str, Made]) -> dict[str, tuple[int, int]]:
    """For each layer, which it is of how many that the very same calls built."""
    counts, seen = Counter((each.kind, each.calls) for each in made.values()), Counter[object]()
    found = {}
    for name, each in sorted(made.items(), key=lambda item: item[1].order):
        found[name] = seen[each.kind, each.calls], counts[each.kind, each.calls]
        seen[each.kind, each.calls] += 1
    return found
