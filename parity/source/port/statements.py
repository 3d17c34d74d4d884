"""Render a method: join short lines into expressions, and name the variables that are left."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from parity.source.port.blocks import Method
from parity.source.port.names import LOCALS, identifier
from parity.translation.code import Code, parsed
from parity.translation.lines import Line, Member, Var

_WIDEST = 72  # characters of an expression, so that its statement fits on a line
_LIGHT = re.compile("bn|norm|dropout|prelu|shortcut|pad|noise")  # layers that go on the line of the one before
_FAR = 5  # statements; a tensor that is used again after so many is a skip connection
_GENERIC = ("x", "y", "z")


def function(
    name: str, method: Method, attributes: Mapping[Member, str], taken: Iterable[str], *, is_method: bool = True
) -> ast.stmt:
    ending = Line([], Code.of(repr(method.result)), kind="effect")
    lines = _joined([*method.lines, ending], attributes)
    names = _Names(method, lines, {*LOCALS, *taken})
    statements = []
    for position, line in enumerate(lines):
        value = line.code.source(lambda symbol: names.of.get(symbol) or f"self.{attributes[symbol]}")
        sources, targets = [names.of[x] for x in line.uses], names.assign(line, position)
        statements.append(f"return {value}" if line is lines[-1] else _statement(line, targets, value, sources))
    body: list[Any] = []
    for guard, group in groupby(zip(lines, statements, strict=True), lambda pair: pair[0].guard):
        own = ast.parse("\n".join(statement for _, statement in group)).body
        body += own if guard is None else [ast.If(parsed("self.training" if guard else "not self.training"), own, [])]
    return definition(name, ["self"] * is_method + names.parameters, _with_branches_joined(body))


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


def _with_branches_joined(body: list[Any]) -> list[ast.stmt]:
    joined: list[Any] = []
    for statement in body:
        tests = [
            ast.unparse(each.test) for each in (*joined[-1:], statement) if isinstance(each, ast.If) and not each.orelse
        ]
        if tests == ["self.training"] * 2:
            joined[-1].body += statement.body
        elif tests == ["self.training", "not self.training"]:
            joined[-1].orelse = statement.body
        else:
            joined.append(statement)
    *_, before, ending = [None, *joined]
    if isinstance(choice := ending.value, ast.IfExp) and ast.unparse(choice.test) == "self.training":
        is_open = isinstance(before, ast.If) and ast.unparse(before.test) == "self.training" and not before.orelse
        branch = ast.If(choice.test, [*(before.body if is_open else ()), ast.Return(choice.body)], [])
        return [*joined[: -1 - is_open], branch, ast.Return(choice.orelse)]
    return joined


def _joined(lines: list[Line], attributes: Mapping[Member, str]) -> list[Line]:
    """Put a line that is read once into the line that reads it, while that stays short."""
    reads = Counter(x for line in lines for x in _reads(line))
    done: dict[Any, Line] = {}
    movable: dict[Var, Line] = {}

    def width(code: Code) -> int:
        return len(code.source(lambda s: f"self.{attributes[s]}" if s in attributes else s.name or s.hint or "x"))

    for position, line in enumerate(lines):
        is_heavy = _is_heavy(line)
        heavy = [x for x in line.uses if x in movable and reads[x] == 1 and not x.name and _is_heavy(movable[x])]
        is_symmetric = len(heavy) > 1 and (line.callee is not None or len(line.uses) > 2)  # like branches look alike
        for n, x in enumerate(heavy if is_symmetric and line.callee is None else ()):
            x.hint = x.hint or f"branch{n + 1}"
        for x in [x for x in line.uses if x in movable and not (is_symmetric and x in heavy)]:
            source = movable[x]
            is_trivial = _is_trivial(source, reads[x])
            is_wanted = not x.name or (line is lines[-1] and line.code.template == "_0")
            if not (
                is_trivial
                or (
                    reads[x] == 1
                    and is_wanted
                    and line.kind != "repeat"
                    and _fits(source, line)
                    and not (is_heavy and _is_heavy(source))
                )
            ):
                continue
            code = Code.of(line.code.text({x: source.code.text()}))
            if is_trivial or _is_choice(source, line) or width(code) <= _WIDEST or line.code.template == "_0":
                line = replace(line, code=code)
                done.pop(x, None)
        if line.kind == "effect":
            movable = {x: source for x, source in movable.items() if _is_trivial(source, reads[x])}
        done[line.targets[0] if line.targets else position] = line
        if line.kind == "value" and len(line.targets) == 1 and not line.unpacks:
            movable[line.targets[0]] = line
    return list(done.values())


def _reads(line: Line) -> list[Var]:
    symbols = (line.code.symbols[int(n)] for n in re.findall(r"\b_(\d+)\b", line.code.template))
    return [symbol for symbol in symbols if isinstance(symbol, Var)]


def _is_trivial(line: Line, reads: int) -> bool:
    """A weight or a size is read again wherever it is needed."""
    is_weight = not line.uses and re.fullmatch(r"_0(\.\w+)?", line.code.template)
    is_size = re.fullmatch(r"_0\.shape\[-?\d\]", line.code.template) and reads == 1
    return bool(is_weight or (is_size and not line.targets[0].name))


def _fits(source: Line, line: Line) -> bool:
    """Whether the two run in the same mode."""
    is_branch = " if self." in source.code.template and line.code.template != "_0"
    return (source.guard == line.guard or _is_choice(source, line)) and not is_branch


def _is_choice(source: Line, line: Line) -> bool:
    return " if self.training else " in line.code.template and source.guard is not None


def _is_heavy(line: Line) -> bool:
    """A layer that does real work does not go into the call of another."""
    return any(member.stored and member.kind == "module" and not _LIGHT.search(member.hint) for member in line.members)


class _Names:
    """A name is free again once its variable has been read for the last time."""

    def __init__(self, method: Method, lines: list[Line], reserved: set[str]) -> None:
        self.of: dict[Any, str] = {}
        self._reserved, self._skips = reserved, count(1)
        self._last_use = {x: n for n, line in enumerate(lines) for x in line.uses}
        self._first_use = {x: n for n, line in reversed(list(enumerate(lines))) for x in line.uses}
        self._lines, self._holders = lines, dict[str, Any]()
        self.parameters = [self._give(each, self._wanted(each, method), -1, keep=True) for each in method.parameters]

    def _wanted(self, parameter: Var | Member, method: Method) -> list[str]:
        if isinstance(parameter, Member):
            return [parameter.name or parameter.hint]
        hint = (
            "mask"
            if parameter.dtype == "bool"
            else parameter.hint
            if parameter.is_number or not parameter.is_floating
            else ""
        )
        return [name] if (name := method.names.get(parameter) or hint) else list(_GENERIC)

    def assign(self, line: Line, position: int) -> list[str]:
        dying = [self.of[x] for x in line.uses if self._last_use[x] == position and x.is_floating]
        if " if self." in line.code.template:  # the result takes the place of what it is otherwise
            dying = dying[::-1]
        names = []
        for x in line.targets:
            is_in_place = " if self." in line.code.template or line.kind == "repeat"
            reused = [name for name in dying if is_in_place or re.fullmatch(r"[xyzqkv]|part\d+", name)]
            wanted = [*reused, *_GENERIC] if is_in_place or set(reused) - set(_GENERIC) else ["x", *reused, *_GENERIC]
            if name := "" if line.kind == "repeat" else x.name or x.hint or self._described(line, x, position):
                wanted = [name, *_GENERIC] if name in _GENERIC else [name]
            names.append(self._give(x, wanted, position) if x in self._last_use or not line.unpacks else "_")
        return names

    def _described(self, line: Line, x: Var, position: int) -> str:
        """A name for what a variable is, where that is plain from its use."""
        last, template = self._last_use.get(x, 0), line.code.template
        joining = self._lines[last].code.template
        is_far = (
            last - position > 1 + ("torch.cat" in template)
            if "torch.cat" in joining
            else last - position > _FAR and " + " in joining
        )
        if is_far and self._first_use[x] == position + 1 and x.is_floating:
            return f"skip{next(self._skips)}"
        is_mask = x.dtype == "bool" or re.search(r"\.tri[lu]\(", template)
        return "mask" if is_mask else "positions" if template.startswith("torch.arange") else ""

    def _give(self, x: Any, wanted: list[str], position: int, *, keep: bool = False) -> str:
        wanted = [identifier(name, "x") for name in wanted]
        wanted = [f"{name}_" if name in self._reserved else name for name in wanted]
        base = "x" if wanted[-1] in _GENERIC[1:] and len(wanted) > 1 else wanted[-1].rstrip("_")
        for name in (*wanted, *(f"{base}{n}" for n in range(2, len(self._holders) + len(self._reserved)))):
            holder = self._holders.get(name)
            is_free = holder is None or (
                not keep and isinstance(holder, Var) and self._last_use.get(holder, -1) <= position
            )
            if is_free and name not in self._reserved:
                self.of[x], self._holders[name] = name, x
                return name
        raise AssertionError("there are more names than holders")
