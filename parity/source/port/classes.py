"""Define one class for all the blocks of a kind, from the innermost blocks outwards."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from parity.source.port import containers
from parity.source.port.blocks import Block, Blocks, method_name
from parity.source.port.grouping import Group, Row, groups
from parity.source.port.names import ATTRIBUTES, Namespace, camel_case, identifier, snake_case, stem
from parity.source.port.parameters import Column, Parameter, Parameters
from parity.source.port.statements import definition, function
from parity.source.port.variants import handed_on
from parity.translation.code import Code, literal, parsed
from parity.translation.lines import Line, Member


def define(blocks: Blocks, names: Namespace, root: Member) -> list[ast.stmt]:
    """The definitions. Each block's member gets its constructor, and the keys of its weights."""
    definitions: list[ast.stmt] = []
    waiting = dict(blocks)
    while waiting:
        ready = [block for block in waiting.values() if waiting.keys().isdisjoint(block.members)]
        # A kind waits until all its blocks are ready, so that they get one class.
        unready = {block.kind for block in waiting.values() if block not in ready and block.origin != "container"}
        by_kind = defaultdict(list)
        for block in [block for block in ready if block.kind not in unready] or ready:
            del waiting[block.member]
            containers.join_runs(block, blocks)
            if block.origin == "container" and containers.is_chain(block):
                whole = containers.chained(block.lines)
                vars(block.member).update(constructor=whole.constructor, stored=whole.stored, hint="layers")
            else:
                by_kind[block.kind].append(block)
        for same in (same for same in by_kind.values() if same[0].origin == "chain"):
            _as_sequentials(same)
        for group in (group for same in by_kind.values() for group in groups(same)):
            definitions.append(_Class(group, names, is_root=group.pattern.member is root).definition())
    return definitions


def _as_sequentials(blocks: list[Block]) -> None:
    """Make each chain one module. Its layers keep their names only where all the chains have the same."""
    for members in zip(*(block.members for block in blocks), strict=True):
        for member in members if len({member.name for member in members}) > 1 else ():
            member.name = ""
    for block in blocks:
        (method,), member = block.methods, containers.chained(block.lines)
        method.lines = [Line([method.result], Code.of(f"{member}({method.parameters[0]})"))]


