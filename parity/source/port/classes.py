"""Define one class for all the blocks of a kind, from the innermost blocks outwards."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from parity.program.nodes import leaves
from parity.source.port import containers
from parity.source.port.blocks import Block, Blocks, method_name
from parity.source.port.names import ATTRIBUTES, Namespace, camel_case, identifier, snake_case, stem
from parity.source.port.parameters import Column, Parameters
from parity.source.port.statements import definition, function
from parity.source.port.variants import Alignment, aligned, handed_on
from parity.translation.code import Code, literal, parsed
from parity.translation.lines import Line, Member, Var


def define(blocks: Blocks, names: Namespace, root: Member) -> list[ast.stmt]:
    """The definitions. Each block's member gets its constructor, and the keys of its weights."""
    definitions: list[ast.stmt] = []
    waiting = dict(blocks)
    while waiting:
        ready = [block for block in waiting.values() if waiting.keys().isdisjoint(block.members)]
        unready = {block.kind for block in waiting.values() if block not in ready and block.origin != "container"}
        by_kind = defaultdict(list)
        for block in [block for block in ready if block.kind not in unready] or ready:
            del waiting[block.member]
            containers.with_runs_joined(block, blocks)
            if block.origin == "container" and containers.is_chain(block):
                whole = containers.chained(block.lines)
                vars(block.member).update(constructor=whole.constructor, stored=whole.stored, hint="layers")
            else:
                by_kind[block.kind].append(block)
        for same in (same for same in by_kind.values() if same[0].origin == "chain"):
            _as_sequentials(same)
        for group in (group for same in by_kind.values() for group in _groups(same)):
            definitions.append(_Class(group, names, is_root=group[0].member is root).definition())
    return definitions


def _as_sequentials(blocks: list[Block]) -> None:
    """Make each chain one module. Its layers keep their names only where all the chains have the same."""
    for members in zip(*(block.members for block in blocks), strict=True):
        for member in members if len({member.name for member in members}) > 1 else ():
            member.name = ""
    for block in blocks:
        (method,), member = block.methods, containers.chained(block.lines)
        method.lines = [Line([method.result], Code.of(f"{member}({method.parameters[0]})"))]


def _describe(member: Member) -> Hashable:
    return member.kind, member.constructor.template


def _alignment(model: Block, block: Block) -> Alignment | None:
    if len(model.methods) != len(block.methods):
        return None
    found: Alignment = []
    for large, small in zip(model.methods, block.methods, strict=True):
        ends = [[*method.parameters, *leaves(method.result, Var)] for method in (large, small)]
        is_comparable = len(large.parameters) == len(small.parameters) and len(ends[0]) == len(ends[1])
        alignment = (
            aligned(large.lines, small.lines, list(zip(*ends, strict=True)), _describe) if is_comparable else None
        )
        if alignment is None or (
            None in alignment and (len(model.methods) > 1 or not _owns_optional(model, alignment))
        ):
            return None
        found += alignment
    return found


def _owns_optional(model: Block, alignment: Alignment) -> bool:
    """Whether the layers that an instance lacks are used nowhere else."""
    optional = [m for line, other in zip(model.lines, alignment, strict=True) if other is None for m in line.members]
    mentions = [member for line in model.lines for member in line.members]
    return all(mentions.count(member) == 1 and member in model.members for member in optional)


def _groups(blocks: list[Block]) -> list[list[Block]]:
    """The blocks that one class can serve. The first of each group has all of its lines."""
    groups: list[list[Block]] = []
    for block in sorted(blocks, key=lambda block: -len(block.lines)):
        group = next((group for group in groups if _alignment(group[0], block) is not None), None)
        groups.append([block]) if group is None else group.append(block)
    return groups


def _with_optional_modules(group: list[Block]) -> list[tuple[Any, ...]]:
    """Make one module of each chain of optional lines. Returns, for each line, its counterpart in every block."""
    rows = list(zip(*(_alignment(group[0], block) or () for block in group), strict=True))
    result: list[tuple[Line | None, ...]] = []
    for is_partial, run in groupby(rows, lambda row: None in row and row[0].is_link and tuple(x is None for x in row)):
        for chain in _chains(list(run)) if is_partial else ([row] for row in run):
            result.append(
                tuple(_as_module(lines, group[0]) if lines[0] else None for lines in zip(*chain, strict=True))
                if is_partial
                else chain[0]
            )
    if len(group[0].methods) == 1:
        for block, lines in zip(group, zip(*result, strict=True), strict=False):
            block.methods[0].lines = [line for line in lines if line]
    return result


def _chains(rows: list[Any]) -> Iterator[list[Any]]:
    chain = rows[:1]
    for row in rows[1:]:
        if row[0].uses != chain[-1][0].targets:
            yield chain
            chain = []
        chain.append(row)
    yield chain


def _as_module(lines: Sequence[Line], model: Block) -> Line:
    is_shortcut = any(line.code.template == "_0 + _1" and lines[-1].targets[0] in line.uses for line in model.lines)
    if len(lines) > 1 and not any(member.is_attribute for line in lines for member in line.members):
        for line in lines:
            line.name = ""
            for member in line.members:
                member.name = ""
    member = containers.chained(lines, even_one=False)
    if is_shortcut and lines[0].uses[0] in model.methods[0].parameters and not member.is_attribute:
        member.hint, member.name = "shortcut", ""
    return Line(lines[-1].targets, Code.of(f"{member}({lines[0].uses[0]})"))


