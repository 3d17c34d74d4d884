"""Small rewrites of the finished code, each of which a person would make."""

import ast
import copy
import re
import textwrap
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from parity.source.port.names import BOUND, LOCALS, Namespace
from parity.translation.code import name_in, parsed

_OPPOSITES: dict[type, type] = {ast.Eq: ast.NotEq, ast.Lt: ast.GtE, ast.Gt: ast.LtE}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}


def tidied(text: str) -> str:
    """Undo what `ast.unparse` does otherwise than a person: brackets around tuples, and the spelling of numbers."""
    lines = [line.encode() for line in text.splitlines()]
    changes = [change for node in ast.walk(ast.parse(text)) for change in _changes(node)]
    for line, start, end, new in sorted(changes, reverse=True):
        lines[line - 1] = lines[line - 1][:start] + new.encode() + lines[line - 1][end:]
    return "\n".join(_packed(line.decode()) for line in lines)


def _changes(node: Any) -> Iterator[tuple[int, int, int, str]]:
    """Each is a line, the first and the last byte to replace, and the new text."""
    inner: ast.expr | None = None
    if isinstance(node, ast.Return | ast.Assign) and isinstance(node.value, ast.Tuple) and len(node.value.elts) > 1:
        inner = node.value
    elif isinstance(node, ast.Call) and [type(each) for each in (*node.args, *node.keywords)] == [ast.GeneratorExp]:
        inner = node.args[0]
    elif isinstance(node, ast.Constant) and isinstance(node.value, float) and node.value:
        short = re.sub(r"e\+?(-?)0*", r"e\1", np.format_float_scientific(node.value, trim="-"))
        if not 1e-3 < node.value < 1e5 and len(short) <= len(repr(node.value)):
            yield node.lineno, node.col_offset, node.end_col_offset or 0, short
    if inner:
        yield inner.lineno, inner.col_offset, inner.col_offset + 1, ""
        yield inner.lineno, (inner.end_col_offset or 0) - 1, inner.end_col_offset or 0, ""


def _packed(line: str) -> str:
    """Ruff would give each number of a table a line of its own."""
    if not line.startswith("CONSTANTS = {"):
        return line
    table: Any = parsed(line.partition(" = ")[2])
    entries = (
        f"{ast.unparse(key)}: {ast.unparse(value)}," for key, value in zip(table.keys, table.values, strict=True)
    )
    rows = (
        textwrap.fill(entry, 88, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)
        for entry in entries
    )
    return "\n".join(["CONSTANTS = {", *rows, "}  # fmt: skip"])


def polished(tree: Any) -> Any:
    return _Polisher().visit(tree)


