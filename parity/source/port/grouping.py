"""Find the blocks that one class can serve, and which of their lines stand for each other.

A group's *pattern* has every line that any of its blocks has. It is a copy of the longest block, with the layers added
that only the others have.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from parity.program.nodes import leaves, substitute
from parity.source.port import containers
from parity.source.port.blocks import Block
from parity.source.port.variants import Alignment, aligned, fingerprint
from parity.translation.code import Code
from parity.translation.lines import Line, Member, Var

Row = tuple[Any, ...]  # a line of the pattern, and then its counterpart in each block, or None where that lacks it


@dataclass
class Group:
    pattern: Block
    blocks: list[Block]

    def take(self, block: Block) -> bool:
        """Add a block, if one class can serve it and the others."""
        if _alignment(self.pattern, block) is None:
            wider = _widened(self.pattern, block)
            if wider is None or any(_alignment(wider, each) is None for each in (*self.blocks, block)):
                return False
            self.pattern = wider
        self.blocks.append(block)
        return True

    def rows(self) -> list[Row]:
        """Each chain of optional layers first becomes one module in each block, so that one flag can leave it out."""
        pattern, rows = self.pattern, list[Row]()
        columns = [pattern.lines, *(_alignment(pattern, block) or () for block in self.blocks)]
        by_line = list(zip(*columns, strict=True))
        _forget_shared_names(by_line)
        for absences, run in groupby(by_line, _absences):
            if not absences:
                rows += run
                continue
            for chain in _chains(list(run)):
                rows.append(tuple(lines[0] and _as_module(lines, pattern) for lines in zip(*chain, strict=True)))
        if len(pattern.methods) == 1:
            for block, lines in zip([pattern, *self.blocks], zip(*rows, strict=True), strict=False):
                block.methods[0].lines = [line for line in lines if line]
        return rows


def groups(blocks: list[Block]) -> list[Group]:
    """In the order in which the model first calls them."""
    found: list[Group] = []
    for block in sorted(blocks, key=lambda block: -len(block.lines)):
        if not any(group.take(block) for group in found):
            found.append(Group(replace(block, methods=list(map(replace, block.methods))), [block]))
    return sorted(found, key=lambda group: min(map(blocks.index, group.blocks)))


def _widened(pattern: Block, block: Block) -> Block | None:
    """A guess at a pattern that also has the layers of a block, where both are instances of one class of the user's."""
    if pattern.origin != "custom" or len(pattern.methods) > 1 or len(block.methods) > 1:
        return None
    (known,), (other,) = pattern.methods, block.methods
    prints = [[fingerprint(line, _describe) for line in each.lines] for each in (known, other)]
    counterparts: dict[Any, Any] = dict(zip(other.parameters, known.parameters, strict=False))
    added: set[Var] = set()

    def rewired(symbols: Iterable[Any], others: Iterable[Any]) -> list[Any]:
        """The pattern's symbols, but for those in whose place the block reads what an added line gives."""
        return [b if b in added else a for a, b in zip(symbols, others, strict=False)]

    lines: list[Line] = []
    for change, a, b, c, d in SequenceMatcher(None, prints[0], prints[1], autojunk=False).get_opcodes():
        own, new = known.lines[a:b], other.lines[c:d]
        if change == "equal":
            for line, twin in zip(own, new, strict=True):
                symbols = tuple(rewired(line.code.symbols, twin.code.symbols))
                lines.append(replace(line, code=replace(line.code, symbols=symbols)))
                counterparts.update(zip(twin.targets, line.targets, strict=True))
            continue
        if not all(line.is_link for line in (*own, *new)):
            return None
        if own and new:  # each has other layers in one place, so the block's come after the pattern's
            counterparts[new[0].uses[0]] = own[-1].targets[0]
        lines += own
        for line in new:
            symbols = tuple(counterparts.get(symbol, symbol) for symbol in line.code.symbols)
            lines.append(replace(line, code=replace(line.code, symbols=symbols)))
            added.update(line.targets)
    results = iter(rewired(leaves(known.result, Var), leaves(other.result, Var)))
    result = substitute(known.result, Var, lambda x: next(results, x))
    return replace(pattern, methods=[replace(known, lines=lines, result=result)])


def _forget_shared_names(rows: list[Row]) -> None:
    """An optional padding leaves its layer's name to that layer, and two activations are named for their kinds."""
    names = Counter(row[0].name for row in rows if row[0].is_link)
    for row in (row for row in rows if _absences(row) and not row[0].members and names[row[0].name] > 1):
        for line in filter(None, row):
            line.name = ""


def _describe(member: Member) -> Hashable:
    return member.kind, member.constructor.template


def _alignment(pattern: Block, block: Block) -> Alignment | None:
    if len(pattern.methods) != len(block.methods):
        return None
    found: Alignment = []
    for large, small in zip(pattern.methods, block.methods, strict=True):
        ends = [[*method.parameters, *leaves(method.result, Var)] for method in (large, small)]
        if len(large.parameters) != len(small.parameters) or len(ends[0]) != len(ends[1]):
            return None
        alignment = aligned(large.lines, small.lines, list(zip(*ends, strict=True)), _describe)
        if alignment is None or (None in alignment and not _may_lack(pattern, alignment)):
            return None
        found += alignment
    return found


def _may_lack(pattern: Block, alignment: Alignment) -> bool:
    """Whether the layers that a block lacks are used nowhere else."""
    if len(pattern.methods) > 1:
        return False
    optional = [m for line, other in zip(pattern.lines, alignment, strict=True) if other is None for m in line.members]
    mentions = [member for line in pattern.lines for member in line.members]
    return all(mentions.count(member) == 1 and member in pattern.members for member in optional)


def _absences(row: Row) -> tuple[bool, ...]:
    """For an optional layer, whether each block lacks it. Empty for any other line."""
    return tuple(line is None for line in row) if None in row and row[0].is_link else ()


def _chains(rows: list[Row]) -> Iterator[list[Row]]:
    """The runs in which each line reads what the one before it gives."""
    chain = rows[:1]
    for row in rows[1:]:
        if row[0].uses != chain[-1][0].targets:
            yield chain
            chain = []
        chain.append(row)
    yield chain


def _as_module(lines: Sequence[Line], pattern: Block) -> Line:
    """One line for a chain. It is called the shortcut if it leads from an input to a sum."""
    is_added = any(line.code.template == "_0 + _1" and lines[-1].targets[0] in line.uses for line in pattern.lines)
    if len(lines) > 1 and not any(member.is_attribute for line in lines for member in line.members):
        for line in lines:
            line.name = ""
            for member in line.members:
                member.name = ""
    member = containers.chained(lines, even_one=False)
    if is_added and lines[0].uses[0] in pattern.methods[0].parameters and not member.is_attribute:
        member.hint, member.name = "shortcut", ""
    return Line(lines[-1].targets, Code.of(f"{member}({lines[0].uses[0]})"))