class _Class:
    def __init__(self, group: list[Block], names: Namespace, *, is_root: bool) -> None:
        self._group, self._model, self._is_root = group, group[0], is_root
        self._is_function = self._model.origin == "chain"
        self._name = names.add(self._wanted_name())
        self._rows = _with_optional_modules(group)
        listed = Counter(member.name.partition(".")[0] for member in self._model.members if "." in member.name)
        for member in self._model.members:  # the last one that is left of a list
            if listed[whole := member.name.partition(".")[0]] == 1 and member.name[-1].isdigit():
                member.name = whole.removesuffix("s")
        self._attributes = Namespace(ATTRIBUTES).of_members(self._model.members)
        configs = [block.config if block.origin != "container" else {} for block in group]
        self._parameters = Parameters(configs, set(self._attributes.values()), names.taken, self._last_widths())
        self._taken = names.taken
        self._kept: dict[str, None] = {}  # the parameters that a method reads

    def _last_widths(self) -> list[Any]:
        settings = (
            [s for member in block.members if member.hint != "shortcut" for s in member.constructor.settings]
            for block in self._group
        )
        return [next((s.value for s in reversed(own) if s.meaning.startswith("out_")), None) for own in settings]

    def _wanted_name(self) -> str:
        block = self._model
        if block.origin in ("repeat", "chain"):
            return block.kind.split()[0]
        if block.origin == "custom":
            return identifier(block.kind) if block.kind[:1].isupper() else camel_case(block.kind)
        name = stem(block.member.name) if len(self._group) > 1 else block.member.name.rpartition(".")[2]
        return camel_case(name if name and not name.isdigit() else "Net" if self._is_root else "Part")

    def definition(self) -> ast.stmt:
        counterparts = self._counterparts()
        optional = [member for member, others in counterparts.items() if None in others]
        for member in sorted(optional, key=lambda member: member.hint != "shortcut"):
            self._flag(member, counterparts[member])
        by_need = sorted(counterparts, key=lambda member: None in counterparts[member])
        values = {member: self._constructor(member, counterparts[member]) for member in by_need}
        lines = {row[0]: self._line(row) for row in self._rows}
        self._construct(counterparts)
        signature = [
            f"{each.name}={ast.unparse(literal(default))}" if (default := self._default(each)) is not ... else each.name
            for each in self._parameters.in_order
        ]
        if self._is_function:
            return definition(self._name, signature, [ast.Return(next(iter(values.values())))])
        body = [ast.parse(f"self.{name} = {name}").body[0] for name in self._kept]
        body += [_held(member, self._attributes[member], values[member]) for member in counterparts]
        methods = (
            [definition("__init__", ["self", *signature], [*ast.parse("super().__init__()").body, *body])]
            if body
            else []
        )
        for position, method in enumerate(self._model.methods):
            own = replace(method, lines=[lines[line] for line in method.lines])
            methods.append(function(method_name(position), own, self._attributes, self._taken))
        node: Any = ast.parse(f"class {self._name}(nn.Module): pass").body[0]
        node.body = methods or node.body
        return node

    def _default(self, parameter: Any) -> Any:
        return parameter.values[0] if self._is_root else parameter.default

    def _counterparts(self) -> dict[Member, list[Member | None]]:
        found: dict[Member, list[Member | None]] = {}
        for row in self._rows:
            for position, member in enumerate(row[0].members):
                found.setdefault(member, [line and line.members[position] for line in row])
        return {member: found[member] for member in self._attributes}

    def _expressions(self, codes: Sequence[Any]) -> list[str | None]:
        settings = [code.settings if code else [None] * len(codes[0].settings) for code in codes]
        columns: list[Column] = list(zip(*settings, strict=True))
        return list(map(self._parameters.code_for, columns))

    def _constructor(self, member: Member, others: list[Member | None]) -> ast.expr:
        expressions = [
            text and text.replace("{", "").replace("}", "")
            for text in self._expressions([each and each.constructor for each in others])
        ]
        value = parsed(member.constructor.source(expressions=expressions))
        if None not in others:
            return value
        return ast.IfExp(ast.Name(self._flag(member, others)), value, parsed("nn.Identity()"))

    def _flag(self, member: Member, others: list[Member | None]) -> str:
        name = "project" if member.hint == "shortcut" else f"use_{self._attributes[member]}"
        return self._parameters.flag_for(name, [each is not None for each in others]).strip("{}")

    def _line(self, row: Sequence[Any]) -> Line:
        """The line with its parameters read from `self`."""
        line, expressions = row[0], self._expressions([each and each.code for each in row])
        text = line.code.source(expressions=[each and self._on_self(each) for each in expressions])
        if None in row and not line.is_link:
            flag = self._parameters.flag_for("residual", [each is not None for each in row])
            text = f"{text} if {self._on_self(flag)} else {handed_on(line, self._model.lines)}"
        return replace(line, code=Code.of(text))

    def _on_self(self, expression: str) -> str:
        self._kept |= dict.fromkeys(re.findall("{(.*?)}", expression))
        return expression.replace("{", "self.").replace("}", "")

    def _construct(self, counterparts: dict[Member, list[Member | None]]) -> None:
        for n, block in enumerate(self._group):
            arguments = [each.argument(n) for each in self._parameters.in_order]
            own = {held: self._attributes[member] for member, others in counterparts.items() if (held := others[n])}
            block.member.constructor = Code.of(f"{self._name}({'' if self._is_root else ', '.join(arguments)})")
            block.member.stored = next(iter(own)).stored if self._is_function else containers.stored_under(own)
            block.member.hint = "block" if block.origin == "repeat" else snake_case(self._name)


def _held(member: Member, name: str, value: ast.expr) -> ast.stmt:
    if member.kind in ("module", "parameter"):
        return ast.parse(f"self.{name} = {ast.unparse(value)}").body[0]
    return ast.parse(
        f"self.register_buffer({name!r}, {ast.unparse(value)}{', persistent=False' * (member.kind == 'constant')})"
    ).body[0]