class _Polisher(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return parsed(f"torch.{node.id}") if node.id in ("inf", "nan") else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        """`x * (1 / 255)` is `x / 255`, and `x + -1` is `x - 1`."""
        self.generic_visit(node)
        right = node.right
        if isinstance(node.op, ast.Mult) and (found := re.fullmatch(r"1 / ([\d.]+)", ast.unparse(right))):
            return ast.BinOp(node.left, ast.Div(), parsed(found[1]))
        if isinstance(node.op, ast.Add) and isinstance(right, ast.UnaryOp) and isinstance(right.op, ast.USub):
            return ast.BinOp(node.left, ast.Sub(), right.operand)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        """`not a == b` is `a != b`. Only sizes are tested so, and none of them is NaN."""
        self.generic_visit(node)
        test = node.operand
        if isinstance(node.op, ast.Not) and isinstance(test, ast.Compare) and type(test.ops[0]) in _OPPOSITES:
            return ast.Compare(test.left, [_OPPOSITES[type(test.ops[0])]()], test.comparators)
        return node

    def visit_Tuple(self, node: ast.Tuple) -> ast.expr:
        """`(f(x)[0], f(x)[1])` is all that a cell returns."""
        self.generic_visit(node)
        first = node.elts[0].value if len(node.elts) > 1 and isinstance(node.elts[0], ast.Subscript) else None
        is_cell = isinstance(first, ast.Call) and ast.unparse(first.func).startswith("self.")
        if first and is_cell and all(ast.unparse(x) == f"{ast.unparse(first)}[{n}]" for n, x in enumerate(node.elts)):
            return first
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        """A function that only hands its arguments on is the one that it hands them to."""
        self.generic_visit(node)
        call, names = node.body, [argument.arg for argument in node.args.args]
        is_same = isinstance(call, ast.Call) and not call.keywords and list(map(ast.unparse, call.args)) == names
        return call.func if is_same and isinstance(call, ast.Call) else _with_bound_names(node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        self.generic_visit(node)
        return _with_bound_names(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name == "nn.Sequential":
            node.args = _with_loops(node.args)
        elif name == "nn.ModuleList" and isinstance(node.args[0], ast.List):
            node.args[0].elts = parts = _with_loops(node.args[0].elts)
            node.args[0] = parts[0].value if len(parts) == 1 and isinstance(parts[0], ast.Starred) else node.args[0]
        return node


def _with_bound_names(node: ast.expr) -> ast.expr:
    """Give the variables that a lambda or a comprehension binds their names, so that they hide none that it reads."""
    binders = [node.args] if isinstance(node, ast.Lambda) else [each.target for each in getattr(node, "generators", ())]
    bound = (name_in(part) for binder in binders for part in ast.walk(binder))
    taken = Namespace(LOCALS | set(map(name_in, ast.walk(node))))
    names = {name: taken.add(name.removeprefix(BOUND)) for name in bound if name.startswith(BOUND)}
    for part in ast.walk(node):
        if isinstance(part, ast.Name):
            part.id = names.get(part.id, part.id)
        elif isinstance(part, ast.arg):
            part.arg = names.get(part.arg, part.arg)
    return node


def _with_loops(modules: list[ast.expr]) -> list[ast.expr]:
    """Runs of equal constructors become comprehensions, and so do longer runs that differ in one number."""
    looped: list[ast.expr] = []
    for text, group in groupby(modules, ast.unparse):
        first, *others = group
        looped.append(parsed(f"[*({text} for _ in range({len(others) + 1}))]").elts[0] if others else first)
    done: list[ast.expr] = []
    while looped:
        length = max((n for n in range(3, len(looped) + 1) if _only_difference(looped[:n]) is not None), default=1)
        done.append(looped[0] if length == 1 else _comprehension(looped[:length]))
        del looped[:length]
    return done


def _arguments(call: Any) -> list[Any]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _only_difference(calls: list[Any]) -> int | None:
    """The position of the one argument in which these calls differ, if it is a number in each."""
    if not all(isinstance(call, ast.Call) for call in calls):
        return None
    if len({(ast.unparse(c.func), len(c.args), *(keyword.arg for keyword in c.keywords)) for c in calls}) > 1:
        return None
    columns = list(zip(*map(_arguments, calls), strict=True))
    differing = [n for n, column in enumerate(columns) if len(set(map(ast.unparse, column))) > 1]
    is_number = len(differing) == 1 and all(type(getattr(each, "value", None)) is int for each in columns[differing[0]])
    return differing[0] if is_number else None


def _comprehension(calls: list[Any]) -> ast.expr:
    position, call = _only_difference(calls) or 0, copy.deepcopy(calls[0])
    values = [_arguments(each)[position].value for each in calls]
    if position < len(call.args):
        call.args[position] = ast.Name("n")
    else:
        call.keywords[position - len(call.args)].value = ast.Name("n")
    (step, *others) = {b - a for a, b in pairwise(values)}
    source = tuple(values) if others or len(values) < 4 else f"range({values[0]}, {values[-1] + step}, {step})"
    return parsed(f"[*({ast.unparse(call)} for n in {source})]").elts[0]
