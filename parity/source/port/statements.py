"""Turn the lines of a method into the statements of a Python function."""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from parity.source.port.blocks import Method
from parity.source.port.inlining import inlined
from parity.source.port.names import LOCALS
from parity.source.port.variables import Variables
from parity.translation.code import Code, parsed
from parity.translation.lines import Line, Member

_TRAINING = "self.training"


def function(
    name: str, method: Method, attributes: Mapping[Member, str], taken: Iterable[str], *, is_method: bool = True
) -> ast.stmt:
    """`attributes` names the members on `self`, and `taken` are the file's global names."""
    ending = Line([], Code.of(repr(method.result)), kind="effect")
    lines = inlined([*method.lines, ending], attributes)
    variables = Variables(method, lines, {*LOCALS, *taken})
    statements = []
    for position, line in enumerate(lines):
        value = line.code.source(lambda symbol: variables.names.get(symbol) or f"self.{attributes[symbol]}")
        sources, targets = [variables.names[x] for x in line.uses], variables.assign(line, position)
        statements.append(f"return {value}" if line is lines[-1] else _statement(line, targets, value, sources))
    body: list[Any] = []
    for guard, group in groupby(zip(lines, statements, strict=True), lambda pair: pair[0].guard):
        own = ast.parse("\n".join(statement for _, statement in group)).body
        body += own if guard is None else [ast.If(parsed(_TRAINING if guard else f"not {_TRAINING}"), own, [])]
    return definition(
        name, ["self"] * is_method + variables.parameters, _with_early_return(_with_branches_joined(body))
    )


def definition(name: str, parameters: Sequence[str], body: list[Any]) -> ast.stmt:
    node: Any = ast.parse(f"def {name}({', '.join(parameters)}): pass").body[0]
    node.body = body
    return node


def _statement(line: Line, targets: list[str], value: str, sources: list[str]) -> str:
    if line.kind == "repeat":
        modules, _, arguments = value.partition("(")
        arguments = re.sub(rf"\b{re.escape(sources[0])}\b", targets[0], arguments)
        start = f"{targets[0]} = {sources[0]}\n" * (targets[0] != sources[0])
        return f"{start}for block in {modules}:\n {targets[0]} = block({arguments}"
    if not targets:
        return value
    tree = parsed(value)
    if isinstance(tree, ast.IfExp) and ast.unparse(tree.orelse) == targets[0]:
        return f"if {ast.unparse(tree.test)}:\n {targets[0]} = {ast.unparse(tree.body)}"
    return f"{', '.join(targets)}{',' * (line.unpacks and len(targets) == 1)} = {value}"


def _with_branches_joined(body: list[Any]) -> list[Any]:
    """Neighbouring tests of the mode become one `if`, with an `else` where they are opposites."""
    joined: list[Any] = []
    for statement in body:
        tests = list(map(_test_of, (*joined[-1:], statement)))
        if tests == [_TRAINING, _TRAINING]:
            joined[-1].body += statement.body
        elif tests == [_TRAINING, f"not {_TRAINING}"]:
            joined[-1].orelse = statement.body
        else:
            joined.append(statement)
    return joined


def _with_early_return(body: list[Any]) -> list[Any]:
    """A result that depends on the mode is returned from inside the `if` that computes it."""
    *rest, ending = body
    choice = ending.value
    if not (isinstance(choice, ast.IfExp) and ast.unparse(choice.test) == _TRAINING):
        return body
    before = rest.pop().body if rest and _test_of(rest[-1]) == _TRAINING else []
    return [*rest, ast.If(choice.test, [*before, ast.Return(choice.body)], []), ast.Return(choice.orelse)]


def _test_of(statement: ast.stmt) -> str | None:
    """The condition of an `if` that has no `else`."""
    return ast.unparse(statement.test) if isinstance(statement, ast.If) and not statement.orelse else None