class _Class:
    """The definition that serves a group of blocks. It has the lines of their pattern."""

    def __init__(self, group: Group, names: Namespace, *, is_root: bool) -> None:
        self._blocks, self._pattern, self._is_root = group.blocks, group.pattern, is_root
        self._is_function = self._pattern.origin == "chain"
        self._name = names.add(self._wanted_name())
        self._rows = group.rows()
        listed = Counter(member.name.partition(".")[0] for member in self._pattern.members if "." in member.name)
        for member in self._pattern.members:  # the last one that is left of a list
            if listed[whole := member.name.partition(".")[0]] == 1 and member.name[-1].isdigit():
                member.name = whole.removesuffix("s")
        self._attributes = Namespace(ATTRIBUTES).of_members(self._pattern.members)
        configs = [block.config if block.origin != "container" else {} for block in group.blocks]
        self._parameters = Parameters(configs, set(self._attributes.values()), names.taken, self._last_widths())
        self._taken = names.taken
        self._kept: dict[str, None] = {}  # the parameters that a method reads

    def _last_widths(self) -> list[Any]:
        """By block, how many features its last layer gives."""
        settings = (
            [s for member in block.members if member.hint != "shortcut" for s in member.constructor.settings]
            for block in self._blocks
        )
        return [next((s.value for s in reversed(own) if s.meaning.startswith("out_")), None) for own in settings]

    def _wanted_name(self) -> str:
        block = self._pattern
        if block.origin in ("repeat", "chain"):
            return block.kind.split()[0]
        if block.origin == "custom":
            return identifier(block.kind) if block.kind[:1].isupper() else camel_case(block.kind)
        name = stem(block.member.name) if len(self._blocks) > 1 else block.member.name.rpartition(".")[2]
        return camel_case(name if name and not name.isdigit() else "Net" if self._is_root else "Part")

    def definition(self) -> ast.stmt:
        # The parameters come in the order in which they are asked for. A flag may decide a padding, so flags are first.
        counterparts = self._counterparts()
        optional = [member for member, others in counterparts.items() if None in others]
        for member in sorted(optional, key=lambda member: member.hint != "shortcut"):
            self._flag(member, counterparts[member])
        in_turn = sorted(counterparts, key=lambda member: member in optional)
        values = {member: self._constructor(member, counterparts[member]) for member in in_turn}
        lines = {row[0]: self._line(row) for row in self._rows}
        self._give_constructors(counterparts)
        signature = list(map(self._declared, self._parameters.in_order))
        if self._is_function:
            return definition(self._name, signature, [ast.Return(parsed(next(iter(values.values()))))])
        setup = [f"self.{name} = {name}" for name in self._kept]
        setup += [_assignment(member, self._attributes[member], values[member]) for member in counterparts]
        body = ast.parse("\n".join(["super().__init__()", *setup])).body
        methods = [definition("__init__", ["self", *signature], body)] if setup else []
        for position, method in enumerate(self._pattern.methods):
            own = replace(method, lines=[lines[line] for line in method.lines])
            methods.append(function(method_name(position), own, self._attributes, self._taken))
        node: Any = ast.parse(f"class {self._name}(nn.Module): pass").body[0]
        node.body = methods or node.body
        return node

    def _declared(self, parameter: Parameter) -> str:
        """The model's own class has a default for each parameter, so that `build` passes none."""
        default = parameter.values[0] if self._is_root else parameter.default
        return parameter.name if default is ... else f"{parameter.name}={ast.unparse(literal(default))}"

    def _counterparts(self) -> dict[Member, list[Member | None]]:
        """For each member of the pattern, the one in its place in each block."""
        found: dict[Member, list[Member | None]] = {}
        for row in self._rows:
            for position, member in enumerate(row[0].members):
                found.setdefault(member, [line and line.members[position] for line in row[1:]])
        return {member: found[member] for member in self._attributes}

    def _expressions(self, codes: Sequence[Any]) -> list[str | None]:
        """For each setting of a piece of code that these blocks have or lack, what stands for it in the class."""
        count = len(next(filter(None, codes)).settings)
        settings = [code.settings if code else [None] * count for code in codes]
        columns: list[Column] = list(zip(*settings, strict=True))
        return list(map(self._parameters.code_for, columns))

    def _constructor(self, member: Member, others: list[Member | None]) -> str:
        expressions = self._expressions([each and each.constructor for each in others])
        code = member.constructor.source(expressions=[each and re.sub("[{}]", "", each) for each in expressions])
        return f"({code}) if {self._flag(member, others)} else nn.Identity()" if None in others else code

    def _flag(self, member: Member, others: list[Member | None]) -> str:
        name = "project" if member.hint == "shortcut" else f"use_{self._attributes[member]}"
        return self._parameters.flag_for(name, [each is not None for each in others]).strip("{}")

    def _line(self, row: Row) -> Line:
        """The line with its parameters read from `self`."""
        line, expressions = row[0], self._expressions([each and each.code for each in row[1:]])
        text = line.code.source(expressions=[each and self._on_self(each) for each in expressions])
        if None in row and not line.is_link:
            flag = self._parameters.flag_for("residual", [each is not None for each in row[1:]])
            text = f"{text} if {self._on_self(flag)} else {handed_on(line, self._pattern.lines)}"
        return replace(line, code=Code.of(text))

    def _on_self(self, expression: str) -> str:
        self._kept |= dict.fromkeys(re.findall("{(.*?)}", expression))
        return expression.replace("{", "self.").replace("}", "")

    def _give_constructors(self, counterparts: dict[Member, list[Member | None]]) -> None:
        """From now on each block is a member like any other, of the block around it."""
        for n, block in enumerate(self._blocks):
            arguments = [each.argument(n) for each in self._parameters.in_order]
            own = {held: self._attributes[member] for member, others in counterparts.items() if (held := others[n])}
            block.member.constructor = Code.of(f"{self._name}({'' if self._is_root else ', '.join(arguments)})")
            block.member.stored = next(iter(own)).stored if self._is_function else containers.stored_under(own)
            block.member.hint = "block" if block.origin == "repeat" else snake_case(self._name)


def _assignment(member: Member, name: str, value: str) -> str:
    if member.kind in ("module", "parameter"):
        return f"self.{name} = {value}"
    return f"self.register_buffer({name!r}, {value}{', persistent=False' * (member.kind == 'constant')})"
